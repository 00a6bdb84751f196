"""Picks XPUs that nobody holds, for a scheduler that grants a number of cards without saying which."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from launcher.devices import kunlun
from launcher.devices.found import VISIBLE_DEVICES, Unusable

IDLE_BYTES = 1 << 30  # A context alone takes less.
DEADLINE_S = 60.0  # The workers of an agent that has just died may still hold their memory.


@contextmanager
def claim_xpus(count: int) -> Iterator[None]:
    """From now on, this process's children see only the claimed cards."""
    if os.environ.get(VISIBLE_DEVICES["gpu"]) == "":  # Ray's way to grant no GPU would hide the XPUs too.
        del os.environ[VISIBLE_DEVICES["gpu"]]
    identities, deadline = [card.identity for card in kunlun.find_cards()], time.monotonic() + DEADLINE_S
    with ExitStack() as claims:
        try:
            while len(held := _claim_idle(identities, count, claims)) < count:
                claims.close()  # Two that each kept a part could wait for one another.
                if time.monotonic() > deadline:
                    raise Unusable(
                        f"{count} XPU card(s) were granted, but only {len(held)} of {len(identities)} are idle: "
                        "see who holds the others in `xpu-smi`"
                    )
                time.sleep(1)
        finally:
            kunlun.stop_meter()
        kunlun.show_only(held)
        yield


def _claim_idle(identities: list[str], most: int, claims: ExitStack) -> list[str]:
    """Other programs show by their memory. Another Paddock may have none yet, so it holds a name until it dies."""
    held: list[str] = []
    for identity, (_, used_bytes, _, _) in zip(identities, kunlun.read_cards(identities), strict=True):
        if len(held) < most and (used_bytes or 0) < IDLE_BYTES:
            with suppress(OSError):
                claims.enter_context(socket.socket(socket.AF_UNIX)).bind(
                    f"\0paddock{kunlun.DEVICE_FILES}/xpu{identity}"
                )
                held.append(identity)
    return held
