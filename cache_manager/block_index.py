"""Which blocks of one pool are held, which can be found by key, and which goes next."""

from collections import OrderedDict

from ipc.kv import SCRATCH_BLOCK
from ipc.leases import KeyChanges


class BlockIndex:
    """A block is free, held (by leases and copies), or idle: findable, held by none, and evicted oldest first."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.holds: dict[int, int] = {}
        self.block_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.highest_taken = SCRATCH_BLOCK
        self.changed_keys: set[bytes] = set()  # gained or lost since `take_changes`
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - len(self.holds)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self) -> tuple[int, bytes | None]:
        """Hold a block for writing. Returns it, with the key that it was evicted from."""
        evicted = None
        if self._free:
            block = self._free.pop()
        elif self.highest_taken < self.size:
            block = self.highest_taken = self.highest_taken + 1
        else:
            block, _ = self._idle.popitem(last=False)
            evicted = self._unkey(block)
        self.holds[block] = 1
        return block, evicted

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holds[block] = self.holds.get(block, 0) + 1

    def release(self, block: int) -> None:
        self.holds[block] -= 1
        if self.holds[block]:
            return
        del self.holds[block]
        if block in self.key_of:
            self._idle[block] = None
        else:
            self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Make a held block findable. If another block already has the key, this one stays private."""
        if key not in self.block_of:
            self.block_of[key], self.key_of[block] = block, key
            self.changed_keys.add(key)

    def forget(self, key: bytes) -> None:
        if (block := self.block_of.get(key)) is not None:
            self.hold(block)
            self._unkey(block)
            self.release(block)

    def report_all(self) -> None:
        """Have the next `take_changes` list every key, for a new controller."""
        self.changed_keys.update(self.block_of)

    def take_changes(self) -> KeyChanges | None:
        changed, self.changed_keys = self.changed_keys, set()
        gained = {key for key in changed if key in self.block_of}
        return KeyChanges(self.name, list(gained), list(changed - gained)) if changed else None

    def _unkey(self, block: int) -> bytes:
        key = self.key_of.pop(block)
        del self.block_of[key]
        self.changed_keys.add(key)
        return key
