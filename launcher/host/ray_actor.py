"""The Ray actor that runs `paddock join` on one node. It outlives the first launcher, and follows the next."""

import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from typing import NamedTuple

import ray

from ipc.command import Process, python_command, start
from launcher.devices.discovery import refusal
from launcher.devices.found import Absent
from launcher.devices.xpu_claims import claim_xpus
from launcher.host.links.addresses import TOKEN_VARIABLE

EXIT_S = 10.0  # for an agent to end its processes
_REFUSED = 2  # the exit status


class Charter(NamedTuple):
    """Every actor of a cluster has it, so a new first launcher can learn from any of them how to replace the others."""

    group: str  # the placement group's name
    token: str
    words: list[list[str]]  # for `paddock join`, by bundle
    patience_s: float  # without a heartbeat, after which an actor removes the group, and so all actors


class Term(NamedTuple):
    """Names one first launcher's time in charge. An actor obeys the latest that it has heard of."""

    number: int
    launcher: str  # a random id, for two that take over at once


class Presence(NamedTuple):
    charter: Charter
    term: Term
    silent_s: float  # since the first launcher's last heartbeat


class Reply(NamedTuple):
    is_replaced: bool  # A later first launcher has replaced the caller.
    refusal: str | None = None  # why the agent cannot join


class HostActor:
    def __init__(self, charter: Charter, term: Term, bundle: int, xpus: int) -> None:
        self._charter, self._term, self._words, self._xpus = charter, term, charter.words[bundle], xpus
        self._heard_at = time.monotonic()
        self._refusal: str | None = None
        self._agent: Process | None = None
        self._runner: threading.Thread | None = None
        self._addresses = -1  # the agent reads them from this pipe
        threading.Thread(target=self._expire, daemon=True).start()

    def describe(self) -> Presence:
        return Presence(self._charter, self._term, time.monotonic() - self._heard_at)

    def heartbeat(self, term: Term, address: str) -> Reply:
        """It is also how an agent is started, and started again."""
        if term < self._term:
            return Reply(is_replaced=True)
        self._heard_at = time.monotonic()
        if term > self._term:
            self._term, self._refusal = term, None
            with suppress(OSError):  # There is no agent yet, or no longer.
                os.write(self._addresses, f"{address}\n".encode())
        if not (self._runner and self._runner.is_alive()) and self._refusal is None:
            with suppress(OSError):
                os.close(self._addresses)
            agents_end, self._addresses = os.pipe()
            self._runner = threading.Thread(target=self._run, args=(address, agents_end), daemon=True)
            self._runner.start()
        return Reply(False, self._refusal)

    def release(self, term: Term) -> Reply:
        """The cluster has ended. Its cache managers get the time to empty their queues to the store."""
        if term < self._term:
            return Reply(is_replaced=True)
        if self._agent and self._runner:
            self._agent.terminate()
            self._runner.join(EXIT_S)
        return Reply(is_replaced=False)

    def _run(self, address: str, addresses: int) -> None:
        """Ray has made visible the GPUs that it granted, but only counts XPUs."""
        try:
            with claim_xpus(self._xpus) if self._xpus else nullcontext():
                self._run_agent(address, addresses)
        except Absent as absent:
            self._refusal = str(refusal("xpu", absent))
        finally:
            os.close(addresses)

    def _run_agent(self, address: str, addresses: int) -> None:
        command = python_command("launcher", "join", address, f"--addresses-fd={addresses}", *self._words)
        environment, line = os.environ | {TOKEN_VARIABLE: self._charter.token}, ""
        with start(command, env=environment, stderr=subprocess.PIPE, pass_fds=[addresses]) as agent:
            self._agent = agent
            for data in agent.stderr or []:
                line = data.decode(errors="backslashreplace")
                print(line, end="", file=sys.stderr)
        if agent.returncode == _REFUSED:
            self._refusal = line.removeprefix("paddock: ").strip()

    def _expire(self) -> None:
        while (left_s := self._heard_at + self._charter.patience_s - time.monotonic()) > 0:
            time.sleep(left_s)
        ray.util.remove_placement_group(ray.util.get_placement_group(self._charter.group))
