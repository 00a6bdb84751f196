"""The models that this host has. It gets those that the controller names, and forgets the others."""

import asyncio
import logging
from collections.abc import Callable

from ipc.errors import Refused
from launcher.host.front_ends import FrontEnds
from launcher.host.workers import Workers
from launcher.model.versions import LocalModel, fetch_model
from launcher.protocol.models import KeepModels, ModelFetched, ModelSpec
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_LOOK_S = 0.02


class Models:
    def __init__(
        self, config: Config, workers: Workers, front_ends: FrontEnds, tell_controller: Callable[[object], None]
    ) -> None:
        self._config, self._workers, self._front_ends, self._tell = config, workers, front_ends, tell_controller
        self.own_copies: dict[str, str] = {}  # see `fetch_model`
        self.local: dict[int, LocalModel] = {}
        self._fetching: dict[int, asyncio.Task[None]] = {}

    def add(self, model: LocalModel) -> None:
        self.local[model.texts.number] = model
        self._workers.add_model(model.texts.number, model.settings)
        self._front_ends.add_model(model.texts)

    def keep(self, order: KeepModels) -> None:
        wanted = {spec.number: spec for spec in order.models}
        for number in (self.local.keys() | self._fetching.keys()) - wanted.keys():
            if task := self._fetching.pop(number, None):
                task.cancel()
            self.local.pop(number, None)
            self._front_ends.forget_model(number)
        self._workers.keep_models(wanted.keys(), order.packed)
        for number in wanted.keys() - self.local.keys() - self._fetching.keys():
            self._fetching[number] = asyncio.create_task(self._fetch(wanted[number]))

    async def _fetch(self, spec: ModelSpec) -> None:
        """A download fails once it stalls. In an update, the controller also keeps a deadline for the whole fetch."""
        error = None
        try:
            model = await asyncio.to_thread(fetch_model, spec, self._config, self.own_copies)
            self._front_ends.add_model(model.texts)
            while not self._front_ends.have_loaded(spec.number):
                await asyncio.sleep(_LOOK_S)
            self.add(model)
        except Exception as failure:
            if not isinstance(failure, Refused):
                log.exception("a model could not be fetched")
            self._front_ends.forget_model(spec.number)
            error = str(failure)
        del self._fetching[spec.number]
        self._tell(ModelFetched(spec.number, error))
