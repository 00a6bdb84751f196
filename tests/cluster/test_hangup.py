"""SIGHUP, from a tool that rotates the log and from a terminal that closes."""

import asyncio
import os
import pty
import signal
import sys
from contextlib import contextmanager, suppress

import pytest

from launcher.host import hangup
from tests.cluster.harness import HASH_RUNNER, PADDOCK, Server, prompt, wait_for

# Becomes the command in its arguments, with the terminal as its controlling one, and its output still in the log.
ON_TERMINAL = "import os, sys; os.setsid(); os.open(sys.argv[1], os.O_RDWR); os.execv(sys.argv[2], sys.argv[2:])"


@contextmanager
def terminal():
    """Yields a command that runs Paddock on a new terminal, and a function that closes that."""
    ours, theirs = pty.openpty()
    with open(ours, "rb") as window, open(theirs, "rb"):
        yield [sys.executable, "-c", ON_TERMINAL, os.ttyname(theirs), *PADDOCK], window.close


def rotate(process, folder):
    (folder / "paddock.log").rename(folder / "old.log")
    process.send_signal(signal.SIGHUP)
    wait_for(lambda: (folder / "paddock.log").exists() and "reopened" in (folder / "paddock.log").read_text())


def test_a_rotation_is_no_stop_but_a_closed_terminal_drains(tmp_path):
    with (
        terminal() as (command, close),
        Server(command=command, runner=HASH_RUNNER, spares=False, log_dir=tmp_path) as server,
    ):
        rotate(server.process, tmp_path)
        wanted = server.ask(prompt(20))
        with server.gate(30) as held:
            answers = server.ask_all([(prompt(20), {})])
            held()
            close()
            server.wait_state("draining")
            server.process.send_signal(signal.SIGHUP)  # as a shell passes it on. It is no second signal.
            wait_for(lambda: server.log.count("received SIGHUP") == 3)
        assert answers() == [wanted]
        assert server.wait_exit() == 0
        assert "the terminal has gone" in (tmp_path / "paddock.log").read_text()


@pytest.mark.parametrize("closes", [False, True], ids=["rotation", "closed terminal"])
def test_a_hangup_before_the_event_loop_is_kept_for_it(tmp_path, closes):
    os.mkfifo(config := tmp_path / "config.yaml")  # The launcher waits at it, early in its start.
    with (
        terminal() as (command, close),
        Server(command=command, wait=False, config=config, runner=HASH_RUNNER, spares=False) as server,
    ):

        def opened():
            with suppress(OSError):
                return os.open(config, os.O_WRONLY | os.O_NONBLOCK)

        with open(wait_for(opened, "the launcher to read its config file"), "wb"):
            if closes:
                close()
            server.process.send_signal(signal.SIGHUP)
        if closes:
            assert server.wait_exit() == 0 and "the terminal has gone" in server.log
        else:
            server.wait_started()
        assert "received SIGHUP" in server.log


@pytest.mark.parametrize(
    ("disposition", "looks_later", "stops"),
    [(signal.SIG_DFL, 0, True), (signal.SIG_IGN, 0, False), (signal.SIG_DFL, 100, False)],
    ids=["closed", "nohup", "disowned"],
)
def test_a_process_that_was_meant_to_outlive_its_terminal_does(monkeypatch, caplog, disposition, looks_later, stops):
    async def pass_looks(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def run(window):
        stopped = []
        hangup.Hangups(lambda: stopped.append(True))
        window.close()
        await pass_looks(looks_later)
        signal.raise_signal(signal.SIGHUP)
        await pass_looks(100)
        return stopped

    monkeypatch.setattr(hangup, "_LOOK_INTERVAL_S", 0)  # one look in each turn of the loop
    caplog.set_level("INFO", "launcher")
    ours, theirs = pty.openpty()
    own_input, own_disposition = os.dup(0), signal.signal(signal.SIGHUP, disposition)
    try:
        os.dup2(theirs, 0)
        with open(ours, "rb") as window:
            assert asyncio.run(run(window)) == [True] * stops
    finally:
        os.dup2(own_input, 0)
        os.close(own_input), os.close(theirs)
        signal.signal(signal.SIGHUP, own_disposition)
    assert "received SIGHUP" in caplog.messages
