"""The first launcher's part in `paddock update`: it finds and checks the new model, then hands it to the controller."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace

import anyio

from ipc.errors import Refused
from launcher.host.controller_keeper import ControllerKeeper
from launcher.model.files import prepare_model
from launcher.model.versions import describe_model
from launcher.protocol.events import Answer, Event, Json
from launcher.protocol.front_ends import STARTING, UPDATING
from launcher.protocol.models import CHECKING, DONE, FAILED, AskUpdate, BeginUpdate, ModelSpec, UpdateStatus
from launcher.settings.rules import Resolved
from launcher.settings.updates import plan_update, with_live_settings

log = logging.getLogger(__name__)


class Updates:
    def __init__(
        self,
        config: Resolved,
        controller: ControllerKeeper,
        note: Callable[[Event], None],
        on_change: Callable[[], None],
    ) -> None:
        self._config, self._controller, self._note, self._on_change = config, controller, note, on_change
        self._own: UpdateStatus | None = None  # until the controller has taken the update over
        self._pending: ModelSpec | None = None
        self._checking: asyncio.Task[None] | None = None

    @property
    def status(self) -> UpdateStatus | None:
        health = self._controller.health
        rolled = health.update if health else None
        return self._own if self._own and not (rolled and rolled.id == self._own.id) else rolled

    @property
    def is_under_way(self) -> bool:
        return bool(self.status and not self.status.is_over)

    def hear(self, request: AskUpdate) -> Answer:
        health = self._controller.health
        if not (health and health.has_served):
            return Answer(request.id, status=503, error=STARTING)
        if self.is_under_way:
            return Answer(request.id, status=503, error=UPDATING)
        current = health.model
        try:
            settings = with_live_settings(self._config, current.settings)
            config, given = plan_update(self._config, current.given, settings, request.settings)
        except Refused as error:
            return Answer(request.id, status=400, error=str(error))
        self._own = UpdateStatus(secrets.randbits(48) + 1, config.model, CHECKING)
        self._checking = asyncio.create_task(self._check(self._own, config, given, current))
        self._checking.add_done_callback(lambda _: self._on_change())
        self._on_change()
        return Answer(request.id, vars(self._own))

    def tick(self) -> None:
        """Repeat `BeginUpdate` until the controller's `Health` shows the update, since a controller may die with it."""
        if self._pending and self.status is self._own:
            self._controller.tell(BeginUpdate(self._pending))

    async def _check(self, status: UpdateStatus, config: Resolved, given: Json, current: ModelSpec) -> None:
        def find() -> ModelSpec:
            return describe_model(prepare_model(config), status.id, current.serial + 1, given)[0]

        self._pending = None
        try:
            with anyio.move_on_after(config.startup_timeout) as waiting:
                spec = await asyncio.to_thread(find)
            if waiting.cancelled_caught:
                raise Refused(
                    f"It was not downloaded within --startup-timeout ({config.startup_timeout:g} s): try again."
                )
        except Exception as error:
            if not isinstance(error, Refused):
                log.exception("an update could not be checked")
            self._own = replace(status, state=FAILED, error=str(error))
            self._note(Event("refused", "cluster", f"an update was refused. {error}", logging.WARNING))
            return
        if (spec.settings, spec.worker, spec.texts) == (current.settings, current.worker, current.texts):
            self._own = replace(status, state=DONE)
        else:
            self._pending = spec
