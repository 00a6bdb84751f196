"""How messages reach the controller and leave it: through each host's launcher, and then the first launcher.

    front end, worker, cache manager <--> launcher <--> first launcher <--> controller

The launchers pass envelopes on in order and unchanged. So nothing has to connect anew when the controller is replaced,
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
