"""What `paddock top`, the dashboard and a scrape each second cost `batch`, and what an idle cluster uses.

It needs `chromium` on the PATH. The browser runs on the cluster's own cores, and draws without a card. For the
runs alone, the watchers are frozen with SIGSTOP.
"""

import os
import shlex
import signal
import statistics
import sys
import tempfile
import termios
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import DEVNULL

import psutil
from common import ECHO, PADDOCK, make_parser, serve, spread, start, wait_until

CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1440,900 --remote-debugging-port=0"
)
SCRAPER = """
import http.client, sys, time
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
while True:
    connection.request("GET", "/metrics", headers={"Connection": "close"})
    assert b"paddock:" in connection.getresponse().read()
    connection.close()
    time.sleep(1)
"""


def family(process):
    return [process, *process.children(recursive=True)]


def cpu_s(processes):
    """A child that has just ended is counted in its parent's time."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def running(command, **options):
    with psutil.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
            assert process.poll() is None, f"{command} ended with status {process.returncode}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def open_terminal():
    """One whose screen is read, and thrown away."""

    def read_screen():
        while os.read(screen, 1 << 16):
            pass

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    threading.Thread(target=read_screen, daemon=True).start()
    return {"stdin": terminal, "stdout": terminal, "env": os.environ | {"TERM": "xterm-256color"}}


def is_connected(browser, port):
    with suppress(psutil.NoSuchProcess):  # Some of its processes are short-lived.
        sockets = [each for process in family(browser) for each in process.net_connections()]
        return any(each.raddr and each.raddr.port == port for each in sockets)


@contextmanager
def watching(server, browser_start_s):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        running([*shlex.split(PADDOCK), "top", "--url", server.url], **open_terminal()) as top,
        running([*CHROMIUM.split(), *as_root, f"--user-data-dir={profile}", server.url], stderr=DEVNULL) as browser,
        running([sys.executable, "-c", SCRAPER, str(server.port)]) as scraper,
    ):
        time.sleep(browser_start_s)
        wait_until(lambda: is_connected(browser, server.port), 120)
        yield {"top": top, "browser": browser, "scraper": scraper}


def measure(server, watchers, work, settle_s):
    """What `work` gives, and the share of one core that each party used meanwhile."""

    def clocks():
        cluster = server.processes()
        used = {"launcher": cpu_s(cluster[:1]), "cluster": cpu_s(cluster)}
        return used | {name: cpu_s(family(watcher)) for name, watcher in watchers.items()}

    time.sleep(settle_s)
    began, before, result = time.perf_counter(), clocks(), work()
    return result, {name: (now - before[name]) / (time.perf_counter() - began) for name, now in clocks().items()}


def report(alone, watched, names):
    def share(runs, name):
        return statistics.median(shares[name] for _, shares in runs)

    losses = [1 - slower / faster for (faster, _), (slower, _) in zip(alone, watched, strict=True)]
    print(f"watching costs batch {spread(losses, '.1%')}")
    extra, cores = {name: share(watched, name) for name in names}, len(os.sched_getaffinity(0))
    extra["the launcher's extra"] = share(watched, "launcher") - share(alone, "launcher")
    parts = ", ".join(f"{name} {each / cores:.2%}" for name, each in extra.items())
    print(f"by CPU time it takes {sum(extra.values()) / cores:.2%} of the {cores} cores: {parts}")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs, with and without the watchers")
    parser.add_argument("--requests", type=int, default=32, help="in each run")
    parser.add_argument("--idle-seconds", type=float, default=15)
    parser.add_argument("--browser-seconds", type=float, default=45, help="in which it is busy with its own start")
    parser.add_argument("--settle-seconds", type=float, default=2, help="before each run")
    arguments = start(parser, flags=ECHO, rounds=1, requests=2, idle_seconds=1, browser_seconds=0, settle_seconds=0)
    runs, turns = {"alone": [], "watched": []}, [("alone", signal.SIGSTOP), ("watched", signal.SIGCONT)]
    with serve(arguments) as server:
        batch = partial(server.run_workload, "batch", requests=arguments.requests)
        batch(output_tokens=8)
        server.settle()
        _, idle = measure(server, {}, partial(time.sleep, arguments.idle_seconds), arguments.settle_seconds)
        print(f"idle: the whole cluster uses {idle['cluster']:.2%} of a core", flush=True)
        with watching(server, arguments.browser_seconds) as watchers:
            for _ in range(arguments.rounds):
                for name, number in turns:
                    for watcher in watchers.values():
                        os.killpg(watcher.pid, number)
                    runs[name].append(measure(server, watchers, batch, arguments.settle_seconds))
                    print(f"batch, {name:7}: {runs[name][-1][0]:.1f} tokens/s", flush=True)
                turns.reverse()  # Each goes first in turn, so that a steady drift cancels.
    report(runs["alone"], runs["watched"], watchers)


if __name__ == "__main__":
    main()
