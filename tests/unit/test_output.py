"""Output whose pipe, disk or file misbehaves."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.log import output
from tests.cluster.harness import DEADLINE_S, ROOT


@pytest.fixture(autouse=True)
def _own_outlets(monkeypatch):
    monkeypatch.setattr(output, "_outlets", [])


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_for_an_unread_pipe_arrives_whole_or_is_counted(monkeypatch, caplog, blocking):
    monkeypatch.setattr(output, "MAX_QUEUED_BYTES", 10_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    outlet = output.Outlet("the pipe", writing)
    lines = [f"{number:099}\n" for number in range(5000)]
    outlet.as_text("utf-8").writelines(lines)
    dropped = output.dropped_lines()
    assert 0 < dropped < len(lines)
    with open(reading) as pipe:
        arrived = [pipe.readline() for _ in range(len(lines) - dropped)]
        outlet.drain(DEADLINE_S)
        os.close(writing)
        assert pipe.read() == ""
    assert arrived == sorted(set(arrived) & set(lines))
    assert sum(record.args[0] for record in caplog.records) == dropped


def test_a_full_disk_is_reported_once(caplog):
    file = output.RotatingFile(Path("/dev/full"))
    file.as_text("utf-8").writelines(["one\n", "two\nthree\n"])
    file.drain(DEADLINE_S)
    assert output.dropped_lines() == 3
    assert caplog.messages == ["cannot write to /dev/full (No space left on device), so its lines are dropped"]


def test_writing_goes_on_from_a_new_line_once_there_is_room(tmp_path):
    script = f"""
import pathlib, resource
from launcher.log.output import RotatingFile
file = RotatingFile(pathlib.Path({str(tmp_path / "log")!r}))
for limit, line in [(6, b"one\\n"), (6, b"second\\n"), (100, b"three\\n")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, {resource.getrlimit(resource.RLIMIT_FSIZE)[1]}))
    file.write(line)
    file.drain({DEADLINE_S})
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert (tmp_path / "log").read_text() == "one\nse\nthree\n"
    assert "1 line(s) for" in ran.stderr


def test_a_file_that_was_moved_away_is_reopened(tmp_path):
    file = output.RotatingFile(tmp_path / "logs/log")
    file.write(b"old\n")
    file.drain(DEADLINE_S)
    (tmp_path / "logs").rename(tmp_path / "moved")
    output.reopen_log_file()
    file.write(b"new\n")
    file.drain(DEADLINE_S)
    assert [(tmp_path / name).read_text() for name in ("moved/log", "logs/log")] == ["old\n", "new\n"]


def test_prints_and_a_librarys_own_handler_are_shielded_too():
    script = """
import logging, sys
from launcher.log import output
logging.getLogger("library").addHandler(logging.StreamHandler())
output.shield_standard_streams()
logging.getLogger("library").warning("one")
print("two", flush=True)
output.drain()
sys.exit(output.dropped_lines())
"""
    with open("/dev/full", "w") as full:
        ran = subprocess.run([sys.executable, "-c", script], cwd=ROOT, stdout=full, stderr=full)
    assert ran.returncode == 3, "those two, and the warning of the full disk"
