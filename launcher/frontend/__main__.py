"""A front end's process: it serves HTTP on the launcher's socket, until the launcher closes it."""

import asyncio
import gc
import logging

from ipc.child import IDLE_POLL_MS, Child, run_child, set_title
from ipc.codec import decode, encode
from ipc.errors import Refused
from ipc.pump import Pump
from launcher.frontend.http.access import Access
from launcher.frontend.http.listener import SharedListener
from launcher.frontend.http.server import ApiServer
from launcher.frontend.memory import MEMORY
from launcher.frontend.model import load_model
from launcher.frontend.replies import REPLIES
from launcher.frontend.service import Service
from launcher.frontend.traffic import TRAFFIC
from launcher.log.forwarding import forward_log, set_logs_prompts
from launcher.planning.plan import OWN_NODE
from launcher.protocol.events import Answer, Poll
from launcher.protocol.front_ends import Close, Drained, ForgetModel, ModelLoaded, ModelTexts, Serve, Serving, Standing
from launcher.protocol.jobs import JobEvent, Recall, Tokens
from launcher.protocol.mail import Envelope
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER
from launcher.protocol.outbox import Outbox

_DRAIN_LOOK_S = 0.02


class FrontEnd:
    def __init__(self, child: Child, task: Serve) -> None:
        self._child, self._name, self._loop = child, task.name, asyncio.get_running_loop()
        self._outbox = Outbox(self._send_frame)
        self._service = Service(task.standing, self._send)
        self._access = Access(task.standing.keys, task.owner_token, is_first_host=task.is_first_host)
        self._access.scheme = "http" if task.certificate is None else "https"
        listener = SharedListener(fileno=task.listener)
        metrics_listener = None if task.metrics_listener is None else SharedListener(fileno=task.metrics_listener)
        self._server = ApiServer(
            self._service,
            self._access,
            listener,
            metrics_listener,
            task.allowed_origins,
            certificate=task.certificate,
            traces_endpoint=task.traces_endpoint,
        )
        self._closed: asyncio.Future[str] = self._loop.create_future()
        self._loading: dict[int, asyncio.Task[None]] = {}
        self._has_announced = False
        self._pump = Pump(child.launcher.socket, self._receive)
        forward_log(lambda line: self._loop.call_soon_threadsafe(self._send, LAUNCHER, line))
        self._set_standing(task.standing)

    async def run(self, models: list[ModelTexts]) -> None:
        for model in models:  # Meanwhile, connections wait in the port's queue or go to another front end.
            await self._load(model)
        await self._server.start()
        self._beat()
        if self._service.standing.is_draining:
            self._await_drain()
        await self._server.close(await self._closed)
        await asyncio.sleep(0)  # This lets the last lines of the log reach the outbox.
        self._outbox.flush()
        self._child.launcher.close()

    def _beat(self) -> None:
        self._child.pulse.note_work()
        self._loop.call_later(IDLE_POLL_MS / 1000, self._beat)

    def _send(self, receiver: str, message: object) -> None:
        self._outbox.post(Envelope(OWN_NODE, self._name, receiver, encode(message)))

    def _send_frame(self, envelopes: list[Envelope]) -> None:
        self._child.launcher.send(envelopes)
        self._pump.read_soon()

    def _receive(self, parts: list[bytes]) -> None:
        received = decode(parts[0])
        for message in received if isinstance(received, list) else [received]:
            self._hear(message)

    def _hear(self, message: object) -> None:
        service = self._service
        match message:
            case Tokens():
                service.journals.hear_tokens(message)
            case JobEvent():
                service.journals.hear_event(message)
            case Poll():
                self._send(FIRST_LAUNCHER, TRAFFIC.take(message.number, REPLIES.take_counts()))
            case Answer():
                service.hear_answer(message)
            case Recall():
                service.recall(message)
            case Standing():
                begins_to_drain = message.is_draining and not service.standing.is_draining
                self._set_standing(message)
                if begins_to_drain:
                    self._await_drain()
            case ModelTexts():
                self._loading[message.number] = asyncio.create_task(self._load(message))
            case ForgetModel(number):
                if loading := self._loading.pop(number, None):
                    loading.cancel()
                service.forget_model(number)
            case Close() if not self._closed.done():
                self._closed.set_result(message.reason)

    async def _load(self, texts: ModelTexts) -> None:
        try:
            self._service.add_model(await asyncio.to_thread(load_model, texts))
        except Exception as error:
            if not isinstance(error, Refused):
                logging.getLogger(__name__).exception("the model could not be loaded")
            self._send(LAUNCHER, ModelLoaded(texts.number, str(error)))
            return
        self._send(LAUNCHER, ModelLoaded(texts.number))
        if not self._has_announced:  # Once it serves, this would also freeze the objects of open requests.
            gc.freeze()
        self._child.pulse.begin_watch()
        self._announce()

    def _set_standing(self, standing: Standing) -> None:
        self._service.set_standing(standing)
        self._access.keys, MEMORY.front_ends = standing.keys, standing.front_ends
        set_logs_prompts(standing.logs_prompts)
        self._announce()

    def _announce(self) -> None:
        if self._service.model and self._service.standing.has_served and not self._has_announced:
            self._has_announced = True
            self._send(LAUNCHER, Serving())

    def _await_drain(self) -> None:
        if self._server.owes_answers:
            self._loop.call_later(_DRAIN_LOOK_S, self._await_drain)
        else:
            self._send(LAUNCHER, Drained())


async def _serve(child: Child, task: Serve) -> None:
    await FrontEnd(child, task).run(task.models)


def main(child: Child) -> None:
    task = child.await_task(Serve)
    set_title(task.name)
    asyncio.new_event_loop().run_until_complete(_serve(child, task))  # `asyncio.run` would wait for its threads.


if __name__ == "__main__":
    run_child("front end", main)
