"""The controller's process: it passes the messages that arrive to `Controller.handle`, and sends what that returns."""

import gc
from collections.abc import Iterator
from itertools import islice

from ipc.child import IDLE_POLL_MS, Child, run_child, set_title
from ipc.codec import decode, encode
from launcher.control.controller import Controller
from launcher.planning.plan import OWN_NODE
from launcher.protocol.control import Expel, Govern
from launcher.protocol.mail import Address, Envelope
from launcher.protocol.names import CONTROLLER, FIRST_LAUNCHER
from launcher.protocol.validation import decode_checked
from launcher.settings.rules import Resolved

_FRAMES_PER_TURN = 16


def _open(frames: Iterator[list[Envelope]], malformed: list[str]) -> Iterator[tuple[Address, object]]:
    """Decode each message. A host that sends a malformed one joins `malformed`, and its later ones are dropped."""
    for frame in frames:
        for envelope in frame:
            sender = Address(envelope.node, envelope.sender)
            if envelope.node == OWN_NODE:
                yield sender, decode(envelope.data)
                continue
            try:
                message = decode_checked(envelope.data)
            except ValueError:
                malformed.append(envelope.node)
            else:
                if envelope.node not in malformed:
                    yield sender, message


def main(child: Child) -> None:
    line, task = child.launcher, child.await_task(Govern)
    set_title(CONTROLLER)
    child.pulse.begin_watch()
    controller = Controller(task, Resolved.model_validate(task.config), child.pulse)
    gc.freeze()
    while True:
        child.pulse.note_work()
        malformed: list[str] = []
        effects = controller.handle(_open(islice(line.receive(), _FRAMES_PER_TURN), malformed))
        envelopes = [Envelope(to.node, CONTROLLER, to.name, encode(message)) for to, message in effects]
        for node in malformed:
            expulsion = Expel(node, "it sent a malformed or oversized frame", is_malformed=True)
            envelopes.append(Envelope(OWN_NODE, CONTROLLER, FIRST_LAUNCHER, encode(expulsion)))
        if envelopes:
            line.send(envelopes)
        line.socket.poll(IDLE_POLL_MS)


if __name__ == "__main__":
    run_child("spare controller", main)
