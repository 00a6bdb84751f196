"""A cache manager's one connection to its store, which shields requests from whatever the backend does.

No backend code runs on a caller's thread, and a backend sees only buffers of the link's own. Reads and probes run on
a fixed set of threads, under a deadline, and decide whether the store is up. Writes run on one more thread and decide
nothing, since a store that is full or read-only still has hits to serve.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from cache_manager.pools.interface import DeviceError
from cache_manager.stores import entries
from cache_manager.stores.calls import CallThreads, result_within
from cache_manager.stores.protocol import Block, BlockRun, Bytes, Store, StoreContext
from cache_manager.stores.registry import load_backend
from cache_manager.stores.urls import describe, redact

log = logging.getLogger(__name__)

DEADLINE_S = 2.0  # how far a read may fall behind the slowest useful rate
SLOWEST_BYTES_PER_S = 50e6
PROBE_INTERVAL_S = 0.5
MAX_REST_S = 30.0
WRITE_QUEUE_BYTES = 256 * 2**20
CALL_THREADS = 6


class StoreLink:
    """Thread-safe. Only `read` and `close` ever wait."""

    def __init__(self, backend: str, context: StoreContext) -> None:
        self._context = context
        self._name = f"{backend} store {redact(context.url)}".strip()
        self._calls = CallThreads(CALL_THREADS)
        self._store: Store | None = None

        self._changed = threading.Condition()  # guards all that follows
        self._state: Literal["opening", "up", "down", "closed"] = "opening"
        self._rest_s = 0.0  # how long the last failure of a request's read kept the store down
        self._rest_until = 0.0
        self._unwritten: deque[tuple[Block, Bytes]] = deque()  # The first stays here while it is being written.
        self._spare_entries: list[Bytes] = []
        self._write_room = max(2, WRITE_QUEUE_BYTES // entries.size(context))  # in entries

        threading.Thread(target=self._watch, args=[backend], name="store-watch", daemon=True).start()
        threading.Thread(target=self._write_behind, name="store-write", daemon=True).start()

    @property
    def is_opening(self) -> bool:
        return self._state == "opening"

    @property
    def state(self) -> Literal["up", "down"]:
        return "up" if self._state == "up" else "down"

    def read(self, run: BlockRun, take: Callable[[int, Bytes], None]) -> int:
        """Call `take(i, payload)`, on this thread, for each leading block that is stored intact. Return how many."""
        started = time.monotonic()
        with self._changed:
            if not self._changed.wait_for(lambda: self._state != "opening", DEADLINE_S):
                self._mark_down(TimeoutError("it is still opening"))
            if self._state != "up" or not run.keys:
                return 0
        patience_s = DEADLINE_S - (time.monotonic() - started)

        # One buffer is filled while the other is taken. Neither outlives this call, so a late answer lands nowhere.
        buffers = [entries.allocate(self._context) for _ in range(2)]
        fetch = self._fetch(run.block(0), buffers[0])
        for i in range(len(run.keys)):
            entry = buffers[i % 2]
            started = time.monotonic()
            try:
                if not result_within(fetch, patience_s):
                    return i
            except Exception as error:
                self._rest(error)
                return i
            earned_s = entry.size / SLOWEST_BYTES_PER_S
            patience_s = min(DEADLINE_S, patience_s - (time.monotonic() - started) + earned_s)
            if i + 1 < len(run.keys):
                fetch = self._fetch(run.block(i + 1), buffers[(i + 1) % 2])
            try:
                take(i, entries.payload(entry, self._context))
            except DeviceError:
                raise
            except Exception:
                log.exception("A block from the store could not be copied, and counts as a miss.")
                return i
        return len(run.keys)

    def write(self, run: BlockRun, give: Callable[[int, Bytes], None]) -> None:
        """Call `give(i, payload)`, on this thread, to fill each leading block that the queue has room for."""
        for i in range(len(run.keys)):
            with self._changed:
                if self._state not in ("opening", "up") or not self._write_room:
                    return
                self._write_room -= 1
                entry = self._spare_entries.pop() if self._spare_entries else entries.allocate(self._context)
            try:
                give(i, entries.payload(entry, self._context))
            except BaseException:
                self._recycle(entry)
                raise
            with self._changed:
                self._unwritten.append((run.block(i), entry))
                self._changed.notify_all()

    def close(self, timeout_s: float) -> None:
        """Write what is queued and close the backend, giving up on both after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten or self._state in ("down", "closed"), timeout_s)
            if self._state == "closed":
                return
            self._state = "closed"
            self._changed.notify_all()
            store = self._store
        if store is not None:
            try:
                self._calls.submit(store.close).result(deadline - time.monotonic())
            except Exception as error:
                log.warning("The %s did not close: %s", self._name, describe(error, self._context.url))
        self._calls.stop()

    def _fetch(self, block: Block, entry: Bytes) -> Future[bool]:
        store = self._store
        assert store is not None
        return self._calls.submit(lambda: store.get(block, entry) and entries.is_intact(entry, block.key))

    def _watch(self, backend: str) -> None:
        """Open the backend, then keep asking it for a block that nobody stores."""
        probe = Block(bytes(16), 0, [0] * self._context.block_size, salted=False)
        while self._state != "closed":
            try:
                if self._store is None:
                    self._adopt(load_backend(backend)(self._context))
                    continue
                result_within(self._fetch(probe, entries.allocate(self._context)), DEADLINE_S)
                self._mark_up()
            except Exception as error:
                self._mark_down(error)
            time.sleep(PROBE_INTERVAL_S)

    def _adopt(self, store: Store) -> None:
        with self._changed:
            if self._state != "closed":
                self._store = store
                return
        store.close()

    def _mark_up(self) -> None:
        with self._changed:
            if self._state in ("opening", "down") and time.monotonic() >= self._rest_until:
                log.info("The %s is up.", self._name)
                self._state = "up"
                self._changed.notify_all()

    def _mark_down(self, error: Exception) -> None:
        with self._changed:
            if self._state in ("opening", "up"):
                log.warning("The %s is down: %s", self._name, describe(error, self._context.url))
                self._state = "down"
                self._changed.notify_all()

    def _rest(self, error: Exception) -> None:
        """A store can pass every probe and still fail requests. Each relapse keeps it down for twice as long."""
        with self._changed:
            if self._state == "up":
                now = time.monotonic()
                relapsed = self._rest_s > 0 and now < self._rest_until + MAX_REST_S
                self._rest_s = min(2 * self._rest_s, MAX_REST_S) if relapsed else DEADLINE_S
                self._rest_until = now + self._rest_s
                self._mark_down(error)

    def _write_behind(self) -> None:
        refusing = False
        while queued := self._next_unwritten():
            block, entry = queued
            assert self._store is not None
            entries.seal(entry, block.key)
            try:
                self._store.put(block, entry)
                if refusing:
                    log.info("The %s takes writes again.", self._name)
                refusing = False
            except Exception as error:
                if not refusing:
                    log.warning("The %s refuses writes: %s", self._name, describe(error, self._context.url))
                refusing = True
            with self._changed:
                self._unwritten.popleft()
                self._recycle(entry)

    def _next_unwritten(self) -> tuple[Block, Bytes] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._state == "closed" or (self._state == "up" and self._unwritten))
            return None if self._state == "closed" else self._unwritten[0]

    def _recycle(self, entry: Bytes) -> None:
        with self._changed:
            self._spare_entries.append(entry)
            self._write_room += 1
            self._changed.notify_all()
