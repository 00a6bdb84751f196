"""The environment of a new process whose cards are doubles."""

import os
import tempfile
from functools import cache
from pathlib import Path

_HERE = Path(__file__).parent


def card_environment(kind, cards=2, card_bytes=8 << 30):
    """Each call makes new, empty cards, which all processes with this environment share."""
    folders = [_HERE / kind, _HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "CARD_DOUBLE_COUNT": str(cards),
        "CARD_DOUBLE_BYTES": str(card_bytes),
        "CARD_DOUBLE_RECEIPTS": tempfile.mkdtemp(dir=_scratch().name),
    }


@cache
def _scratch():
    return tempfile.TemporaryDirectory()
