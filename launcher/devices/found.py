"""What discovery finds, for any kind of card."""

from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.devices.paddle_build import Gpu

VISIBLE_DEVICES = {"gpu": "CUDA_VISIBLE_DEVICES", "xpu": "XPU_VISIBLE_DEVICES"}


class Absent(Exception):
    """This host shows no card of a kind. The text says why."""


class Unusable(Absent):
    """There are cards, or their driver, but something must be mended first. The text says how."""


@dataclass(frozen=True)
class Found:
    identity: str  # names the physical card in a child's visibility variable
    near_cores: list[int]  # empty if unknown
    faults: list[str] = field(default_factory=list)  # what is likely to stop a cluster on it, with advice
    gpu: Gpu | None = None


def select_visible(variable: str, listed: str, look_up: Callable[[str], Found | None]) -> list[Found]:
    """As in CUDA, the list ends at its first entry that names no further card."""
    visible: list[Found] = []
    for entry in listed.split(","):
        card = look_up(entry.strip())
        if card is None or card in visible:
            break
        visible.append(card)
    if not visible:
        raise Absent(f"{variable}={listed!r} hides every card")
    return visible
