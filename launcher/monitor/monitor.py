"""Answers the front ends' questions about the cluster. As part of the first launcher, it outlasts what it shows."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from launcher.log.forwarding import log_event
from launcher.log.logbook import Logbook, shorten
from launcher.monitor.polls import Polls
from launcher.monitor.processes import HostView
from launcher.monitor.snapshot import Snapshots
from launcher.monitor.tenants import describe_tenants
from launcher.planning.plan import OWN_NODE
from launcher.protocol.events import Answer, Counts, Event, Figures, Json, Query
from launcher.protocol.mail import Address
from launcher.protocol.models import ModelSpec, UpdateStatus
from launcher.protocol.names import CONTROLLER, LAUNCHER
from launcher.protocol.tenants import Tenant
from launcher.settings.config import Config
from launcher.settings.updates import with_live_settings

MAX_EVENTS = 100
_CONTROLLER = Address(OWN_NODE, CONTROLLER)


class Monitor:
    def __init__(
        self,
        config: Config,
        read_clock: Callable[[], float],
        describe_hosts: Callable[[], list[HostView]],
        send: Callable[[Address, object], None],
        read_update: Callable[[], UpdateStatus | None],
    ) -> None:
        """The clock is the controller's. The first of the hosts is this one."""
        self._read_clock, self._describe_hosts, self._send = read_clock, describe_hosts, send
        self._config, self._read_update = config, read_update
        self.model: ModelSpec | None = None  # once it has been found
        self.has_served = self.is_draining = False
        self.tenants: list[Tenant] = []
        self._logbook = Logbook()
        logging.getLogger().addHandler(self._logbook)
        self._events: deque[Json] = deque(maxlen=MAX_EVENTS)
        self._snapshots, self._polls = Snapshots(config), Polls(send)
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_second = int(time.monotonic())

    @property
    def open_requests(self) -> int:
        return sum(self._snapshots.load.values())

    def note(self, event: Event) -> None:
        log_event(event)
        self.add({"events": {"": {event.kind: 1}}})
        text, level = shorten(event.text), logging.getLevelName(event.level).lower()
        if self._events and self._events[-1]["text"] == text:  # A retry must not push out the rest.
            self._events.pop()
        when = {"id": self._logbook.cursor, "time": round(time.time(), 3)}
        self._events.append(when | {"subject": event.subject, "level": level, "kind": event.kind, "text": text})
        if event.kind in ("died", "hung"):
            name, _, node = event.subject.partition("@")
            self._polls.responsive.discard(Address(node, name))
            self._polls.excuse(Address(node, name))

    def add(self, counts: Counts) -> None:
        self._snapshots.totals.add(counts)

    def take_in(self, sender: Address, figures: Figures) -> None:
        self._snapshots.take_in(figures)
        self._polls.note_answer(sender, figures.number)

    def expect(self, process: Address) -> None:
        """Note that a process is answering, so that the next poll waits for it."""
        self._polls.responsive.add(process)

    def tick(self) -> None:
        """Call it several times a second. It adds one point to the history each second."""
        if (second := int(time.monotonic())) != self._last_second:
            self._last_second = second
            self._start(self._add_point())

    def answer(self, asker: Address, query: Query) -> None:
        self.expect(asker)
        self._start(self._answer(asker, query))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _refresh(self) -> None:
        await self._polls.refresh(
            lambda: [Address(host.node, each.name) for host in self._describe_hosts() for each in host.report.services]
        )

    async def _add_point(self) -> None:
        await self._refresh()
        self._snapshots.add_point()

    async def _answer(self, asker: Address, query: Query) -> None:
        body: Json
        if query.topic == "history":
            body = {"points": [each for each in self._snapshots.history if each["time"] > query.arguments["after"]]}
        elif query.topic == "logs":
            body = await self._read_log(**query.arguments)
        else:
            await self._refresh()
            body = self._snapshot()
            if query.topic == "metrics":
                body = {"snapshot": body, "totals": self._snapshots.totals.by_subject}
        self._send(asker, Answer(query.id, body))

    def _snapshot(self) -> Json:
        snapshot = self._snapshots.take(self._describe_hosts(), self._read_clock())
        controller, model, update = snapshot["controller"], self.model, self._read_update()
        if controller["state"] == "ready" and _CONTROLLER not in self._polls.responsive:
            controller["state"] = "silent"  # So what the snapshot says of replicas and requests is out of date.
        lacks_front_end = any(each["state"] == "restarting" for each in snapshot["front_ends"])
        is_whole = self._snapshots.view.get("is_whole") and controller["state"] == "ready" and not lacks_front_end
        if self.is_draining:
            state = "draining"
        elif not self.has_served:
            state = "starting"
        else:
            state = "ready" if is_whole else "degraded"
        return {
            "state": state,
            **snapshot,
            "model": with_live_settings(self._config, model.settings if model else {}).model_names[0],
            "weights": model.weights if model else None,
            "quantization": model.quantization if model else None,
            "update": vars(update) if update else None,
            "tenants": describe_tenants(self.tenants, self._snapshots.view.get("tenants", {}), self._snapshots.totals),
            "events": list(self._events),
        }

    async def _read_log(self, name: str | None, request: str | None, requests: bool, after: int, limit: int) -> Json:
        """For a process that the cluster does not have, it gives the names that are known."""
        if name and not self._logbook.knows(name):
            await self._refresh()
            snapshot = self._snapshot()
            processes = [
                snapshot["controller"],
                *snapshot["front_ends"],
                *snapshot["cache_managers"],
                *snapshot["workers"],
            ]
            known = [LAUNCHER, *(each["name"] for each in processes)]
            if name not in known + [replica["name"] for replica in snapshot["replicas"]]:
                return {"known": known}
        lines, cursor = self._logbook.read(name, request, after, limit, requests)
        return {"lines": lines, "cursor": cursor}
