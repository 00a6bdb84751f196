"""What watching costs: `batch` alone and watched, in turns, and the CPU of an idle cluster.

The watchers are `paddock top`, the dashboard in headless Chromium, and a scrape each second. They share the cluster's
cores, which an operator's browser would not: `--no-browser` leaves out Chromium, and makes its requests instead.
"""

import argparse
import os
import pty
import shlex
import shutil
import statistics
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from common import MODEL, PADDOCK, Paddock, print_machine


def cpu_seconds(processes):
    """To the nanosecond: psutil's ticks of 10 ms would lose an idle process."""
    files = [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    total = 0
    for path in files:
        with suppress(OSError):
            total += int(path.read_text().split()[0])
    return total / 1e9


@contextmanager
def top(server):
    terminal, child_end = pty.openpty()
    command = [*shlex.split(PADDOCK), "top", "--url", server.url]
    with subprocess.Popen(command, stdin=child_end, stdout=child_end) as process:
        os.close(child_end)
        with subprocess.Popen(["cat"], stdin=terminal, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            try:
                yield
                assert process.poll() is None, "top has ended"
            finally:
                process.terminate()
    os.close(terminal)


@contextmanager
def dashboard(server):
    from playwright.sync_api import sync_playwright

    def browse():  # Playwright's event loop cannot share a thread with the load's.
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(server.url)
            opened.set()
            done.wait()

    opened, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=browse, daemon=True)
    thread.start()
    try:
        assert opened.wait(60), "the dashboard did not open"
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def polling(server, paths):
    def poll():
        while not done.wait(1):
            for path in paths:
                with server.request(path.format(second_ago=time.time() - 1)) as response:
                    statuses.add(response.status)
                    response.read()

    done, statuses = threading.Event(), set()
    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert statuses == {200}


@contextmanager
def watched(server, browser):
    page_requests = ["/v1/cluster", "/v1/cluster/history?after={second_ago}"]
    with ExitStack() as stack:
        stack.enter_context(top(server))
        stack.enter_context(polling(server, ["/metrics"]))
        stack.enter_context(dashboard(server) if browser else polling(server, page_requests))
        time.sleep(3)  # Their own start is not the cost of watching.
        yield


def idle_percent(server, seconds):
    processes = server.processes()
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return 100 * (cpu_seconds(processes) - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--flags", default="", help="for paddock serve")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--browser", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    print_machine()
    with Paddock(arguments.flags, arguments.model) as server:
        server.run_workload("batch")
        server.settle()
        idle = idle_percent(server, arguments.idle_seconds)
        print(f"idle: {idle:.2f}% of a core, for {len(server.processes())} processes", flush=True)

        def run_watched():
            with watched(server, arguments.browser):
                return server.run_workload("batch")

        ratios = []
        for number in range(arguments.rounds):
            runs = [("alone", lambda: server.run_workload("batch")), ("watched", run_watched)]
            rates = {name: run() for name, run in (runs[::-1] if number % 2 else runs)}
            ratios.append(rates["watched"] / rates["alone"])
            print(f"batch: {rates['alone']:.1f} tokens/s alone, {rates['watched']:.1f} watched", flush=True)
        if ratios:
            print(f"watched/alone: median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
