"""What `paddock top`, the dashboard and a scrape each second cost `batch`, and what an idle cluster uses.

It needs `chromium` on the PATH. The browser runs on the cluster's own cores, and draws without a card.
"""

import argparse
import os
import shlex
import signal
import statistics
import subprocess
import tempfile
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
from common import PADDOCK, Paddock, print_machine, wait_until

CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1440,900 --remote-debugging-port=0"
)
START_UP_S = 10  # A browser is busy for a while after it has loaded the page.


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


@contextmanager
def running(command, **options):
    with subprocess.Popen(shlex.split(command), start_new_session=True, **options) as process:
        try:
            yield process
            assert process.poll() is None, f"{command} ended with status {process.returncode}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def top(server):
    """This and the other watchers yield a function that gives their CPU time so far."""

    def read_screen():
        with suppress(OSError):
            while os.read(screen, 1 << 16):
                pass
        os.close(screen)

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    threading.Thread(target=read_screen, daemon=True).start()
    environment = os.environ | {"TERM": "xterm-256color"}
    with running(f"{PADDOCK} top --url {server.url}", stdin=terminal, stdout=terminal, env=environment) as process:
        os.close(terminal)
        yield lambda: cpu_s(family(process.pid))


@contextmanager
def dashboard(server):
    def is_polling():
        sockets = [each for process in family(browser.pid) for each in process.net_connections()]
        return any(each.status == "ESTABLISHED" and each.raddr.port == server.port for each in sockets)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = f"{CHROMIUM} --user-data-dir={profile} {'--no-sandbox' * (os.geteuid() == 0)} {server.url}"
        with running(command, stderr=subprocess.DEVNULL) as browser:
            yield lambda: cpu_s(family(browser.pid))
            wait_until(is_polling, 5)


@contextmanager
def scraper(server):
    def scrape():
        while not done.wait(1):
            with server.request("/metrics") as response:
                assert b"paddock:" in response.read()
            used[0] = time.thread_time()

    done, used = threading.Event(), [0.0]
    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(scrape)
        try:
            yield lambda: used[0]
        finally:
            done.set()
        scraping.result()


def measure(server, watchers, work):
    """What `work` gives, and the share of one core that each party used meanwhile."""
    with ExitStack() as stack:
        clocks = {watcher.__name__: stack.enter_context(watcher(server)) for watcher in watchers}
        clocks["launcher"] = lambda: sum(psutil.Process(server.process.pid).cpu_times()[:2])
        clocks["cluster"] = lambda: cpu_s(server.processes())
        time.sleep(START_UP_S if watchers else 1)
        start, before = time.perf_counter(), {name: clock() for name, clock in clocks.items()}
        result = work()
        return result, {
            name: (clock() - before[name]) / (time.perf_counter() - start) for name, clock in clocks.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="pairs of runs, with and without the watchers")
    parser.add_argument("--requests", type=int, default=64, help="in each run")
    parser.add_argument("--idle-seconds", type=float, default=30)
    arguments = parser.parse_args()
    print_machine()
    watchers, cores = (top, dashboard, scraper), len(os.sched_getaffinity(0))
    runs = {(): [], watchers: []}
    with Paddock() as server:
        server.run_workload("batch", requests=min(arguments.requests, 32), output_tokens=8)
        server.settle()
        _, idle = measure(server, (), lambda: time.sleep(arguments.idle_seconds))
        print(f"idle: the whole cluster uses {idle['cluster']:.2%} of a core", flush=True)
        for turn in range(arguments.rounds):
            for chosen in sorted(runs, reverse=turn % 2):  # Each goes first in turn, so that a steady drift cancels.
                runs[chosen].append(
                    measure(server, chosen, lambda: server.run_workload("batch", requests=arguments.requests))
                )
                print(f"batch, {'watched' if chosen else 'alone':7}: {runs[chosen][-1][0]:.1f} tokens/s", flush=True)

    def share(chosen, name):
        return statistics.median(shares[name] for _, shares in runs[chosen])

    losses = [1 - watched / alone for (alone, _), (watched, _) in zip(*runs.values(), strict=True)]
    print(f"watching costs batch {statistics.median(losses):.1%} (pairs from {min(losses):.1%} to {max(losses):.1%})")
    extra = {watcher.__name__: share(watchers, watcher.__name__) for watcher in watchers}
    extra["launcher's extra"] = share(watchers, "launcher") - share((), "launcher")
    parts = ", ".join(f"{name} {each / cores:.2%}" for name, each in extra.items())
    print(f"by CPU time it takes {sum(extra.values()) / cores:.2%} of the {cores} cores: {parts}")


if __name__ == "__main__":
    main()
