"""The digest of a model's weights and config. It enters the keys of stored blocks, so its value must not change."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from cache_manager.keys import digest
from worker.models.findings import FINDINGS


def weights_digest(folder: Path, config: dict[str, Any], marks_by_name: dict[str, list[int]]) -> bytes:
    """`marks_by_name` is the folder's fingerprint. A file's hash is kept on disk under it, so it is read only once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddock" / "weight-hashes-v1"
    hashes = []
    for name, marks in marks_by_name.items():
        path = (folder / name).resolve()
        entry = cache / digest(bytes(path), repr(marks).encode()).hex()
        known = entry.read_bytes() if os.access(entry, os.R_OK) else b""
        if len(known) != hashlib.sha256().digest_size:
            known = _hash_file(path)
            with suppress(OSError):  # Without a cache, the next start is only slower.
                cache.mkdir(parents=True, exist_ok=True)
                entry.write_bytes(known)
        hashes.append(known)
    saved = {key: value for key, value in config.items() if key not in FINDINGS}  # The weights imply those.
    return digest(json.dumps(saved, sort_keys=True).encode(), *hashes)


def _hash_file(path: Path) -> bytes:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.digest()
