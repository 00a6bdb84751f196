"""This host's front ends: how many there are, and what each must be told when it starts."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from ipc.codec import decode
from ipc.errors import Refused
from launcher.host.ports import Ports
from launcher.host.processes import Processes
from launcher.host.services import Service, start_deadline_s
from launcher.protocol.control import Death, FrontEndGone
from launcher.protocol.events import LogLine
from launcher.protocol.front_ends import (
    DRAINING,
    Close,
    Drained,
    ForgetModel,
    ModelLoaded,
    ModelTexts,
    Serve,
    Serving,
    Standing,
)
from launcher.protocol.jobs import Recall
from launcher.protocol.mail import Envelope
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER, FRONT_END_MODULE, LAUNCHER, front_end_name
from launcher.settings.config import Config
from launcher.settings.rules import count_front_ends


class FrontEnds:
    def __init__(
        self,
        config: Config,
        threads: int,
        processes: Processes,
        ports: Ports | None,
        *,
        post: Callable[[Envelope], None],
        tell: Callable[[str, object], None],
        on_line: Callable[[LogLine], None],
    ) -> None:
        """A host without `ports` has none. `tell` takes the receiver's name, and a message from this launcher."""
        self._config, self._threads, self._processes, self._ports = config, threads, processes, ports
        self._post, self._tell, self._on_line = post, tell, on_line
        self.node = ""
        self.services: dict[str, Service] = {}
        self.serving = asyncio.Event()  # It is set once one has served.
        self.failure: str | None = None  # why one ended before any had served
        self._models: dict[int, ModelTexts] = {}  # by number
        self._loaded: dict[int, set[str]] = {}  # by model, the front ends that have loaded it
        self._unfit: dict[int, str] = {}  # why they cannot use a model's files
        self._standing: Standing | None = None
        self._recall: Recall | None = None
        self._is_leaving = False
        self._drained: set[str] = set()

    @property
    def is_drained(self) -> bool:
        is_draining = self._is_leaving or bool(self._standing and self._standing.is_draining)
        return is_draining and all(name in self._drained or not each.is_ready for name, each in self.services.items())

    @property
    def unfit(self) -> str | None:
        """Why they cannot use the model that the cluster serves."""
        return self._unfit.get(self._standing.model) if self._standing else None

    def add_model(self, model: ModelTexts) -> None:
        if model.number not in self._models:
            self._models[model.number], self._loaded[model.number] = model, set()
            self._tell_all(model)

    def forget_model(self, number: int) -> None:
        for by_number in (self._models, self._loaded, self._unfit):
            by_number.pop(number, None)
        self._tell_all(ForgetModel(number))

    def have_loaded(self, number: int) -> bool:
        """Raises `Refused` if one could not."""
        if number in self._unfit:
            raise Refused(self._unfit[number])
        return self._loaded[number] >= self.services.keys()

    def set_standing(self, standing: Standing) -> None:
        """The first call starts them. Their number never falls, since each has clients."""
        count = max(count_front_ends(self._config, standing.workers, self._threads), len(self.services))
        standing, last = replace(standing, front_ends=count), self._standing
        if last and last.has_served and not (standing.has_served or standing.is_draining):
            # A new first launcher has yet to take over. Requests wait for that, as they did while it was away.
            standing = replace(
                standing, has_served=True, unready=None, model=last.model, max_model_len=last.max_model_len
            )
        self._standing = replace(standing, is_draining=True, unready=DRAINING) if self._is_leaving else standing
        self._tell_all(self._standing)
        while self._ports and len(self.services) < count:
            self._add(self._ports)

    def drain(self) -> None:
        """Have this host's front ends take no new request, because the host is leaving."""
        self._is_leaving = True
        if self._standing:
            self.set_standing(self._standing)

    def recall(self, recall: Recall | None) -> None:
        """Tell the front ends of a new controller, once for each epoch. None makes it forget the last epoch."""
        if recall and not (self._recall and self._recall.epoch == recall.epoch):
            self._tell_all(recall)
        self._recall = recall

    def tick(self, elapsed_s: float) -> None:
        for service in self.services.values():
            service.tick(elapsed_s)
            if self._models:  # Until then it has nothing to load.
                self._limit_start(service, elapsed_s)

    def close(self, reason: str) -> None:
        for service in self.services.values():
            service.let_end()
            service.send(Close(reason))

    def _limit_start(self, service: Service, elapsed_s: float) -> None:
        deadline_s = start_deadline_s(self._config)
        if service.add_loading_time(elapsed_s) > deadline_s:
            reason = f"it had not loaded the tokenizer after {deadline_s:g} s"
            service.end_hang(reason)
            if not self.serving.is_set():
                self.failure = f"Start-up failed: {service.name} hung: {reason}."

    def _tell_all(self, message: object) -> None:
        for service in self.services.values():
            service.send(message)

    def _add(self, ports: Ports) -> None:
        name = front_end_name(len(self.services))
        self.services[name] = Service(
            name,
            FRONT_END_MODULE,
            self._processes,
            node=self.node,
            descriptors=ports.descriptors,
            on_start=self._on_start,
            on_envelope=self._on_envelope,
            on_end=self._on_end,
            report=lambda message: self._tell(FIRST_LAUNCHER, message),
        )
        self.services[name].start()

    def _on_start(self, service: Service) -> None:
        assert self._ports and self._standing
        ports = self._ports
        task = Serve(
            name=service.name,
            listener=ports.listener.fileno(),
            metrics_listener=ports.metrics.fileno() if ports.metrics else None,
            certificate=ports.certificate.descriptor if ports.certificate else None,
            owner_token=ports.owner_token,
            is_first_host=not self.node,
            allowed_origins=self._config.allowed_origins,
            traces_endpoint=self._config.otlp_traces_endpoint,
            standing=self._standing,
            models=list(self._models.values()),
        )
        service.send(task)
        if self._recall:
            service.send(self._recall)

    def _on_envelope(self, service: Service, envelope: Envelope) -> None:
        if envelope.receiver != LAUNCHER:
            self._post(envelope)
            return
        match message := decode(envelope.data):
            case LogLine():
                self._on_line(replace(message, source=service.name))
            case Serving():
                service.is_ready = True
                self.serving.set()
            case ModelLoaded(number, error) if error:
                self._unfit[number] = error
            case ModelLoaded(number) if number in self._loaded:
                self._loaded[number].add(service.name)
            case Drained():
                self._drained.add(service.name)

    def _on_end(self, service: Service, death: Death) -> None:
        self._drained.discard(service.name)
        self._tell(CONTROLLER, FrontEndGone(service.name))
        if not (self.serving.is_set() or death.signal or death.is_hang):  # It would fail again.
            self.failure = f"Start-up failed: {service.name} {death.cause}."
