"""The ledger's data: what it knows of each lease, each pool and each transfer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from cache_manager.block_index import BlockIndex
from cache_manager.keys import tail_key
from cache_manager.transfer import Transfer
from ipc.leases import HeldLease, Open

Promise = tuple[bytes, str, int]


@dataclass(eq=False)
class Allocation:
    """The blocks of one lease."""

    opened: Open
    pool: "PoolAccount"
    tokens: list[int]
    keys: list[bytes]  # of the full blocks of `tokens`
    blocks: list[int] = field(default_factory=list)  # empty until it is admitted
    filled: int = 0  # tokens whose KV it was given
    published: int = 0  # blocks
    promised: set[bytes] = field(default_factory=set)
    preempted: bool = False
    tail: bytes = b""  # the key that its partly filled block had when it gave way

    @property
    def id(self) -> int:
        return self.opened.lease

    @property
    def may_give_way(self) -> bool:
        return self.published >= self.opened.blocks_owed

    def tail_key(self, block_size: int) -> bytes:
        """The key of its partly filled block, once all its tokens but the last are computed."""
        full = (len(self.tokens) - 1) // block_size
        parent = self.keys[full - 1] if full else self.opened.root
        return tail_key(parent, self.tokens[full * block_size : -1], self.opened.pictures)

    def promise(self, key: bytes) -> Promise:
        """A lease waits only for blocks that its own tenant computes at its own priority. Others may take long."""
        return key, self.opened.owner.tenant, self.opened.owner.priority

    def describe(self, block_size: int, *, is_filling: bool) -> HeldLease:
        opened, key_of = self.opened, self.pool.index.key_of
        findable = max((i + 1 for i, block in enumerate(self.blocks) if block in key_of), default=0)
        return HeldLease(
            lease=self.id,
            job=opened.job,
            replica=opened.replica,
            root=opened.root,
            private=opened.private,
            blocks=list(self.blocks),
            count=self.published * block_size,
            findable=max(findable, self.published) * block_size,
            is_filling=is_filling,
        )


@dataclass(eq=False)
class PoolAccount:
    index: BlockIndex
    waiting: list[Allocation] = field(default_factory=list)  # by arrival
    admitted: set[Allocation] = field(default_factory=set)
    growing: dict[Allocation, int] = field(default_factory=dict)
    promised: Counter[Promise] = field(default_factory=Counter)  # keys that admitted leases are about to compute


@dataclass(eq=False)
class Move:
    """A transfer, and what the ledger does when it ends."""

    lease: Allocation
    fills: bool = False  # It brings KV into the lease.
    then: Callable[[bool, int], None] | None = None  # gets `finish`'s results, if the lease still exists
    transfer: Transfer = field(default_factory=Transfer)
    held: list[tuple[BlockIndex, int]] = field(default_factory=list)
    spills: dict[bytes, int] = field(default_factory=dict)  # evicted keys, and their blocks in the host pool
    deadline: float = 0.0
    progress: int = 0  # the transfer's, when the deadline was set
    stuck: bool = False
