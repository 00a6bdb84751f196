"""The monitor's parts, with no cluster."""

import json
import logging
import mmap
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from launcher.cli.layout import unstyled
from launcher.cli.tables import print_status
from launcher.cli.top import Screen
from launcher.frontend.replies import Replies, Reply
from launcher.host.vitals import Sampler, Vitals
from launcher.log import console, figures, logbook, output
from launcher.log.forwarding import log_event
from launcher.log.logbook import Logbook
from launcher.monitor.monitor import MAX_EVENTS, Monitor
from launcher.monitor.processes import HostView, ProcessLists
from launcher.monitor.totals import Totals
from launcher.protocol.events import Event
from launcher.protocol.hosts import HostReport, ServiceReport
from launcher.settings.config import Config
from tests.cluster.harness import ROOT, wait_for

log = logging.getLogger("launcher.test")
HOSTILE = "\x1b]0;title\x07\x1b[2J[bold]{x}\r\u202e"


@pytest.fixture
def book(caplog):
    caplog.set_level(logging.DEBUG, "launcher")
    book = logbook.Logbook()
    logging.getLogger().addHandler(book)
    yield book
    logging.getLogger().removeHandler(book)


def texts(book, name=None, request=None, after=0, limit=100):
    return [line["text"] for line in book.read(name, request, after, limit)[0]]


def test_lines_are_found_by_process_replica_and_request(book):
    log.info("a", extra={"source": "mixed-1.0"})
    log.info("b")
    log.debug("c", extra={"source": "mixed-1.1", "request": "r"})
    cursor = book.cursor
    log.info("d", extra={"source": "mixed-10.0"})
    log_event(Event("ready", "mixed-1", "e"))
    assert texts(book) == list("abcde")
    assert (texts(book, "mixed-1"), texts(book, "mixed-1.0"), texts(book, "launcher")) == (
        list("ace"),
        list("ae"),
        list("be"),
    )
    assert (texts(book, request="r"), texts(book, after=cursor), texts(book, limit=2)) == (
        ["c"],
        list("de"),
        list("de"),
    )


def test_a_talkative_process_pushes_out_only_its_own_lines(book):
    log.info("last words", extra={"source": "quiet"})
    for number in range(2 * logbook.MAX_LINES):
        log.info("%d", number, extra={"source": "loud"})
    log.info("x" * 100_000, extra={"source": "long"})
    assert texts(book, "quiet") == ["last words"]
    assert texts(book, "loud", limit=10_000)[0] == str(logbook.MAX_LINES)
    assert len(texts(book, "long")[0]) < logbook.MAX_CHARACTERS + 30
    for number in range(logbook.MAX_PROCESSES):
        log.info("hello", extra={"source": f"cache-mixed@{number}"})
    assert not book.knows("quiet")


def test_events_are_bounded_and_only_the_log_has_their_details(book):
    monitor = Monitor(Config(model="m"), time.monotonic, list, print, read_update=lambda: None)
    logging.getLogger().removeHandler(monitor._logbook)
    for number in range(MAX_EVENTS + 5):
        monitor.note(Event("died", "mixed-0.0", f"death {number}", logging.ERROR, "\n    | a line"))
    events = monitor._events
    assert (len(events), events[0]["text"], events[0]["level"]) == (MAX_EVENTS, "death 5", "error")
    assert monitor._snapshots.totals.sum("events", "died") == MAX_EVENTS + 5
    assert texts(book, "mixed-0")[-1].endswith("| a line")
    for _ in range(MAX_EVENTS):
        monitor.note(Event("refused", "cluster", "the same host again"))
    assert [event["kind"] for event in events][-2:] == ["died", "refused"]


def test_the_file_rotates_and_each_record_is_one_line_of_json(tmp_path):
    script = f"""
import logging
from launcher.log import console, forwarding, output
output.FILE_BYTES = 1000
console.open_log({str(tmp_path)!r}, "json")
forwarding.set_logs_prompts(False)
log = logging.getLogger("launcher.test")
for number in range(100):
    log.info("two\\nlines %d", number)
logging.getLogger("launcher.prompts").info("a prompt")
log.debug("placed", extra={{"request": "r", "source": "mixed-0.0"}})
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stderr
    assert [json.loads(line)["text"] for line in printed.splitlines()] == [f"two\nlines {n}" for n in range(100)]
    assert len(list(tmp_path.iterdir())) == output.OLD_FILES + 1
    assert all(path.stat().st_size <= 1000 and "prompt" not in path.read_text() for path in tmp_path.iterdir())
    last = json.loads((tmp_path / "paddock.log").read_text().splitlines()[-1])
    assert (last["level"], last["process"], last["request"], last["text"]) == ("debug", "mixed-0.0", "r", "placed")


def test_totals_add_up_what_each_process_has_counted_since_its_last_report():
    totals, first, second = Totals(), Replies(), Replies()
    for replies, ended, wanted in [(first, 5, 5), (second, 1, 6), (first, 2, 8), (first, 0, 8), (Replies(), 9, 17)]:
        for _ in range(ended):
            replies.end(Reply("id", "GET /health", "/health"), 200)
        totals.add({"replies": replies.take_counts()})
        assert totals.by_subject["replies"]["/health"]["200"] == totals.sum("replies", "200") == wanted


def test_a_services_exit_is_dated_by_when_it_happened_and_only_once():
    lists, ended = ProcessLists(), ServiceReport("controller", "ready", 1, "was killed by SIGKILL", since_exit_s=3600)
    host = HostView("", "here", "", "up", HostReport([], [], [ended], Vitals()))
    first, second = (lists.describe({}, [host], 0)["controller"]["last_exit"] for _ in range(2))
    assert first == second and first["time"] < time.time() - 3599


def test_a_shared_page_counts_once():
    size = 128 << 20
    script = (
        f"import mmap, os; pages = mmap.mmap(-1, {size}); child = os.fork(); sum(pages[::{mmap.PAGESIZE}]);"
        "os.write(1, b'%d\\n' % os.getpid()); os.read(0, 1)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        sampler, pids = Sampler(), [int(parent.stdout.readline()) for _ in range(2)]
        wait_for(lambda: all(None not in vars(each).values() for each in sampler.latest(pids).values()))
        assert size < sum(each.memory_bytes for each in sampler.latest(pids).values()) < 1.3 * size
    wait_for(lambda: sampler.latest([parent.pid]) == {parent.pid: Vitals()})


def test_a_memory_read_that_blocks_holds_up_nobody(monkeypatch):
    released, reads = threading.Event(), []

    def blocked(process):
        reads.append(process.pid)
        released.wait()
        raise psutil.NoSuchProcess(process.pid)

    monkeypatch.setattr(psutil.Process, "memory_full_info", blocked)
    sampler, pid = Sampler(), os.getpid()
    try:
        wait_for(lambda: sampler.latest([pid])[pid].cpu_percent is not None)
        assert reads == [pid]
    finally:
        released.set()


@pytest.mark.parametrize(
    ("show", "values", "wanted"),
    [
        (figures.count, [None, 0, 4.44, 9999, 12_345, 5e7], "-,0,4.4,9999,12k,50M"),
        (figures.size, [None, 0, 999, 1000, 20 << 20, 3 << 39], "-,0,999 B,1.0 KiB,20 MiB,1.5 TiB"),
        (figures.duration, [0.0034, 0.021, 0.9999, 75], "3.4 ms,21 ms,1.0 s,1m15s"),
        (figures.age, [-0.1, 59.9, 3700, 400 * 86400], "0s,59s,1h01m,400d00h"),
    ],
)
def test_figures(show, values, wanted):
    assert ",".join(map(show, values)) == wanted


def crowded_snapshot():
    """Every figure is as wide as it gets, and every text is long and hostile."""
    text, node, huge = HOSTILE * 30, "node-" + "x" * 58, 9999
    process = {"node": node, "pid": 4_194_304, "state": "restarting", "uptime_s": 3e7, "silent_s": 599, "failure": text}
    process |= {"cpu_percent": 12_800, "memory_bytes": 999 << 30, "last_exit": {"cause": text, "time": 0}}
    rates = {"running": 512, "waiting": 512, "tokens_per_s": huge, "prompt_tokens_per_s": huge}
    counts = "finished failed cancelled hand_offs resumed preemptions prompt_tokens cached_tokens"
    replica = {"name": "prefill-100", "role": "prefill", "state": "restarting", "step_s": 59.9, "restarts": huge}
    card = {"device": "gpu:15", "name": "NVIDIA " * 9, "used_bytes": None, "total_bytes": 8e10, "load_percent": 100}
    tier = dict.fromkeys(["bytes", "read_bytes", "written_bytes", "hit_tokens"], 999 << 30)
    return {
        "state": "degraded",
        "model": text,
        "time": 1e6,
        "missing_replicas": 3,
        "autoscale": {
            "roles": {role: {"replicas": 512, "desired": 1024} for role in ("prefill", "decode")},
            "holding": text,
            "last_decision": {"to": {"prefill": 512, "decode": 512}, "reason": text, "ago_s": 3e7},
        },
        "launcher": process,
        "controller": process | {"name": "controller", "spare": process | {"last_exit": None}},
        "front_ends": [process | {"name": f"frontend-255@{node}"}],
        "hosts": [{"name": node, "state": "up", "cards": [card]}, {"name": HOSTILE, "state": "up", "cards": []}],
        "cache_managers": [process | {"name": f"cache-prefill@{node}", "store": {"state": "down"}, "state": "failed"}],
        "workers": [process | {"name": f"prefill-100.{rank}", "device": "cpu:1023"} for rank in range(16)],
        "spares": [],
        "replicas": [replica | rates | {"cache_fill": 1}],
        "tiers": [tier | {"tier": name, "used": 1, "fill": 1, "hit_rate": 1} for name in ("device", "store")],
        "requests": rates | dict.fromkeys(counts.split(), huge),
        "latency": {name: {"p50": 0.999, "p99": 599} for name in ("first_token_s", "between_tokens_s")},
        "events": [{"time": 0, "level": "error", "text": f"event {number} {text}"} for number in range(9)],
    }


def test_the_status_fits_80_columns_and_stays_text(capsys):
    print_status(crowded_snapshot())
    lines = capsys.readouterr().out.split("\n")
    assert [line for line in lines if len(line) > 80 or not line.isprintable()] == []
    assert all(
        word in "".join(lines)
        for word in ("degraded", "prefill-100.15", "store   down", "given up", "3 replica(s)", "[bold]{x}")
    )
    assert all(
        any(line.startswith(word) for line in lines)
        for word in ("stale", "controller", "  its", "frontend-255", "decided")
    )
    assert console.format_line(
        {"time": 0, "level": "info"} | dict.fromkeys(["process", "request", "text"], HOSTILE)
    ).isprintable()


def test_the_status_of_a_launcher_from_before_an_upgrade_is_shown(capsys):
    print_status({name: each for name, each in crowded_snapshot().items() if name not in ("controller", "front_ends")})
    shown = capsys.readouterr().out
    assert "prefill-100.15" in shown and "controller" not in shown


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 90), (50, 20)])
def test_top_fills_its_screen_and_scrolls_to_every_process(width, height):
    points = [{"time": second, "tokens_per_s": second, "longest_gap_s": None} for second in range(600)]
    screen, seen = Screen(lambda path: {"points": points} if path else crowded_snapshot()), ""
    screen.poll()
    for _ in range(70):
        lines = [unstyled(line) for line in screen.draw(width, height)]
        assert len(lines) == height and all(line.isprintable() and len(line) <= width for line in lines)
        assert "degraded" in lines[0] and "event 8" in "".join(lines)
        seen += "\n".join(lines)
        screen.scrolled += 1
    assert all(f"prefill-100.{rank} " in seen for rank in range(16)) and "█  max 599" in seen


def test_the_logbook_reads_request_lines_across_its_packs_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr("launcher.log.logbook.MAX_REQUEST_LINES", 400)
    book = Logbook()
    for number in range(1, 631):
        extra = {"request": f"request-{number}", "reply": f"reply-{number}"}
        book.handle(logging.makeLogRecord({"msg": f"é \ud800 {number}", "levelname": "DEBUG"} | extra))
    assert [line["id"] for line in book.read(None, None, 0, 1000)[0]] == [*range(201, 631)]
    assert [line["text"] for line in book.read(None, "reply-300", 0, 10)[0]] == ["é \ud800 300"]
