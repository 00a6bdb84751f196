"""What the ledger asks to be moved between tiers."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from cache_manager.stores.protocol import BlockRun

HOST = "host"  # the host pool's name; every other pool is named after its replica


class Location(NamedTuple):
    pool: str
    block: int


class StoreRun(NamedTuple):
    run: BlockRun
    places: list[Location]  # one for each key


@dataclass(eq=False)
class Transfer:
    """Done in this order, off the message loop: the copies, the read from the store, the write to it."""

    copies: list[tuple[Location, Location]] = field(default_factory=list)  # from, to
    read: StoreRun | None = None
    write: StoreRun | None = None
    progress: int = 0  # It rises with each batch of copies, piece from another host and block from the store.

    @property
    def has_work(self) -> bool:
        return bool(self.copies or self.read or self.write)

    @property
    def pools(self) -> set[str]:
        """The names of those that it touches."""
        stored = (place for run in (self.read, self.write) if run for place in run.places)
        return {place.pool for place in itertools.chain(*self.copies, stored)}
