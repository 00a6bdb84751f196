"""The rest of the cluster, as a front end's routes see it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from launcher.frontend.deadlines import move_on_after
from launcher.frontend.errors import ApiError, unavailable
from launcher.frontend.journals import Journals, new_id
from launcher.frontend.model import ServedModel
from launcher.protocol.control import ChangeRequest
from launcher.protocol.events import Answer, Json, Query
from launcher.protocol.front_ends import AWAITS_HOST, STARTING, UPDATING, Standing, StopCluster
from launcher.protocol.jobs import Recall
from launcher.protocol.models import AskUpdate
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER

ANSWER_DEADLINE_S = 5.0


class Service:
    def __init__(self, standing: Standing, send: Callable[[str, object], None]) -> None:
        """`send` takes the receiver's name, and a message."""
        self.standing, self._send = standing, send
        self.model: ServedModel | None = None  # for new requests. Without one, the model's routes answer 503.
        self.on_new_model: Callable[[], None] = lambda: None
        self._models: dict[int, ServedModel] = {}
        self.journals = Journals(partial(send, CONTROLLER))
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._changes: dict[int, ChangeRequest] = {}

    # For the routes. Each raises `ApiError`.

    def loaded_model(self) -> ServedModel:
        if self.model is None:
            raise unavailable(self.standing.unready or STARTING)
        return self.model

    def ready_model(self) -> ServedModel:
        """The same, but only while the cluster takes requests."""
        model = self.loaded_model()
        if reason := self.standing.unready:
            raise unavailable(reason)
        return model

    async def query(self, topic: str, **arguments: object) -> Json:
        return await self._ask_first_launcher(Query(new_id(), topic, arguments))

    async def stop(self) -> None:
        """Returns once the cluster has begun to drain."""
        await self._ask_first_launcher(StopCluster(new_id()))

    async def update(self, settings: Json) -> Json:
        """Returns once it has begun."""
        if reason := self._why_it_cannot_change():
            raise unavailable(reason)
        return await self._ask_first_launcher(AskUpdate(new_id(), settings))

    async def change(self, request: ChangeRequest) -> None:
        """Wait until the change is over.

        This has no deadline of its own. The controller gives the change one, and the first launcher stops the cluster
        if it has no controller for too long.
        """
        if self.standing.is_updating:
            raise unavailable(UPDATING)
        if reason := self._why_it_cannot_change():
            raise unavailable(reason)
        self._changes[request.id] = request
        try:
            await self._ask(CONTROLLER, request)
        finally:
            del self._changes[request.id]

    # From the launcher

    def add_model(self, model: ServedModel) -> None:
        self._models[model.number] = model
        self._choose_model()

    def forget_model(self, number: int) -> None:
        self._models.pop(number, None)

    def set_standing(self, standing: Standing) -> None:
        self.standing = standing
        self._choose_model()
        if reason := self._why_it_cannot_change():
            for change in self._changes:
                self.hear_answer(Answer(change, status=503, error=reason))

    def recall(self, recall: Recall) -> None:
        self.journals.recall(recall)
        for change in self._changes.values():
            if not self._answers[change.id].done():
                self._send(CONTROLLER, change)

    def hear_answer(self, answer: Answer) -> None:
        if (awaited := self._answers.get(answer.id)) and not awaited.done():
            awaited.set_result(answer)

    def _choose_model(self) -> None:
        """`self.model` is replaced only if the model or its length has changed, since requests then prepare again."""
        last, model = self.model, self._models.get(self.standing.model)
        length = self.standing.max_model_len or (model.max_model_len if model else 0)
        if model is None:
            self.model = None
        elif last is None or last.number != model.number or last.max_model_len != length:
            self.model = replace(model, max_model_len=length)
            self.on_new_model()

    def _why_it_cannot_change(self) -> str | None:
        """A cluster that waits for a host can still be restarted or scaled."""
        return None if self.standing.unready == AWAITS_HOST else self.standing.unready

    async def _ask_first_launcher(self, question: Query | StopCluster | AskUpdate) -> Json:
        with move_on_after(ANSWER_DEADLINE_S):
            return await self._ask(FIRST_LAUNCHER, question)
        raise unavailable(
            f"The first host has not answered for {ANSWER_DEADLINE_S:g} s: see that `paddock serve` runs."
        )

    async def _ask(self, receiver: str, question: Query | StopCluster | AskUpdate | ChangeRequest) -> Json:
        self._answers[question.id] = asyncio.get_running_loop().create_future()
        try:
            self._send(receiver, question)
            answer = await self._answers[question.id]
        finally:
            del self._answers[question.id]
        if answer.error:
            raise unavailable(answer.error) if answer.status == 503 else ApiError(answer.status, answer.error)
        return answer.body
