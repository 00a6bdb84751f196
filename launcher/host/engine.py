"""Joins the hosts, the supervisor and the router on one event loop, and offers them to the API as its `Service`."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ipc.errors import Refused
from ipc.messages import Loaded, Manage, WorkerSettings
from launcher.control.capacity import Capacity
from launcher.control.pool_tasks import PoolTasks
from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.control.supervision.units import Death, Phase
from launcher.devices.inventory import take_inventory
from launcher.host.clock import TICK_S, Clock
from launcher.host.links.roster import Hosts
from launcher.log.console import stage
from launcher.model.files import ModelFiles, speculation_settings
from launcher.monitor.monitor import Monitor
from launcher.planning.plan import OWN_NODE, HostSpec, count_workers, roles
from launcher.protocol.events import note
from launcher.protocol.hosts import STOP
from launcher.protocol.jobs import MAX_OPEN_JOBS, Failure, Job, Output, QueueFull, Unavailable
from launcher.settings.config import COUNT_SETTINGS, Config, flag

log = logging.getLogger(__name__)
_AWAITS_HOST = "The cluster is waiting for a host to join."
_BRISK_TICK_S = 0.02  # while someone waits for a start or a change


class Engine:
    def __init__(self, config: Config) -> None:
        self._config = config
        inventory = self.inventory = take_inventory(config.device, config.device_ids, count_workers(config))
        self.hosts = Hosts(config, inventory, self)
        self.hosts_awaited = config.nnodes
        self._router = Router(config, self.hosts)
        self._supervisor = Supervisor(config, self.hosts, self._router, self._size_pools)
        self._capacity = Capacity(config, self._supervisor, self._router)
        self._capacity.sites[OWN_NODE] = HostSpec(inventory)
        self.monitor = Monitor(config, self._supervisor, self._router, self.hosts)
        self._pool_tasks: PoolTasks | None = None
        self._clock = Clock()
        self._assemble_by = 0.0
        self._drain_until: float | None = None
        self._clients_wait: Callable[[], bool] = lambda: False
        self._closing = False
        self._error: Exception | None = None
        if self.hosts_awaited == 1 and inventory.devices:
            self._capacity.try_out({})  # Refuse a layout before the model is fetched.
            self.hosts.own.keep_spares(min(count_workers(config), inventory.threads))  # They import meanwhile.

    # Its life

    def start(self, files: ModelFiles, content: bytes, on_shorter: Callable[[int], None]) -> None:
        """`on_shorter` is told the new --max-model-len, if the pools turn out too small for the model's."""
        config = self._config = self._router.config = files.settings
        assert config.max_num_batched_tokens
        settings = WorkerSettings(
            model_path=str(files.folder),
            config=files.config,
            fingerprint=files.fingerprint,
            block_size=config.block_size,
            max_model_len=files.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            use_cudagraph=bool(config.use_cudagraph),
            graphs_optional=config.is_default("use_cudagraph"),
            speculation=speculation_settings(files),
        )
        self.monitor.weights, self.monitor.quantization = files.weights, files.quantization
        self._supervisor.probes.fit(files.vocab_size, files.max_model_len)
        self.hosts.start(config, settings, content)
        self._pool_tasks = PoolTasks(config, content, self.hosts, self._capacity, on_shorter)
        self._assemble_by = self._clock.now + config.startup_timeout
        self.hosts_awaited = max(self.hosts_awaited, 2 if config.device_ids == [] else 1)
        if self.hosts_awaited > 1:
            log.info("waiting for %d more host(s) to join", self.hosts_awaited - 1)
        self._assemble()

    async def supervise(self, on_ready: Callable[[], None]) -> str | None:
        """Keep time until the cluster has drained, or has failed. Returns the cause of a failure."""
        supervisor, clock, announced = self._supervisor, self._clock, False
        while not supervisor.fatal:
            elapsed_s = await clock.tick(TICK_S if announced and self._drain_until is None else _BRISK_TICK_S)
            if self._error:
                raise self._error
            if self._drain_until is not None and (clock.now >= self._drain_until or not self._owes_answers()):
                return None
            self.hosts.tick(elapsed_s)
            self.monitor.tick()
            self._assemble()
            for node in self._capacity.retire_hosts(clock.now):
                self.hosts.dismiss(node, STOP, "its requests have moved away")
            supervisor.reconcile(clock.now)
            self._router.tick(clock.now)
            if supervisor.has_served and not announced:
                announced = True
                on_ready()
        return supervisor.fatal

    def drain_while(self, clients_wait: Callable[[], bool]) -> None:
        """A stop also waits for requests that are being prepared, and for clients that are still reading."""
        self._clients_wait = clients_wait

    def _owes_answers(self) -> bool:
        return bool(self._router.journals) or self._clients_wait()

    async def close(self, failure: str | None) -> None:
        self._closing = True
        self._router.fail_all(Failure(503, failure or "The cluster stopped before this request had finished."))
        await self.hosts.close(failure)

    def _assemble(self) -> None:
        """Start the replicas once the model and enough hosts are here."""
        sites = self._capacity.sites
        if not self._pool_tasks or self._supervisor.has_served or self._capacity.plans:
            return
        if len(sites) >= self.hosts_awaited:
            cores = sum(site.inventory.threads for site in sites.values() if site.inventory.devices)
            stage("load", f"{count_workers(self._config)} worker(s) on {cores} core(s)")
            self._capacity.scale({}, self._clock.now)
        elif self._clock.now > self._assemble_by:
            self._supervisor.fatal = (
                f"Only {len(sites)} of {self.hosts_awaited} hosts were here within --startup-timeout "
                f"({self._config.startup_timeout:g} s): start `paddock join` on the others, or lower --nnodes."
            )

    def _size_pools(self, node: str, replicas: list[tuple[str, list[Loaded]]]) -> dict[str, Manage]:
        assert self._pool_tasks
        tasks = self._pool_tasks.make(node, replicas)
        self._router.model_identity = self._pool_tasks.model_identity
        return tasks

    # From the hosts

    def on_message(self, name: str, message: Any) -> None:
        self._tell(self._supervisor.handle, name, message)

    def on_death(self, death: Death) -> None:
        self._tell(self._supervisor.on_death, death)

    def on_line(self, name: str, text: str) -> None:
        log.info("%s", text, extra={"source": name})

    def on_join(self, node: str, site: HostSpec, workers: int) -> None:
        self._tell(self._capacity.join, node, site, workers)

    def on_leave(self, node: str) -> None:
        self._capacity.leaving.add(node)

    def on_loss(self, node: str, cause: str) -> None:
        self._tell(self._capacity.lose, node, cause)

    def host_cannot_join(self, cause: str) -> None:
        note("refused", "cluster", cause, logging.ERROR)
        if not self._supervisor.has_served:
            self._supervisor.fatal = self._supervisor.fatal or cause

    def _tell(self, method: Callable[..., None], *event: object) -> None:
        """An exception leaves the records in doubt, so it ends the cluster: the event loop would only log it."""
        if not (self._closing or self._error):
            try:
                method(*event, self._clock.now)
            except Exception as error:
                self._error = error

    # The service

    def submit(self, jobs: Sequence[Job], deliver: Callable[[int, Output | Failure], None]) -> list[int]:
        """A request that arrived before a stop may still start."""
        if reason := "The server is stopping." if self._closing else self._why_it_cannot_serve():
            raise Unavailable(reason)
        if len(self._router.journals) + len(jobs) > MAX_OPEN_JOBS:
            raise QueueFull(f"The queue is full, at {MAX_OPEN_JOBS} open choices: try again later.")
        return [self._router.submit(job, partial(deliver, index)) for index, job in enumerate(jobs)]

    def cancel(self, job_id: int) -> None:
        self._router.cancel(job_id)

    def has_served(self) -> bool:
        return self._supervisor.has_served

    def unready_reason(self) -> str | None:
        if self._drain_until is not None:
            return "The cluster is draining, and takes no new request."
        return self._why_it_cannot_serve()

    def _why_it_cannot_serve(self) -> str | None:
        if not self._supervisor.has_served:
            return self._supervisor.fatal or "The cluster is starting."
        replicas, leaving = self._supervisor.replicas.values(), self._capacity.leaving
        can_serve = any(replica.phase is not Phase.GIVEN_UP and replica.node not in leaving for replica in replicas)
        return self._supervisor.fatal or (None if can_serve else _AWAITS_HOST)

    def snapshot(self) -> dict[str, Any]:
        missing = self._capacity.missing
        is_whole = self._supervisor.all_ready and not missing
        state = "ready" if is_whole else "degraded" if self._supervisor.has_served else "starting"
        return self.monitor.snapshot(state if self._drain_until is None else "draining") | {"missing_replicas": missing}

    def stop(self, *, at_once: bool = False) -> None:
        if at_once:
            self._drain_until = self._clock.now
        elif self._drain_until is None:
            self._drain_until = self._clock.now + self._config.drain_timeout
            text = f"stopping, once {len(self._router.journals)} open request(s) have finished"
            note("stopping", "cluster", text, details="; a second signal stops at once")

    async def restart(self, name: str | None) -> None:
        self._check_running()
        known = [plan.name for plan in self._capacity.plans]
        names = known if name is None else [name.partition(".")[0]]  # A worker stands for its replica.
        if not set(names) <= set(known):
            raise Refused(f"There is no replica {name!r}: the cluster has {', '.join(known)}.")
        for each in names:
            self._supervisor.replace(each)
        await self._await_changes(names)

    async def scale(self, data_parallel_size: int | None, prefill: int | None, decode: int | None) -> None:
        self._check_running()
        assert self._pool_tasks
        given = {"mixed": data_parallel_size, "prefill": prefill, "decode": decode}
        asked, known = {role: count for role, count in given.items() if count is not None}, roles(self._config)
        if not asked or not asked.keys() <= known.keys():
            flags = " or ".join(flag(COUNT_SETTINGS[role]) for role in known)
            raise Refused(f"This cluster's roles are {' and '.join(known)}: scale it with {flags}.")
        if min(asked.values()) < 1:
            raise Refused("Each role needs at least one replica: use `paddock stop` to end the cluster.")
        if any(replica.wanted is None for replica in self._supervisor.replicas.values()):
            raise Unavailable("A replica is still leaving: try again in a moment.")
        plans = self._capacity.try_out(asked)
        self._pool_tasks.check_memory(self._capacity.plans, plans)
        added = [plan.name for plan in plans if plan.name not in self._supervisor.replicas]
        counts = " and ".join(f"{count} {role}" for role, count in asked.items())
        note("scaled", "cluster", f"scaled to {counts} replica(s), on request")
        self._capacity.scale(asked, self._clock.now)
        await self._await_changes(added)

    def _check_running(self) -> None:
        """A cluster that waits for a host can still be restarted or scaled."""
        if (reason := self.unready_reason()) not in (None, _AWAITS_HOST):
            raise Unavailable(reason)

    async def _await_changes(self, names: list[str]) -> None:
        deadline = self._clock.now + self._config.startup_timeout * len(self._supervisor.replicas)
        while self._supervisor.is_changing:
            self._check_running()
            if self._clock.now > deadline:
                raise Unavailable("The replicas are still changing: `paddock status` shows them.")
            await asyncio.sleep(_BRISK_TICK_S)
        for replica in self._supervisor.replicas.values():
            if replica.name in names and replica.phase is Phase.GIVEN_UP:
                raise Unavailable(f"{replica.name} did not start: {replica.failure}.")
