"""How messages travel. Each process talks to its host's launcher alone, and each launcher to the first.

    front end, worker, cache manager <--> launcher <--> first launcher <--> controller

The launchers pass envelopes on in order and unopened. So nothing has to connect anew when the controller is replaced,
and all that a dead controller said arrives before anything that the next one says.
"""

from typing import NamedTuple

from ipc.codec import message


class Address(NamedTuple):
    node: str
    name: str


@message
class Envelope:
    node: str  # One end is always on the first host. This is the host of the other.
    sender: str
    receiver: str
    data: bytes  # an encoded message
