"""Which kinds of device this host can run a model on, and which one `--device auto` takes."""

from dataclasses import dataclass

from ipc.errors import Refused
from launcher.devices import kunlun, nvidia
from launcher.devices.found import Absent, Unusable
from launcher.devices.paddle_build import paddle_fault

VENDORS = {"gpu": nvidia, "xpu": kunlun}  # in order of preference


@dataclass(frozen=True)
class Discovery:
    kind: str
    reason: str
    cards_lie_idle: bool  # for a cause that the user can mend


def discover(*, built_in_runner: bool) -> Discovery:
    reasons: list[str] = []
    idle = False
    for kind in VENDORS:
        try:
            count = _count_usable(kind, built_in_runner)
            if not built_in_runner:  # One that was written for the CPU expects its pool in host memory.
                raise Unusable(f"a custom runner takes cards only if you give --device {kind}")
            return Discovery(kind, "; ".join([*reasons, f"{count} {kind.upper()} card(s) are visible"]), idle)
        except Absent as absent:
            reasons.append(str(absent))
            if isinstance(absent, Unusable):
                idle = True
    return Discovery("cpu", "; ".join(reasons), idle)


def require(kind: str, *, built_in_runner: bool) -> None:
    """Refuse a kind of device on which this host could start no worker."""
    if kind == "cpu" and built_in_runner and (fault := paddle_fault(kind)):
        raise Refused(f"The built-in models cannot run on this host, as {fault}.")
    try:
        if kind in VENDORS:
            _count_usable(kind, built_in_runner)
    except Absent as absent:
        raise refusal(kind, absent) from None


def refusal(kind: str, absent: Absent) -> Refused:
    return Refused(f"--device {kind} cannot run on this host, as {absent}. --device cpu needs no card.")


def _count_usable(kind: str, built_in_runner: bool) -> int:
    cards = VENDORS[kind].find_cards()
    needs_paddle = built_in_runner or kind == "xpu"  # An XPU's pool is a Paddle tensor.
    if needs_paddle and (fault := paddle_fault(kind, [card.gpu for card in cards if card.gpu])):
        raise Unusable(f"{len(cards)} {kind.upper()} card(s) are visible, but {fault}")
    return len(cards)
