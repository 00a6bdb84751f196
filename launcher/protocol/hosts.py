"""What an agent and its launcher say to each other.

    agent --Join--> launcher --Welcome--> agent --Offer--> launcher, and from then on the rest

A session is one TCP connection, and is never resumed. So no message is lost or repeated within one, and none from an
earlier one counts. `Join` and `Dismiss` are read by other versions too, and must never change.
"""

from typing import Any

import ipc.leases  # noqa: F401  An agent relays these, and only imported messages can be decoded.
from ipc.codec import message
from ipc.messages import PeerSettings, WorkerSettings
from launcher.devices.inventory import Inventory
from launcher.host.report import HostReport

MAX_AGENT_FRAME_BYTES = 8 << 20
MAX_LAUNCHER_FRAME_BYTES = 128 << 20  # It may hold a picture.
BEAT_S = 0.4  # A dead peer is noticed at the next send, a silent one after --host-timeout.
RETRY, STOP, REFUSED = "retry", "stop", "refused"


@message
class Join:
    version: str


@message
class Dismiss:
    """Launcher to agent: the session is over."""

    then: str  # RETRY, STOP or REFUSED
    reason: str


@message
class Welcome:
    config: dict[str, Any]
    settings: WorkerSettings


@message
class Offer:
    agent: str  # the same in each session of one process
    name: str
    role: str | None
    inventory: Inventory
    workers: int  # that it would like to run, if it joins late; 0 for one replica
    model_config: dict[str, Any]
    content: bytes  # the digest of its weights
    block_size: int
    peers: PeerSettings
    launcher_address: str  # at which it reached the launcher
    draft_content: bytes = b""  # the digest of its draft model


@message
class Beat:
    """Launcher to agent."""


@message
class Status:
    """Agent to launcher, as its beat, and after each change."""

    report: HostReport
    free_bytes: int


@message
class Leave:
    """Agent to launcher: move my requests away, then dismiss me."""


@message
class StartManager:
    """Launcher to agent. A `ReplicaPlan` starts a replica, and a `Death` comes back."""

    name: str


@message
class Kill:
    name: str


@message
class Relayed:
    """To or from the process of this name."""

    name: str
    message: Any


@message
class Printed:
    name: str
    text: str
