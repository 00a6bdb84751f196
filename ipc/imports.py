"""Importing the class that a setting names."""

import os
import pkgutil
import sys
from importlib.util import find_spec
from typing import Any


def import_named(name: str) -> Any:
    """`name` is module:Class. The working folder joins the path only if that module is not installed.

    Libraries probe for modules that may not exist, as Paddle does for `dl`, and would run a user's file of that name.
    Once on the path the folder stays, last, because the module may import its neighbours at any time.
    """
    installed = find_spec(name.partition(":")[0].partition(".")[0])
    if installed is None or installed.origin is None:  # A namespace package may have a part in any folder.
        sys.path.append(os.getcwd())
    return pkgutil.resolve_name(name)
