"""Each backend, ready to use, as fixtures. And a backend of a user's own that misbehaves on demand."""

import ctypes
import os
import resource
import signal
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from cache_manager.stores.file import FileStore

BACKENDS = ["file", "redis", "mooncake", "attention_store", "examples.custom_store:SqliteStore"]
FRAMED_BACKENDS = [backend for backend in BACKENDS if backend != "attention_store"]
FAULTY = "tests.stores.backends:FaultyFileStore"


class Address(NamedTuple):
    backend: str
    url: str


@pytest.fixture
def sdk_folder(tmp_path, monkeypatch):
    """Installs the double of the AttentionStore SDK, for this process and its children."""
    doubles, folder = str(Path(__file__).parent / "doubles"), tmp_path / "sdk"
    folder.mkdir()
    monkeypatch.syspath_prepend(doubles)
    monkeypatch.setenv("PYTHONPATH", doubles, prepend=os.pathsep)
    monkeypatch.setenv("ATTENTIONSTORE_DOUBLE", str(folder))
    yield folder
    assert not (folder / "misuse").exists(), (folder / "misuse").read_text()


@pytest.fixture(params=BACKENDS)
def address(request, tmp_path):
    """Of an empty store."""
    if request.param in ("redis", "mooncake"):
        return Address(request.param, request.getfixturevalue(f"{request.param}_server").url)
    if request.param == "attention_store":
        request.getfixturevalue("sdk_folder")
        return Address(request.param, "")
    return Address(request.param, str(tmp_path / "store"))


class FaultyFileStore(FileStore):
    """The real `file` backend, with a fault for as long as a file of that name is in its folder."""

    def get(self, block, entry):
        while (self._folder / "hang").exists():
            time.sleep(0.01)
        found = super().get(block, entry)
        if found and (delay := self._folder / "trickle").exists():
            time.sleep(float(delay.read_text()))  # Misses, and so probes, stay quick.
        return found

    def put(self, block, entry):
        if block.index == 2 and (self._folder / "die").exists():
            (self._folder / "die").unlink()
            # The kernel now kills the process when half of the entry is on the disk.
            ctypes.CDLL(None).signal(signal.SIGXFSZ, None)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (entry.size // 2, entry.size // 2))
        super().put(block, entry)
