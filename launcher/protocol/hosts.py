"""What a joined host's launcher and the first launcher say to each other.

    host --Join--> first --Welcome--> host --Offer--> first --Admitted--> host, and from then on the rest

A session is one TCP connection, and is never resumed. So no message is lost or repeated within one, and none from an
earlier one counts. `Join` and `Dismiss` are read by other versions too, and must never change.
"""

from typing import Any

from ipc.codec import message
from ipc.messages import PeerSettings, WorkerSettings
from launcher.devices.cards import Card
from launcher.devices.inventory import Inventory
from launcher.protocol.control import Record
from launcher.protocol.events import Json
from launcher.protocol.front_ends import ModelTexts
from launcher.protocol.mail import Envelope

MAX_FRAME_BYTES = 8 << 20  # from a joined host, which sends a longer message in several frames
MAX_MESSAGE_BYTES = 128 << 20  # It may hold a picture.
BEAT_S = 0.4  # A dead peer is noticed at the next send, a silent one after --host-timeout.
RETRY = "retry"  # Keep your processes, and join again.
RESET = "reset"  # The cluster has failed: end them, and join again.
STOP, REFUSED = "stop", "refused"


@message
class Join:
    version: str


@message
class Dismiss:
    """The session is over."""

    then: str  # RETRY, RESET, STOP or REFUSED
    reason: str


@message
class Welcome:
    launcher: str  # the random id of the first launcher's process
    cluster: bytes  # a digest of the model and the flags. A host keeps its processes only while it stays the same.
    config: Json
    settings: WorkerSettings
    model: ModelTexts
    likeness: bytes = b""  # see `Beat`


@message
class Offer:
    launcher: str  # the random id of its process
    name: str
    role: str | None
    inventory: Inventory
    workers: int  # see `HostJoined`
    model_config: dict[str, Any]
    content: bytes  # the digest of its weights
    block_size: int
    peers: PeerSettings
    first_host_address: str  # at which it reached the first host
    draft_content: bytes = b""  # the digest of its draft model
    serves_clients: bool = False
    # From an earlier session in this cluster: its name there, and its copy of the record that another first
    # launcher sent.
    node: str | None = None
    record: Record | None = None


@message
class Admitted:
    node: str


@message
class Beat:
    """To a joined host."""

    # Once an update has ended, a digest of what runs. The host then also keeps its processes for a new first launcher
    # whose flags describe that.
    updated_to: bytes = b""


@message
class Vitals:
    cpu_percent: float | None = None  # 100 is one core
    memory_bytes: int | None = None  # proportional set size: a shared page is divided among those that map it


@message
class ProcessReport:
    """Times are durations, since hosts' clocks differ."""

    name: str | None  # A spare has none.
    kind: str  # the module that it runs
    pid: int
    has_imported: bool
    uptime_s: float
    silent_s: float  # since its last progress
    vitals: Vitals


@message
class ServiceReport:
    """Of a front end or the controller, which their launcher restarts by itself."""

    name: str
    state: str  # starting, ready or restarting
    restarts: int
    last_exit: str | None = None  # its cause
    since_exit_s: float = 0.0


@message
class HostReport:
    """A joined host's beat. It is also sent after each change."""

    processes: list[ProcessReport]
    cards: list[Card]
    services: list[ServiceReport]
    launcher: Vitals
    is_drained: bool = False  # Its front ends take no new request, and owe no answer.


@message
class Leave:
    """To the first launcher: move my requests away, then dismiss me."""


@message
class Mail:
    envelopes: list[Envelope]
