"""The first host's launcher. Beside its own host, it runs the controller, admits other hosts, and keeps the log."""

import asyncio
import logging
import math
import os
from dataclasses import replace

from ipc.codec import decode, encode
from ipc.errors import Refused
from launcher.devices.inventory import take_inventory
from launcher.host.assembly import Assembly
from launcher.host.clock import TICK_S, Clock
from launcher.host.controller_keeper import ControllerKeeper
from launcher.host.host import Host
from launcher.host.links.roster import Roster
from launcher.host.ports import Ports
from launcher.host.services import start_deadline_s
from launcher.host.updates import Updates
from launcher.log.console import stage
from launcher.log.forwarding import log_line
from launcher.model.versions import LocalModel, has_changed_on_disk
from launcher.monitor.monitor import Monitor
from launcher.monitor.processes import HostView
from launcher.planning.plan import OWN_NODE, HostSpec, count_workers, lay_out
from launcher.protocol.control import Expel, Govern, Health, HostJoined, HostLeaving, HostLost, Record, Tick, Vacated
from launcher.protocol.events import Answer, Event, Figures, LogLine, Query, Stage
from launcher.protocol.front_ends import DRAINING, STARTING, Standing, StopCluster
from launcher.protocol.hosts import RESET, RETRY, STOP, Dismiss, HostReport
from launcher.protocol.keys import Keys, hash_keys
from launcher.protocol.mail import Address, Envelope
from launcher.protocol.models import FIRST_MODEL, AskUpdate, ModelSpec
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER
from launcher.settings.rules import Resolved
from launcher.settings.tenants_file import read_tenants
from launcher.settings.updates import with_live_settings

log = logging.getLogger(__name__)
_SPARE_DELAY_S = 3.0  # The first requests and the workers' spares get the cores before a spare controller does.
_BRISK_TICK_S = 0.02  # while someone waits for a recovery or a stop


class FirstLauncher:
    def __init__(self, config: Resolved, ports: Ports) -> None:
        self._config, self._ports, self._clock = config, ports, Clock()
        self._keys = self._read_keys()
        inventory = self.inventory = take_inventory(config.device, config.device_ids, count_workers(config))
        self._host = Host(config, inventory, ports, self._route)
        self._controller = ControllerKeeper(
            self._host.processes,
            make_task=self._controllers_task,
            on_start=self._on_new_controller,
            deliver=self._deliver,
            hear=lambda message: self._hear(Address(OWN_NODE, CONTROLLER), message),
        )
        self.serving = self._host.front_ends.serving
        self.roster = Roster(config, inventory, self)
        self.assembly = Assembly(config, self._clock, self.roster, self._controller)
        self._monitor = Monitor(
            config, lambda: self._clock.now, self._describe_hosts, self._send, lambda: self._updates.status
        )
        self._updates = Updates(config, self._controller, self.note, self._publish)
        self._offered_model = FIRST_MODEL  # to hosts that join
        self._standing = Standing(self._keys)
        self._task: Govern | None = None  # once the model is here
        self._drain_until: float | None = None
        self.only_leaves = False  # The other hosts are to keep their processes, and wait for a new first launcher.
        self._controlled_at = 0.0
        self._failure: str | None = None
        if config.nnodes == 1 and inventory.devices:
            lay_out(config, {OWN_NODE: HostSpec(inventory)})  # Refuse a layout before the model is fetched.
            self._host.workers.keep_spares(min(count_workers(config), inventory.threads))  # They import meanwhile.
        self._controller.service.keep_spare()
        self._publish()

    # Its life

    def start(self, config: Resolved, spec: ModelSpec, model: LocalModel) -> None:
        """`config` has all that depends on the model resolved."""
        self._host.models.add(model)
        self._task = Govern(0, 0.0, config.model_dump(exclude={"api_key"}), spec, [])
        self._monitor.model = spec
        self._offered_model = spec.number
        self.roster.open(config, model.settings, model.texts, spec.content)
        self.assembly.begin()

    async def supervise(self) -> str | None:
        """Keep time until the cluster has drained, or has failed. Returns the cause of a failure. Raises `Refused`."""
        clock, controller, calm_s = self._clock, self._controller, 0.0
        while not (failure := self._find_failure()):
            is_urgent = self._drain_until is not None or (controller.health and controller.health.is_recovering)
            elapsed_s = await clock.tick(_BRISK_TICK_S if is_urgent else TICK_S)
            if self._drain_until is not None and (clock.now >= self._drain_until or self._is_drained()):
                return None
            self._host.tick(elapsed_s)
            self.roster.tick(elapsed_s, controller.record)
            self.assembly.tick()
            controller.service.tick(elapsed_s)
            controller.tell(Tick(clock.now))
            self._updates.tick()
            self._follow_model()
            self._monitor.tick()
            calm_s = calm_s + elapsed_s if self.serving.is_set() and self._host.workers.are_serving else 0.0
            if self._config.spares and calm_s > _SPARE_DELAY_S:
                controller.service.keep_spare()
        return failure

    def stop(self, *, at_once: bool = False, may_be_replaced: bool = False) -> None:
        """With `may_be_replaced`, the cluster goes on if another host serves clients."""
        if self._drain_until is None or (self.only_leaves and not may_be_replaced):
            self._drain_until = self._clock.now + self._config.drain_timeout
            self.only_leaves = may_be_replaced and self.roster.serving_hosts > 0
            text = f"stopping, once {self._monitor.open_requests} open request(s) have finished"
            if self.only_leaves:
                text = "leaving, once this host's requests have finished; the other hosts wait for a new first host"
            self.note(Event("stopping", "cluster", text, details="; a second signal stops at once"))
            self._host.front_ends.drain()
            self._publish()
        if at_once:
            self._drain_until = self._clock.now

    def reload_tenants(self) -> None:
        if not self._config.tenants:
            return
        try:
            self._keys = self._read_keys()
        except Refused as error:
            self.note(Event("tenants_refused", "cluster", f"{error} The tenants stay as they were.", logging.ERROR))
            return
        self._publish()
        count = len({tenant.name for tenant in self._keys.tenants})
        self.note(Event("tenants_read", "cluster", f"read {self._config.tenants} again: there are {count} tenant(s)"))

    def _read_keys(self) -> Keys:
        config = self._config
        return hash_keys(config.api_key or [], os.environ.get("PADDOCK_ADMIN_KEY"), read_tenants(config.tenants))

    def fail(self, cause: str) -> None:
        self._failure = self._failure or cause

    async def close(self, failure: str | None) -> None:
        self._controller.service.stop()
        self._ports.close()
        if self.only_leaves and not failure:
            dismissal = Dismiss(RETRY, "the first host is leaving")
        else:
            dismissal = Dismiss(RESET, failure) if failure else Dismiss(STOP, "the cluster has stopped")
        reason = failure or "The cluster stopped before this request had finished."
        await asyncio.gather(self.roster.close(dismissal), self._host.close(reason, flush=not failure))

    @property
    def has_served(self) -> bool:
        return self._standing.has_served

    def _is_drained(self) -> bool:
        return self._host.front_ends.is_drained and self.roster.is_drained(only_leavers=self.only_leaves)

    def _find_failure(self) -> str | None:
        controller, front_ends, health = self._controller, self._host.front_ends, self._controller.health
        if front_ends.unfit:
            raise Refused(front_ends.unfit)
        if health and health.fatal and health.is_refusal:
            raise Refused(health.fatal)
        deadline_s = start_deadline_s(self._config)
        if controller.service.is_ready or not self.assembly.is_over:
            self._controlled_at = self._clock.now
        elif self._clock.now > self._controlled_at + deadline_s:
            last = f"; the last {controller.last_death.cause}" if controller.last_death else ""
            self.fail(f"No controller has been ready for {deadline_s:g} s{last}.")
        fatal = health.fatal if health else None
        return self._failure or fatal or self.assembly.failure or controller.failure or front_ends.failure

    # The controller

    def _controllers_task(self) -> Govern:
        assert self._task
        awaited = self.assembly.hosts_awaited
        return replace(self._task, now=self._clock.now, hosts=self.roster.offers, hosts_awaited=awaited)

    def _on_new_controller(self) -> None:
        for host in self.roster.hosts.values():
            if host.is_leaving:
                self._controller.tell(HostLeaving(host.node))
        self._controller.tell(Tick(self._clock.now))

    def _publish(self) -> None:
        """Tell every front end how the cluster stands, if that has changed."""
        health, record = self._controller.health, self._controller.record
        is_draining = self._drain_until is not None and not self.only_leaves
        unready = health.unready if health else STARTING
        workers = record.workers if record else count_workers(self._config)
        standing = replace(
            self._standing,
            keys=self._keys,
            logs_prompts=self._config.log_prompts,
            has_served=bool(health and health.has_served),
            unready=DRAINING if is_draining else unready,
            is_draining=is_draining,
            is_updating=self._updates.is_under_way,
            model=health.model.number if health else FIRST_MODEL,
            max_model_len=health.max_model_len if health else None,
            workers=math.ceil(workers / (1 + self.roster.serving_hosts)),
        )
        if standing != self._standing or not self._host.front_ends.services:
            self._standing = standing
            self._host.front_ends.set_standing(standing)
        self.roster.publish(standing)
        self._monitor.tenants = self._keys.tenants
        self._monitor.has_served, self._monitor.is_draining = standing.has_served, is_draining

    def _follow_model(self) -> None:
        """Offer joining hosts the model that is served now, so that none fetches one that an update has replaced."""
        if not (health := self._controller.health):
            return
        spec = self._monitor.model = health.model
        if spec.number != self._offered_model and (model := self._host.models.local.get(spec.number)):
            self._offered_model = spec.number
            self.roster.open(with_live_settings(self._config, spec.settings), model.settings, model.texts, spec.content)
        is_settled = spec.number == self._offered_model and not self._updates.is_under_way
        self.roster.is_updated = is_settled and spec.number != FIRST_MODEL

    # Mail

    def _route(self, envelope: Envelope) -> None:
        """Pass on an envelope from a process of this host."""
        if envelope.receiver == CONTROLLER:
            self._controller.post(envelope)
        else:
            self._hear(Address(OWN_NODE, envelope.sender), decode(envelope.data))

    def _deliver(self, envelope: Envelope) -> None:
        """Pass an envelope to the host that its receiver is on."""
        if envelope.node == OWN_NODE:
            self._host.deliver(envelope)
        else:
            self.roster.deliver(envelope, self._controller.record)

    def _send(self, to: Address, message: object) -> None:
        if to.name == CONTROLLER:
            self._controller.tell(message)
        else:
            self._deliver(Envelope(to.node, FIRST_LAUNCHER, to.name, encode(message)))

    def _hear(self, sender: Address, message: object) -> None:
        match message:
            case LogLine():
                log_line(message)
            case Figures():
                self._monitor.take_in(sender, message)
            case Query(topic="weights"):
                model = self._monitor.model
                self._send(sender, Answer(message.id, {"have_changed": bool(model and has_changed_on_disk(model))}))
            case AskUpdate():
                self._send(sender, self._updates.hear(message))
            case Query():
                self._monitor.answer(sender, message)
            case Event():
                self.note(message)
            case StopCluster():
                self.stop()
                self._send(sender, Answer(message.id))
            case _ if sender == (OWN_NODE, CONTROLLER):
                self._hear_controller(sender, message)

    def _hear_controller(self, sender: Address, message: object) -> None:
        match message:
            case Health() | Record():
                self._monitor.expect(sender)
                self._publish()
                self._follow_model()
            case Stage():
                stage(message.name, message.detail)
            case Vacated():
                self.roster.note_vacated(message.node)
            case Expel() if message.node == OWN_NODE:
                self.fail(f"The first host cannot go on: {message.cause}.")
            case Expel():
                self.roster.expel(message)

    def _describe_hosts(self) -> list[HostView]:
        own = HostView(OWN_NODE, self.roster.own_name, self.roster.own_address, "up", self._own_report())
        return [own, *(host.describe() for host in self.roster.hosts.values())]

    def _own_report(self) -> HostReport:
        return self._host.report([self._controller.service])

    # From the roster

    def note(self, event: Event) -> None:
        self._monitor.note(event)

    def on_join(self, offer: HostJoined, record: Record | None) -> None:
        self.assembly.consider(record)
        self._publish()
        self._controller.tell(offer)

    def on_leave(self, node: str) -> None:
        self._controller.tell(HostLeaving(node))

    def on_loss(self, node: str, cause: str) -> None:
        self._controller.tell(HostLost(node, cause))

    def on_envelope(self, envelope: Envelope) -> None:
        self._controller.post(envelope)

    def on_message(self, sender: Address, message: object) -> None:
        self._hear(sender, message)

    def on_dropped_frame(self) -> None:
        self._monitor.add({"cluster": {"": {"dropped_frames": 1}}})
