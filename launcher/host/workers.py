"""This host's workers and cache managers, with their spares and packed weights. The controller says which run."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ipc.codec import decode, encode
from ipc.errors import CaptureFailed
from ipc.group import create_group
from ipc.memory import Memfd
from ipc.messages import Assign, Loaded, Ready, Stop, WorkerSettings
from launcher.devices.inventory import Inventory
from launcher.host.process import Process
from launcher.host.processes import Processes
from launcher.planning.plan import ReplicaPlan, runs_draft_model, worker_name
from launcher.protocol.control import Death, ProcessState
from launcher.protocol.names import MANAGER_MODULE, WORKER_MODULE
from launcher.settings.config import Config

_SPARE_DELAY_S = 0.5  # Resumed requests get the cores before a new spare's imports do.
_SPARE_RETRY_S = 5.0
_MOST_DEAD = 256  # that a census names. Each update leaves the names of its old cache managers behind.


@dataclass
class _Model:
    settings: WorkerSettings
    weights: dict[int, list[Memfd]] = field(default_factory=dict)  # packed, by number of ranks and then rank
    draft_weights: Memfd | None = None

    def weights_for(self, ranks: int) -> list[Memfd]:
        if ranks not in self.weights:
            self.weights[ranks] = [Memfd(f"weights-{rank}-of-{ranks}", 0) for rank in range(ranks)]
        if self.settings.speculation and self.settings.speculation.draft and not self.draft_weights:
            self.draft_weights = Memfd("weights-draft", 0)
        return self.weights[ranks]


class Workers:
    def __init__(
        self,
        config: Config,
        inventory: Inventory,
        processes: Processes,
        *,
        relay: Callable[[str, bytes], None],
        on_loaded: Callable[[], None],
        on_death: Callable[[Death], None],
        on_line: Callable[[str, str], None],
    ) -> None:
        self._config, self._inventory, self._processes = config, inventory, processes
        self._relay, self._on_loaded, self._on_death, self._on_line = relay, on_loaded, on_death, on_line
        self._models: dict[int, _Model] = {}  # by number
        self._named: dict[str, Process] = {}
        self._states: dict[str, ProcessState] = {}  # the dead ones in the order of their deaths
        self._lacks_graphs = False  # A worker could not capture them.
        self._used_devices: set[str] = set()
        self._spares_wanted = 0
        self._spares_wait_s = 0.0

    @property
    def census(self) -> list[ProcessState]:
        return list(self._states.values())

    @property
    def are_serving(self) -> bool:
        """Whether all have finished loading. Until then they need the cores, and no spare is started."""
        return all(process.is_serving for process in self._named.values())

    def keep_spares(self, count: int) -> None:
        try:
            self._spawn_spares(count)
        except OSError as error:
            self._note_failed_spare(f"could not be started: {error}")

    def add_model(self, number: int, settings: WorkerSettings) -> None:
        self._models[number] = _Model(settings)

    def keep_models(self, numbers: Collection[int], packed: Collection[int]) -> None:
        """A host that is to keep no weights needs no spares either."""
        known = {number: model for number, model in self._models.items() if number in numbers}
        self._models = {number: each if number in packed else _Model(each.settings) for number, each in known.items()}
        if self._states and not packed:
            self._spares_wanted = 0
            for spare in self._spares:
                spare.kill()

    def start_replica(self, plan: ReplicaPlan, start: int, number: int) -> None:
        ranks, model = len(plan.devices), self._models[number]
        settings = model.settings
        if self._lacks_graphs and settings.graphs_optional:
            settings = replace(settings, use_cudagraph=False)
        names = [worker_name(plan.name, rank) for rank in range(ranks)]
        if self._config.spares:
            self._spares_wanted = max(self._spares_wanted, ranks)
        self._spares_wait_s = max(self._spares_wait_s, _SPARE_DELAY_S)  # A restart can fit between two ticks.
        with self._starting(names, start):
            group = create_group(ranks)
            weights = model.weights_for(ranks)
            draft_weights = model.draft_weights.handle if model.draft_weights else None
            self._spawn_spares(ranks)
            for rank, (name, process) in enumerate(zip(names, self._spares, strict=False)):
                self._named[name], process.group = process, group
                process.take_name(name)
                process.has_optional_graphs = settings.use_cudagraph and settings.graphs_optional
                device = plan.devices[rank]
                is_alone = device not in self._used_devices and self._inventory.slots(device) == 1
                self._used_devices.add(device)
                place = device, plan.cores[rank], weights[rank].handle, group.handle
                draft = draft_weights if runs_draft_model(plan.role, rank) else None
                task = Assign(name, plan.name, rank, ranks, *place, settings, plan.threads[rank], is_alone, draft)
                self.send(name, encode(task))

    def start_manager(self, name: str, start: int) -> None:
        with self._starting([name], start):
            self._named[name] = self._processes.spawn(self, MANAGER_MODULE)
            self._named[name].take_name(name)

    def send(self, name: str, data: bytes) -> None:
        if process := self._named.get(name):
            self._processes.send(process, data)

    def kill(self, name: str) -> None:
        if process := self._named.get(name):
            process.kill()

    def tick(self, elapsed_s: float) -> None:
        self._spares_wait_s -= elapsed_s
        if not self.are_serving:
            self._spares_wait_s = max(self._spares_wait_s, _SPARE_DELAY_S)
        elif self._spares_wait_s <= 0:
            self.keep_spares(self._spares_wanted)
            if self._named:  # Until then, more spares are kept for the first workers.
                for surplus in self._spares[self._spares_wanted :]:
                    surplus.kill()

    def stop(self, *, flush: bool) -> None:
        """With `flush`, cache managers may first empty their queues to the store."""
        for process in (*self._named.values(), *self._spares):
            if flush and self._config.kvcache_storage_backend and process.module == MANAGER_MODULE:
                self._processes.send(process, encode(Stop()))
            else:
                process.kill()

    # From the processes

    def on_message(self, process: Process, data: bytes) -> None:
        """Relay a message. A worker sends `Loaded` and `Ready` only once, so they are kept for a later controller."""
        assert process.name
        state = self._states[process.name]
        if process.module == WORKER_MODULE and not state.is_attached:
            match decode(data):
                case Loaded() as loaded:
                    self._states[process.name] = replace(state, loaded=loaded)
                    self._on_loaded()
                case Ready():
                    self._states[process.name] = replace(state, is_attached=True)
        self._relay(process.name, data)

    def on_death(self, process: Process, death: Death, *, was_killed: bool) -> None:
        if death.exception == CaptureFailed.__name__:
            death = self._without_graphs(process, death)
        if process.name:
            if death.reaped:
                del self._named[process.name]
            self._note_death(death)
        elif not was_killed:
            self._note_failed_spare(death.cause)

    def _note_death(self, death: Death) -> None:
        state = self._states[death.name]
        if not state.death:
            del self._states[death.name]
        self._states[death.name] = replace(state, death=death)
        self._on_death(death)

    def _without_graphs(self, process: Process, death: Death) -> Death:
        if not process.has_optional_graphs:
            return replace(death, cause=f"{death.cause}; --no-use-cudagraph serves without graphs")
        self._lacks_graphs = True
        return replace(death, drops_graphs=True)

    # Starting

    @property
    def _spares(self) -> list[Process]:
        return [each for each in self._processes if each.module == WORKER_MODULE and not (each.name or each.doomed)]

    @contextmanager
    def _starting(self, names: list[str], start: int) -> Iterator[None]:
        """Running out of processes, memory or descriptors is a death like any other."""
        dead = [name for name, state in self._states.items() if not state.is_alive]
        for name in dead[:-_MOST_DEAD]:
            del self._states[name]
        self._states |= {name: ProcessState(name, start) for name in names}
        try:
            yield
        except OSError as error:
            for name in names:
                asyncio.get_running_loop().call_soon(self._note_death, Death(name, f"could not be started: {error}"))

    def _note_failed_spare(self, cause: str) -> None:
        self._spares_wait_s = _SPARE_RETRY_S
        self._on_line("spare", f"a spare worker {cause}")

    def _spawn_spares(self, count: int) -> None:
        for _ in range(count - len(self._spares)):
            self._processes.spawn(self, WORKER_MODULE, self._config.runner)
