"""What the chaos runs share: a random fault, and a count of what the cluster holds."""

import random
import signal
import time
from contextlib import suppress

import psutil
from common import wait_until

# A replica is never given up here, and a stopped process is soon found.
HANG_TIMEOUT_S = 2
FAULT_FLAGS = f"--max-restarts 1000 --hang-timeout {HANG_TIMEOUT_S}"
_SIGNALS = [signal.SIGKILL] * 3 + [signal.SIGSTOP]


def strike(server, longest_pause_s, *, spares=False, at_once=False):
    """Kills or stops a process whose death no client should see. Returns what it did.

    Unless `at_once`, four faults in five wait until the cluster has recovered from the last.
    """
    if not at_once and random.random() < 0.8:
        wait_until(lambda: server.status()["state"] == "ready", 300, every_s=0.1)
    while True:
        time.sleep(random.uniform(0, longest_pause_s))
        kind, pid = random.choice(_victims(server.status(), spares))
        number = random.choice(_SIGNALS)
        with suppress(psutil.NoSuchProcess):
            for process in server.processes():  # The status may name a process that has just ended.
                if process.pid == pid:
                    process.send_signal(number)
                    return f"{number.name} of a {kind}"


def _victims(status, spares):
    """A process that is listed twice is twice as likely to be chosen."""
    kinds = {
        "worker": status["workers"] * 2,
        "cache manager": status["cache_managers"],
        "controller": [status["controller"]] * 2,
    }
    if spares:
        kinds |= {"spare worker": status["spares"], "spare controller": [status["controller"]["spare"]]}
    return [(kind, each["pid"]) for kind, processes in kinds.items() for each in processes if each]


def recover(server):
    time.sleep(HANG_TIMEOUT_S + 1)  # The last process that was stopped must be found.
    server.settle()


def footprint(server):
    """Memory is in MiB. PSS counts pools and weights as far as they were touched, and a share of each library.

    Anonymous memory is the processes' own, so a leak shows best there.
    """
    processes, front_end = server.processes(), server.front_end()
    maps = {process: process.memory_maps() for process in processes}

    def mib(kind, some):
        return round(sum(getattr(region, kind) for process in some for region in maps[process]) / 2**20)

    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "PSS MiB": mib("pss", processes),
        "anonymous MiB": mib("anonymous", processes),
        "the launcher's": mib("anonymous", processes[:1]),
        "the front end's": mib("anonymous", [front_end]),
    }
