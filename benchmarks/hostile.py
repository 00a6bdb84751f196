"""The largest allowed requests of each kind, valid and not, against a cluster under a memory limit.

It reports whether anything was killed, whether memory returned to its level, and what a stream beside them saw.
"""

import http.client
import json
import os
import random
import shlex
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import psutil
from common import PADDOCK, TIMEOUT_S, TINY_MODELS, Paddock, Server, make_parser, start, wait_until
from hostile_requests import NO_ROOM, make_requests

MODEL = TINY_MODELS / "tiny-paddleocr_vl"  # Any other must take images too.
MIB = 1 << 20
LEVEL_SLACK_MIB = 64  # for modules that load with their first use, and pages that live objects pin
SETTLE_S = 3  # The front end gives memory back a moment after it was freed.
BUSY = 429


class MemoryGroup:
    """A new control group below this process's own, so that every limit on this process still holds."""

    def __init__(self, limit):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        self._is_v1 = "memory" in groups
        parent = f"/sys/fs/cgroup/memory{groups['memory']}" if self._is_v1 else f"/sys/fs/cgroup{groups['']}"
        self.folder = Path(parent, f"paddock-hostile-{os.getpid()}")
        self.folder.mkdir()
        try:
            (self.folder / ("memory.limit_in_bytes" if self._is_v1 else "memory.max")).write_text(str(limit))
        except OSError:
            self.folder.rmdir()
            raise
        with suppress(OSError):  # Not every kernel counts swap.
            name, value = ("memory.memsw.limit_in_bytes", limit) if self._is_v1 else ("memory.swap.max", 0)
            (self.folder / name).write_text(str(value))

    def kills(self):
        lines = (self.folder / ("memory.oom_control" if self._is_v1 else "memory.events")).read_text().splitlines()
        return int(dict(map(str.split, lines))["oom_kill"])


@contextmanager
def memory_group(limit):
    try:
        group = MemoryGroup(limit)
    except OSError as error:
        print(f"No control group can be made here ({error}), so nothing limits memory: judge by the peak.")
        yield None
        return
    try:
        yield group
    finally:
        wait_until(lambda: not (group.folder / "cgroup.procs").read_text())
        group.folder.rmdir()


class LimitedPaddock(Paddock):
    def __init__(self, group, model, flags):
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group.folder / "cgroup.procs")] if group else []
        serve = f"{PADDOCK} serve {shlex.quote(str(model))} --served-model-name peer --port {{port}} {flags}"
        Server.__init__(self, f"{shlex.join(enter)} {serve}")

    def processes(self):
        with suppress(psutil.NoSuchProcess):  # The launcher itself may just have been killed.
            return super().processes()
        return []

    def memory_mib(self):
        """What no kernel could take back: the front end's own, and all the processes' with what they share."""
        own, shared, front_end = [], [0], 0
        for process in self.processes():
            with suppress(OSError, KeyError, psutil.Error):
                status = dict(
                    line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                )
                own.append(int(status["RssAnon"].split()[0]) / 1024)
                shared.append(int(status["RssShmem"].split()[0]) / 1024)
                front_end = own[-1] if "frontend-0" in " ".join(process.cmdline()) else front_end
        return front_end, sum(own) + max(shared)


def send(server, request):
    """The status, the name of an error, or None if the client left as planned. A reply is read to its end."""
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT_S)) as connection:
            connection.request("POST", request.path, request.body(), {"Content-Type": "application/json"})
            if request.leaves_after_s is not None:
                time.sleep(request.leaves_after_s)
                return None
            response = connection.getresponse()
            head = response.read(MIB)
            while response.read(MIB):
                pass
            return NO_ROOM if response.status == 400 and b"decoding it takes" in head else response.status
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__


def keep_sending(server, requests, seed, until, outcomes):
    for request in cycle(random.Random(seed).sample(requests, len(requests))):
        if time.monotonic() > until or server.process.poll() is not None:
            return
        status = send(server, request)
        outcomes[request.name][status] += 1


def watched_stream(server, tokens):
    """Its token ids, and the longest wait between two of its chunks."""
    body = {"prompt": "The paddock", "max_tokens": tokens, "temperature": 1, "seed": 7, "ignore_eos": True}
    token_ids, worst_gap_s, last = [], 0.0, None
    with server.request("/v1/completions", body | {"stream": True, "return_token_ids": True}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                now = time.perf_counter()
                worst_gap_s, last = max(worst_gap_s, now - (last or now)), now
                token_ids += [
                    each for choice in json.loads(line[6:]).get("choices", []) for each in choice["token_ids"]
                ]
    return token_ids, worst_gap_s


def keep_streaming(server, tokens, over):
    streams = []
    while not over.is_set() and server.process.poll() is None:
        try:
            streams.append(watched_stream(server, tokens))
        except (OSError, http.client.HTTPException):
            streams.append(([], 0.0))
    return streams


def peak_mib(server, over):
    peak = server.memory_mib()[1]
    while not over.wait(0.05):
        peak = max(peak, server.memory_mib()[1])
    return peak


@dataclass
class Watch:
    streams: list = field(default_factory=list)
    peak_mib: float = 0.0

    @property
    def worst_gap_ms(self):
        return 1000 * max((gap for _, gap in self.streams), default=0)


@contextmanager
def watching(server, tokens):
    """Runs one stream after another beside the block, and samples the cluster's memory."""
    watch, over = Watch(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        streams, peak = pool.submit(keep_streaming, server, tokens, over), pool.submit(peak_mib, server, over)
        try:
            yield watch
        finally:
            over.set()
    watch.streams, watch.peak_mib = streams.result(), peak.result()


def send_each_alone(server, requests, tokens):
    """Returns the watches, and whether each got its status. With nothing else to hold memory, none may get a 429."""
    print(f"{'each request alone':46} status   seconds   worst gap, ms   peak, MiB   front end after, MiB")
    watches, as_expected = [], True
    for request in requests:
        with watching(server, tokens) as watch:
            started = time.perf_counter()
            status, seconds = send(server, request), time.perf_counter() - started
        watches.append(watch)
        as_expected &= (is_right := status in request.statuses)
        figures = f"{seconds:9.1f} {watch.worst_gap_ms:15.0f} {watch.peak_mib:11.0f} {server.memory_mib()[0]:21.0f}"
        print(f"  {request.name:43} {status or 'left':>7} {figures}{'' if is_right else '  UNEXPECTED'}", flush=True)
    return watches, as_expected


def send_all_together(server, requests, arguments):
    """Returns the watch, and whether each reply had its request's status or was refused for lack of memory."""
    print(f"{arguments.clients} clients for {arguments.seconds:g} s", flush=True)
    outcomes, until, as_expected = defaultdict(Counter), time.monotonic() + arguments.seconds, True
    with watching(server, arguments.tokens) as watch, ThreadPoolExecutor(arguments.clients) as pool:
        list(pool.map(lambda seed: keep_sending(server, requests, seed, until, outcomes), range(arguments.clients)))
    for request in requests:
        counts = outcomes[request.name]
        wrong = counts.keys() - {*request.statuses, BUSY, NO_ROOM}
        as_expected &= not wrong
        told = ", ".join(f"{count} x {status or 'left'}" for status, count in counts.items()) or "not sent"
        print(f"  {request.name:44} {told}{'  UNEXPECTED' if wrong else ''}")
    return watch, as_expected


def run(server, group, arguments):
    server.settle()
    with server.request("/v1/models") as response:
        context = json.load(response)["data"][0]["max_model_len"]
    requests = make_requests(context, arguments.only)
    wanted, quiet_gap_s = watched_stream(server, arguments.tokens)
    processes, (own_before, all_before) = server.processes(), server.memory_mib()

    watches, right_alone = send_each_alone(server, requests, arguments.tokens)
    together, right_together = send_all_together(server, requests, arguments)
    streams = [stream for watch in (*watches, together) for stream in watch.streams]
    peak = max(watch.peak_mib for watch in (*watches, together))

    ended = sum(process not in server.processes() for process in processes)
    kills = group.kills() if group else 0
    print(f"killed: {kills} for memory; {ended} of the {len(processes)} processes from the start have ended")
    if server.process.poll() is not None:
        return False

    server.settle()
    time.sleep(SETTLE_S)
    own_after, all_after = server.memory_mib()
    cache_mib = min(128, arguments.limit_mib // 11)  # the front end's cache of pixels, at its largest
    has_returned = own_after <= own_before + cache_mib + LEVEL_SLACK_MIB
    print(f"the cluster's memory: {all_before:.0f} MiB before, {peak:.0f} at its peak, {all_after:.0f} after")
    print(f"the front end's: {own_before:.0f} MiB before, {own_after:.0f} after{'' if has_returned else '  KEPT'}")
    changed = sum(token_ids != wanted for token_ids, _ in streams)
    print(f"streams beside them: {len(streams)} of {len(wanted)} tokens each, {changed} changed")
    print(f"worst gap: {1000 * max(gap for _, gap in streams):.0f} ms, and {1000 * quiet_gap_s:.0f} ms alone")
    survived = not kills and not ended and peak <= arguments.limit_mib
    is_whole = len(wanted) == arguments.tokens and not changed
    return right_alone and right_together and has_returned and is_whole and survived


def main():
    parser = make_parser(__doc__, MODEL)
    parser.add_argument("--seconds", type=float, default=60, help="for which the clients send together")
    parser.add_argument("--limit-mib", type=int, default=1024)
    parser.add_argument("--clients", type=int, default=8, help="each sends one request after another")
    parser.add_argument("--tokens", type=int, default=1000, help="of each stream beside them")
    parser.add_argument("--only", default="", help="send only the requests with this in their name")
    quick = {"seconds": 0.1, "clients": 1, "tokens": 20, "only": "text: 4 MiB of spaces"}
    arguments = start(parser, model=MODEL, flags="--no-spares", **quick)
    with (
        memory_group(arguments.limit_mib * MIB) as group,
        LimitedPaddock(group, arguments.model, arguments.flags) as server,
    ):
        passed = run(server, group, arguments)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
