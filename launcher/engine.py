"""Joins the host, the supervisor and the router on one event loop, and offers them to the API as its `Service`."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cache_manager.keys import digest
from ipc.errors import Refused
from ipc.messages import Loaded, Manage, Stop, WorkerSettings
from launcher.config import Config, flag
from launcher.console import stage
from launcher.machine import allowed_cores, free_memory
from launcher.model_files import ModelFiles
from launcher.monitor.snapshot import take_snapshot
from launcher.plan import ReplicaPlan, count_workers, lay_out, list_devices, roles
from launcher.routing.router import Router
from launcher.service import MAX_OPEN_JOBS, Failure, Job, Output, QueueFull, Unavailable
from launcher.sizing import PoolSizes, readable, size_pools
from launcher.supervision.host import TICK_S, Host
from launcher.supervision.supervisor import KILL_DEADLINE_S, Supervisor
from launcher.supervision.units import Death, Phase

log = logging.getLogger(__name__)
_LONGEST_TICK_S = 0.3  # A longer gap means that the launcher itself was stalled, which is no child's fault.
_SPARE_DELAY_S = 0.5  # Resumed requests get the cores before a new spare's imports do.
_SPARE_RETRY_S = 5.0
_FLUSH_S = 5.0


class Engine:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._cores = allowed_cores()
        self._devices = list_devices(config, self._cores)
        self._plans = lay_out(config, self._devices, self._cores)
        self._host = Host(config.runner, config.hang_timeout, self._on_message, self._on_death)
        self._router = Router(config, self._host)
        self._supervisor = Supervisor(config, self._host, self._router, self._size_pools)
        self._sizes: PoolSizes | None = None
        self._content = b""
        self._now = 0.0  # seconds that the launcher has been awake
        self._spares_due = 0.0
        self._drain_until: float | None = None
        self._closing = False
        self._error: Exception | None = None
        self._host.keep_spares(count_workers(config))  # They do their imports while the model is fetched.

    # Its life

    def start(self, files: ModelFiles, content: bytes) -> None:
        config = self._config = files.settings
        assert config.max_num_batched_tokens
        self._content, self._router.config = content, config
        self._host.settings = WorkerSettings(
            model_path=str(files.folder),
            config=files.config,
            fingerprint=files.fingerprint,
            block_size=config.block_size,
            max_model_len=files.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            use_cudagraph=bool(config.use_cudagraph),
        )
        stage("load", f"{count_workers(config)} worker(s) on {len(self._cores)} core(s)")
        self._follow(self._plans)

    async def supervise(self, on_ready: Callable[[], None]) -> str | None:
        """Keep time until the cluster has drained, or has failed. Returns the cause of a failure."""
        supervisor, last, announced = self._supervisor, time.monotonic(), False
        while not supervisor.fatal:
            await asyncio.sleep(TICK_S if announced else TICK_S / 5)
            if self._error:
                raise self._error
            elapsed, last = min(time.monotonic() - last, _LONGEST_TICK_S), time.monotonic()
            self._now += elapsed
            if self._drain_until is not None and (not self._router.journals or self._now >= self._drain_until):
                return None
            if not supervisor.replicas:
                continue
            self._host.find_hangs([sorted(unit.alive) for unit in supervisor.units], elapsed)
            supervisor.reconcile(self._now)
            self._router.tick(self._now)
            self._refill_spares()
            if supervisor.has_served and not announced:
                announced = True
                on_ready()
        return supervisor.fatal

    async def close(self, failure: str | None) -> None:
        self._closing = True
        self._router.fail_all(Failure(503, failure or "The cluster stopped before this request had finished."))
        if not failure and self._config.kvcache_storage_backend:
            managers = {manager.name for manager in self._supervisor.managers.values() if manager.phase is Phase.READY}
            for name in managers:
                self._host.send(name, Stop())
            await self._host.close(managers, _FLUSH_S)
        await self._host.close(set(), KILL_DEADLINE_S)

    def _on_message(self, name: str, message: Any) -> None:
        self._tell(self._supervisor.handle, name, message)

    def _on_death(self, death: Death) -> None:
        self._spares_due = max(self._spares_due, self._now + _SPARE_DELAY_S)  # A restart can fit between two ticks.
        self._tell(self._supervisor.on_death, death)

    def _tell(self, method: Callable[..., None], *event: object) -> None:
        """An exception leaves the records in doubt, so it ends the cluster: the event loop would only log it."""
        if not (self._closing or self._error):
            try:
                method(*event, self._now)
            except Exception as error:
                self._error = error

    def _follow(self, plans: list[ReplicaPlan]) -> None:
        if (workers := count_workers(self._config)) > len(self._cores):
            log.warning("%d workers share %d core(s), so each will be slower", workers, len(self._cores))
        self._plans = plans
        self._supervisor.set_plan(plans)
        self._supervisor.reconcile(self._now)

    def _size_pools(self, loaded: dict[str, list[Loaded]]) -> dict[str, Manage]:
        config = self._config
        first = next(iter(loaded.values()))[0]
        working = sum(roles(config)[role][0] * rank.working_bytes for role, ranks in loaded.items() for rank in ranks)
        stage("profile", f"{first.description}; steps need up to {readable(working)}")
        shapes = {role: [rank.shape for rank in ranks] for role, ranks in loaded.items()}
        sizes = self._sizes = size_pools(config, shapes, max(free_memory() - working, 0))
        blocks, size = sizes.device_blocks, config.block_size
        total = sum(sizes.replica_bytes(plan.role, size) for plan in self._plans)
        host = f"; {sizes.host_blocks} blocks in each host pool" if sizes.host_blocks else ""
        stage("pool", f"{blocks} blocks of {size} tokens on each device, up to {readable(total)} in all{host}")
        whole = first.shape.whole()
        kv = f"{config.runner} {whole.layout} {whole.layers} {whole.heads} {whole.head_bytes} {size}"
        identity = self._router.model_identity = digest(self._content, kv.encode())
        backend, url = config.kvcache_storage_backend, config.kvcache_storage_url
        return {
            role: Manage(role, size, shapes[role], blocks, sizes.host_blocks, backend, url, identity) for role in shapes
        }

    def _refill_spares(self) -> None:
        if self._host.spare_has_failed:
            self._host.spare_has_failed, self._spares_due = False, self._now + _SPARE_RETRY_S
        elif self._supervisor.is_changing and self._supervisor.has_served:
            self._spares_due = self._now + _SPARE_DELAY_S
        elif self._config.spares and self._supervisor.has_served and self._now >= self._spares_due:
            self._host.keep_spares(max(len(plan.devices) for plan in self._plans))

    # The service

    def submit(self, jobs: Sequence[Job], deliver: Callable[[int, Output | Failure], None]) -> list[int]:
        self._check_serving()
        if len(self._router.journals) + len(jobs) > MAX_OPEN_JOBS:
            raise QueueFull(f"The queue is full, at {MAX_OPEN_JOBS} open choices: try again later.")
        return [self._router.submit(job, partial(deliver, index)) for index, job in enumerate(jobs)]

    def cancel(self, job_id: int) -> None:
        self._router.cancel(job_id)

    def unready_reason(self) -> str | None:
        if self._drain_until is not None:
            return "The cluster is draining, and takes no new request."
        return self._supervisor.fatal or (None if self._supervisor.has_served else "The cluster is starting.")

    def snapshot(self) -> dict[str, Any]:
        supervisor = self._supervisor
        state = "ready" if supervisor.all_ready else "degraded" if supervisor.has_served else "starting"
        state = state if self._drain_until is None else "draining"
        return take_snapshot(state, self._config, supervisor, self._router, self._host)

    def stop(self, *, at_once: bool = False) -> None:
        if at_once:
            self._drain_until = self._now
        elif self._drain_until is None:
            self._drain_until = self._now + self._config.drain_timeout
            log.info(
                "stopping, once %d open request(s) have finished; a second signal stops at once",
                len(self._router.journals),
            )

    async def restart(self, name: str | None) -> None:
        self._check_serving()
        known = [plan.name for plan in self._plans]
        names = known if name is None else [name.partition(".")[0]]  # A worker stands for its replica.
        if names[0] not in known:
            raise Refused(f"There is no replica {name!r}: the cluster has {', '.join(known)}.")
        for each in names:
            self._supervisor.replace(each)
        await self._await_changes(names)

    async def scale(self, data_parallel_size: int | None, prefill: int | None, decode: int | None) -> None:
        self._check_serving()
        asked = {"data_parallel_size": data_parallel_size, "prefill": prefill, "decode": decode}
        update = {name: count for name, count in asked.items() if count is not None}
        flags = " or ".join(flag(name) for name in asked if getattr(self._config, name))
        if not update or not all(getattr(self._config, name) for name in update):
            raise Refused(f"This cluster's roles are {' and '.join(roles(self._config))}: scale it with {flags}.")
        if min(update.values()) < 1:
            raise Refused("Each role needs at least one replica: use `paddock stop` to end the cluster.")
        if any(replica.wanted is None for replica in self._supervisor.replicas.values()):
            raise Unavailable("A replica is still leaving: try again in a moment.")
        config = self._config.model_copy(update=update)
        plans = lay_out(config, self._devices, self._cores, self._plans)
        self._check_memory(plans)
        added = [plan.name for plan in plans if plan.name not in self._supervisor.replicas]
        self._config = config
        self._follow(plans)
        await self._await_changes(added)

    def _check_serving(self) -> None:
        if reason := self.unready_reason():
            raise Unavailable(reason)

    def _check_memory(self, plans: list[ReplicaPlan]) -> None:
        assert self._sizes
        size_of = partial(self._sizes.replica_bytes, block_size=self._config.block_size)
        more = sum(size_of(plan.role) for plan in plans) - sum(size_of(plan.role) for plan in self._plans)
        if more > (free := free_memory()):
            raise Refused(
                f"The new pools need {readable(more)}, but {readable(free)} of memory is free: "
                "ask for fewer replicas, or start the cluster with smaller pools."
            )

    async def _await_changes(self, names: list[str]) -> None:
        deadline = self._now + self._config.startup_timeout * len(self._supervisor.replicas)
        while self._supervisor.is_changing:
            self._check_serving()
            if self._now > deadline:
                raise Unavailable("The replicas are still changing: `paddock status` shows them.")
            await asyncio.sleep(TICK_S / 5)
        for replica in self._supervisor.replicas.values():
            if replica.name in names and replica.phase is Phase.GIVEN_UP:
                raise Unavailable(f"{replica.name} did not start: {replica.failure}.")
