"""The `file` backend: a folder with one file for each block, which any number of clusters may share.

Readers take no lock and need no write access. A writer locks the usage file, writes under one scratch name, and
renames. So a kill leaves at most that one scratch file, which is never read and which the next write takes over.
The usage file counts the bytes stored, so the folder is listed only to evict. A file's mtime is its last use.
"""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from cache_manager.stores.protocol import Block, Bytes, StoreContext
from cache_manager.stores.urls import gib_option, parse_options

USAGE_FILE = "paddock.usage"
SCRATCH_FILE = "paddock.incoming"
LOCK_TIMEOUT_S = 5.0
_BLOCK_FILE = re.compile(r"[0-9a-f]{32}\.block")  # Nothing else in the folder is counted or evicted.
_KEPT_BY_EVICTION = 0.9  # of the limit


class FileStore:
    def __init__(self, context: StoreContext) -> None:
        self._folder, self._max_bytes = _parse(context.url)
        self._has_counted = False
        self._make_folder()

    @staticmethod
    def check_url(url: str) -> None:
        folder, _ = _parse(url)
        if os.path.isfile(folder):
            raise ValueError("it is a file, not a folder")

    def get(self, block: Block, entry: Bytes) -> bool:
        try:
            with open(self._path(block), "rb") as file:
                if os.fstat(file.fileno()).st_size != entry.size:
                    return False
                _mark_used(file.fileno())
                return file.readinto(entry.data) == entry.size
        except FileNotFoundError:
            return False

    def put(self, block: Block, entry: Bytes) -> None:
        if entry.size > self._max_bytes:
            raise ValueError("one block is larger than max_gib")
        self._make_folder()  # Deleting the folder is a fair way to empty the store.
        usage = os.open(self._folder / USAGE_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(usage)
            self._reserve(usage, entry.size)
            self._write(self._path(block), entry)
        finally:
            os.close(usage)

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _path(self, block: Block) -> Path:
        return self._folder / f"{block.key.hex()}.block"

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Blocks reveal their prompts.

    def _reserve(self, usage: int, size: int) -> None:
        """Count a write before making it. The count can then only be too high, which the next listing corrects."""
        count = os.pread(usage, 8, 0)
        used = int.from_bytes(count, "little")
        if not count or not self._has_counted or used + size > self._max_bytes:
            used = self._evict_for(size)
            self._has_counted = True
        os.pwrite(usage, (used + size).to_bytes(8, "little"), 0)

    def _evict_for(self, size: int) -> int:
        """Return the bytes still stored, having made room for enough writes to pay for the listing."""
        files = []
        for name in filter(_BLOCK_FILE.fullmatch, os.listdir(self._folder)):
            with suppress(FileNotFoundError):
                stat = os.stat(self._folder / name)
                files.append((stat.st_mtime_ns, stat.st_size, name))
        used = sum(file_size for _, file_size, _ in files)
        for _, file_size, name in sorted(files):
            if used + size <= self._max_bytes and used <= self._max_bytes * _KEPT_BY_EVICTION:
                break
            (self._folder / name).unlink(missing_ok=True)
            used -= file_size
        return used

    def _write(self, path: Path, entry: Bytes) -> None:
        scratch = self._folder / SCRATCH_FILE
        try:
            scratch.write_bytes(entry.data)  # No fsync: what a power cut tears fails its checksum.
            _mark_used(scratch)
            scratch.replace(path)
        except OSError:
            scratch.unlink(missing_ok=True)
            raise


def _parse(url: str) -> tuple[Path, int]:
    folder, _, query = url.partition("?")
    if folder.startswith("file:///"):
        folder = unquote(folder.removeprefix("file://"))
    elif not folder or "://" in folder:
        raise ValueError("it is not a folder's path")
    max_bytes = gib_option(parse_options(query, {"max_gib": "16"}), "max_gib")
    if not max_bytes:
        raise ValueError("max_gib must be above 0")
    return Path(os.path.expanduser(folder)), max_bytes


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process holds the folder's lock")


def _mark_used(file: int | Path) -> None:
    now = time.time_ns()  # The kernel's own stamps are too coarse to order blocks.
    with suppress(OSError):  # The disk may be read-only.
        os.utime(file, ns=(now, now))
