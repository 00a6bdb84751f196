"""Brings a hub model into the hub client's cache, all from one commit.

A model that is cached never fails because of the hub. It waits long only to download a commit that its branch has
moved to.
"""

import errno
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from ipc.errors import Refused
from worker.models.checkpoint import INDEX, has_weights, shard_names

log = logging.getLogger(__name__)

CACHED_PATIENCE_S = 5.0  # for the hub to make progress, while a cached model could be served
PATIENCE_S = 30.0  # for the same with nothing cached, and for an outage to pass
_PROGRESS_BYTES = 1 << 20
_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHTS = "model*.safetensors"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class HubModel:
    """Its methods block, and raise `Refused`. A snapshot is a folder in the cache, whose name is its commit."""

    def __init__(self, name: str, revision: str | None, *, custom_runner: bool = False) -> None:
        self._name, self._revision, self._custom_runner = name, revision or "main", custom_runner
        self._storage = Path(constants.HF_HUB_CACHE).resolve() / "--".join(["models", *name.split("/")])
        self._has_given_revision = bool(revision)
        self._needs_weights = False
        self._listed: list[str] = []  # the files of the commit that the hub has named

    def find_snapshot(self, *, weights: bool) -> Path:
        """A snapshot that has the small files. The weights may be left to `complete`, in case the model is refused."""
        cached = self._cached_snapshot()
        if cached and (cached / "tokenizer.json").is_file() and (has_weights(cached) or not weights):
            try:
                return self._watched(partial(self._update, cached, weights), CACHED_PATIENCE_S)
            except Exception as error:  # The hub's client raises its own, its HTTP library's and the disk's.
                return self._unchecked(cached, error)
        try:
            snapshot = self._through_outage(partial(self._watched, self._fetch_small_files, PATIENCE_S))
        except Refused as error:
            if cached and self._custom_runner:  # It may need no safetensors.
                return self._unchecked(cached, error)
            raise
        self._needs_weights = weights
        if not (cached and has_weights(cached)):
            self._remember(snapshot)
        return snapshot

    def complete(self, snapshot: Path) -> None:
        """Large files can arrive in bursts, so here the only deadlines are the hub client's own, on each read."""
        if self._needs_weights:
            self._through_outage(partial(self._fetch_weights, snapshot))

    def _cached_snapshot(self) -> Path | None:
        with suppress(OSError, ValueError):  # Asking the hub will then tell what is wrong.
            found = huggingface_hub.try_to_load_from_cache(self._name, "config.json", revision=self._revision)
            return Path(found).parent.resolve() if isinstance(found, str) else None
        return None

    def _unchecked(self, cached: Path, error: Exception) -> Path:
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        message = "using the cached commit %s of %s, which could not be checked for changes or missing files (%s)"
        log.log(level, message, cached.name, self._name, _words(_cause(error)))
        return cached

    def _update(self, cached: Path, weights: bool) -> Path:
        snapshot = self._fetch_small_files()
        if snapshot.name != cached.name:
            log.info("%s has moved from the cached commit %s to %s", self._revision, cached.name, snapshot.name)
            if weights and not has_weights(self._fetch_weights(snapshot)):
                raise FileNotFoundError(f"commit {snapshot.name} has no safetensors weights")
        return snapshot

    def _fetch_small_files(self) -> Path:
        info = huggingface_hub.model_info(self._name, revision=self._revision, timeout=PATIENCE_S)
        snapshot = self._storage / "snapshots" / str(info.sha)
        self._listed = [file.rfilename for file in info.siblings or []]
        self._download(snapshot, _SMALL_FILES)
        return snapshot

    def _fetch_weights(self, snapshot: Path) -> Path:
        self._download(snapshot, [_WEIGHTS, *(shard_names(snapshot) if (snapshot / INDEX).is_file() else ())])
        if has_weights(snapshot):
            self._remember(snapshot)
        return snapshot

    def _download(self, snapshot: Path, patterns: list[str]) -> None:
        wanted = [name for name in self._listed if any(fnmatch(name, pattern) for pattern in patterns)]
        if wanted and all((snapshot / name).exists() for name in wanted):
            return
        huggingface_hub.snapshot_download(self._name, revision=snapshot.name, allow_patterns=patterns)
        for name in wanted:
            if not (snapshot / name).exists():  # If the hub fails midway, the client returns whatever is cached.
                raise ConnectionError(f"{name} did not arrive")

    def _remember(self, snapshot: Path) -> None:
        """Point the cached branch at this snapshot.

        The hub's client would do that before it downloads, and a failed download would then hide the cached model.
        """
        reference = self._storage / "refs" / self._revision
        if self._revision != snapshot.name and self._cached_snapshot() != snapshot:
            with suppress(OSError):  # The cache may be read-only.
                reference.parent.mkdir(parents=True, exist_ok=True)
                draft = reference.with_name(f".{reference.name}.{threading.get_native_id()}")
                draft.write_text(snapshot.name, encoding="ascii")
                draft.replace(reference)

    def _watched(self, fetch: Callable[[], Path], patience_s: float) -> Path:
        """Run `fetch` on a thread, and give up if it stops making progress.

        The client's calls cannot be interrupted, and some have no deadline, so that thread is left behind.
        """
        outcome: Future[Path] = Future()

        def run() -> None:
            try:
                outcome.set_result(fetch())
            except Exception as error:
                outcome.set_exception(error)

        before = self._stored_bytes()
        threading.Thread(target=run, name="hub", daemon=True).start()
        while not wait([outcome], patience_s).done:
            if (stored := self._stored_bytes()) < before + _PROGRESS_BYTES:
                raise TimeoutError(f"the hub sent less than 1 MiB in {patience_s:g} s")
            before = stored
        return outcome.result()

    def _stored_bytes(self) -> int:
        total = 0
        for blob in self._storage.glob("blobs/*"):
            with suppress(OSError):  # A finished file is renamed.
                total += blob.stat().st_size
        return total

    def _through_outage(self, fetch: Callable[[], Path]) -> Path:
        deadline, pause_s = None, 0.5
        while True:
            try:
                return fetch()
            except Refused:
                raise
            except Exception as error:
                cause = _cause(error)
            deadline = deadline or time.monotonic() + PATIENCE_S
            if (problem := self._lasting_problem(cause)) or time.monotonic() > deadline:
                outage = f"the hub failed for {PATIENCE_S:g} s ({_words(cause)}): check the network, or try again later"
                raise Refused(
                    f"The model {self._name} is not a folder and could not be downloaded, as {problem or outage}."
                )
            log.warning("the hub failed (%s); trying again", _words(cause))
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 4.0)

    def _lasting_problem(self, cause: BaseException) -> str | None:
        """Why trying again would not help, or None if this may be an outage."""
        status = _status(cause)
        if isinstance(cause, errors.GatedRepoError):
            return "it is gated: accept its terms on the hub, and set HF_TOKEN to a token of that account"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"it has no branch, tag or commit {self._revision!r}: check --revision"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return "the hub shows no such model: check the name, and set HF_TOKEN if it is private"
        if isinstance(cause, errors.HFValidationError):
            return f"that is no valid name on the hub ({_words(cause)}): check the path or the name"
        if constants.HF_HUB_OFFLINE:
            return f"HF_HUB_OFFLINE is set and the cache lacks its revision {self._revision!r}: unset that variable"
        if status and 400 <= status < 500 and status not in (408, 429):
            revision = f" --revision {self._revision!r}," if status == 404 and self._has_given_revision else ""
            return f"the hub refused ({_words(cause)}): check the name,{revision} HF_TOKEN and HF_ENDPOINT"
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            return f"the cache cannot be written ({_words(cause)}): make room, or set HF_HOME to another folder"
        return None


def _cause(error: BaseException) -> BaseException:
    """The client reports most failures as a file that is not in its cache, with the reason behind that."""
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    response: Any = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def _words(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP status {status}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
