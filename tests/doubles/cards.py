"""The environment of a new process whose cards are doubles."""

import os
from pathlib import Path

_HERE = Path(__file__).parent


def card_environment(kind, cards=2):
    folders = [_HERE / kind, _HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), "CARD_DOUBLE_COUNT": str(cards)}
