"""Keeps compiled programs on disk, so that a restarted worker's streams do not wait for the compiler."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


def kept_or_compiled(key: str, compile_anew: Callable[[], bytes]) -> bytes:
    """The key must hold all that the result depends on. An unusable folder or a torn file only costs time."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    file = home / "paddock" / "cubins-v1" / sha256(key.encode()).hexdigest()
    with suppress(OSError):
        kept = file.read_bytes()
        if sha256(kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
            return kept[_DIGEST_BYTES:]
    cubin = compile_anew()
    with suppress(OSError):
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:  # Other workers may be writing the same.
            (draft := Path(folder, "cubin")).write_bytes(sha256(cubin).digest() + cubin)
            draft.replace(file)
    return cubin
