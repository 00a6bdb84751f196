"""What every launcher does on its own host: it runs the processes, obeys the controller, and passes mail on."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ipc.codec import decode, encode
from launcher.devices.inventory import Inventory
from launcher.devices.machine import free_memory
from launcher.host.front_ends import FrontEnds
from launcher.host.models import Models
from launcher.host.ports import Ports
from launcher.host.processes import Processes
from launcher.host.report import Reporter
from launcher.host.services import Service
from launcher.host.workers import Workers
from launcher.log.forwarding import log_event, log_line
from launcher.planning.plan import OWN_NODE
from launcher.protocol.control import (
    KILL_DEADLINE_S,
    Census,
    Death,
    FreeMemory,
    Kill,
    StartManager,
    StartReplica,
    TakeCensus,
)
from launcher.protocol.events import Event, LogLine
from launcher.protocol.hosts import HostReport
from launcher.protocol.jobs import Recall
from launcher.protocol.mail import Envelope
from launcher.protocol.models import KeepModels
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER, FRONT_END_MODULE, LAUNCHER, is_front_end, on_node
from launcher.settings.config import Config

log = logging.getLogger(__name__)
FLUSH_S = 5.0
_MEMORY_INTERVAL_S = 1.0
_CLOSE_S = 2.0  # for the front ends to send their last errors


class Host:
    def __init__(
        self,
        config: Config,
        inventory: Inventory,
        ports: Ports | None,
        post: Callable[[Envelope], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`post` takes all that is for the first host. `on_change` is called when a process has started or ended."""
        self._post, self._on_change = post, on_change
        self.processes = Processes(config.hang_timeout, inventory.environment, self._on_printed)
        self.workers = Workers(
            config,
            inventory,
            self.processes,
            relay=self._relay,
            on_loaded=self._tell_free_memory,  # Pools are sized from what is free then.
            on_death=self._on_death,
            on_line=self._on_printed,
        )
        self.front_ends = FrontEnds(
            config, inventory.threads, self.processes, ports, post=post, tell=self._tell, on_line=self._on_line
        )
        self.models = Models(config, self.workers, self.front_ends, partial(self._tell, CONTROLLER))
        self._reporter = Reporter(inventory)
        self._free_bytes, self._memory_wait_s = free_memory(), 0.0
        self._is_closing = False

    def deliver(self, envelope: Envelope) -> None:
        if self._is_closing:
            return
        if front_end := self.front_ends.services.get(envelope.receiver):
            front_end.send_encoded(envelope.data)
        elif envelope.receiver == LAUNCHER:
            self._obey(decode(envelope.data))
        else:
            self.workers.send(envelope.receiver, envelope.data)

    def report(self, other_services: Sequence[Service] = ()) -> HostReport:
        processes = [each for each in self.processes if each.name or not each.doomed]
        services = [each.describe() for each in (*other_services, *self.front_ends.services.values())]
        return self._reporter.report(processes, services, self.front_ends.is_drained)

    def tick(self, elapsed_s: float) -> None:
        self.processes.find_hangs(elapsed_s)
        self.workers.tick(elapsed_s)
        self.front_ends.tick(elapsed_s)
        self._memory_wait_s -= elapsed_s
        if self._memory_wait_s <= 0:
            self._tell_free_memory()

    async def close(self, reason: str, *, flush: bool) -> None:
        """End every child. Open requests get `reason` as their error. See `Workers.stop` for `flush`."""
        self._is_closing = True
        self.front_ends.close(reason)
        self.workers.stop(flush=flush)
        for process in self.processes:
            if not process.name or (process.module == FRONT_END_MODULE and process.backlog is not None):
                process.kill()
        await self.processes.await_ends(_CLOSE_S, FRONT_END_MODULE)
        for process in self.processes:
            if process.module == FRONT_END_MODULE:
                process.kill()
        await self.processes.await_ends(FLUSH_S)
        for process in self.processes:
            process.kill()
        await self.processes.await_ends(KILL_DEADLINE_S)
        self.processes.close()

    def _obey(self, order: object) -> None:
        match order:
            case TakeCensus(epoch, suspect):
                serving = [name for name, each in self.front_ends.services.items() if each.is_ready]
                models = list(self.models.local)
                self._tell(CONTROLLER, Census(epoch, self.workers.census, serving, self._free_memory(), models))
                self.front_ends.recall(Recall(epoch, suspect))
            case StartReplica(plan, start, model):
                if self.front_ends.node:  # The first host's log has the controller's line.
                    log.info("starting %s on %s", plan.name, ", ".join(plan.devices))
                self.workers.start_replica(plan, start, model)
                self._on_change()
            case StartManager(name, start):
                self.workers.start_manager(name, start)
                self._on_change()
            case KeepModels():
                self.models.keep(order)
            case Kill(name):
                self.workers.kill(name)

    def _relay(self, sender: str, data: bytes) -> None:
        self._post(Envelope(OWN_NODE, sender, CONTROLLER, data))

    def _tell(self, receiver: str, message: object) -> None:
        if self.front_ends.node and isinstance(message, Event):
            log_event(message)
        self._post(Envelope(OWN_NODE, LAUNCHER, receiver, encode(message)))

    def _free_memory(self) -> FreeMemory:
        with suppress(OSError):  # With no descriptor to spare, the last figure stands.
            self._free_bytes = free_memory()
        return FreeMemory(self._free_bytes, self._reporter.cards)

    def _tell_free_memory(self) -> None:
        self._memory_wait_s = _MEMORY_INTERVAL_S
        self._tell(CONTROLLER, self._free_memory())

    def _on_death(self, death: Death) -> None:
        if not self._is_closing:
            self._on_change()
            self._tell_free_memory()
            self._tell(CONTROLLER, death)

    def _on_printed(self, name: str, text: str) -> None:
        self._on_line(LogLine(text, source=name))

    def _on_line(self, line: LogLine) -> None:
        """A joined host keeps a log of its own, and sends each line to the cluster's too."""
        log_line(line)
        if node := self.front_ends.node:
            is_local_name = is_front_end(line.source) or line.source == "spare"
            self._tell(FIRST_LAUNCHER, replace(line, source=on_node(line.source, node)) if is_local_name else line)
