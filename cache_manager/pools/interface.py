"""What every kind of device offers: `cpu`, `gpu` and `xpu` are modules that follow `PoolBackend`."""

import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

from ipc.memory import PoolHandle
from ipc.sizes import readable

PoolArray = Any  # bytes, laid out as `KVShape` says: a numpy array, a `CardArray` on GPU, a Paddle tensor on XPU


class DeviceError(Exception):
    """A card or its driver failed. Nothing on the card can be trusted after that, so the process must end."""


@dataclass(frozen=True, eq=False)
class Pool:
    """One rank's pool, the host pool, or a few blocks on their way. Its memory lasts as long as this object."""

    device: str  # such as "gpu:1", or "cpu" for all that is in the host's memory
    array: PoolArray
    first_head: int = 0
    first_layer: int = 0
    handle: PoolHandle | None = None  # if another process may open it
    keeps: object = None  # what the handle needs alive

    @property
    def pitch(self) -> int:
        """The bytes of a row, which is one layer's K, or V, for every block."""
        _, _, blocks, heads, tile_bytes = self.array.shape
        return int(blocks * heads * tile_bytes)


class Span(NamedTuple):
    """`width` bytes of each of `rows` consecutive rows. The offsets are in bytes, from the start of each pool."""

    source: Pool
    source_offset: int
    target: Pool
    target_offset: int
    width: int
    rows: int


class PoolBackend(Protocol):
    """Whatever makes or maps a pool raises MemoryError if there is no room. The card is then as sound as before."""

    def create(self, device: str, name: str, shape: tuple[int, ...]) -> Pool:
        """Allocate on the device."""

    def create_host(self, device: str, name: str, shape: tuple[int, ...]) -> Pool:
        """Allocate host memory that the device copies to and from at full speed."""

    def open_array(self, handle: Any, shape: tuple[int, ...], writable: bool) -> PoolArray:
        """Map another process's pool, whose shape has -1 for the blocks. Raise OSError if its owner has gone."""

    def copy(self, spans: list[Span]) -> None:
        """Start every span, in any order, and return when all have been written."""

    def free_bytes(self, device: str) -> int | None:
        """None if the device's memory is the host's."""

    def largest_pool_bytes(self, device: str) -> int | None:
        """As much of that as one allocation can get. Finding out may fill the card for a moment."""


def backend_of(device: str) -> PoolBackend:
    """Only the module of a device in use is imported, and with it the vendor's library."""
    return cast(PoolBackend, importlib.import_module(f"cache_manager.pools.{device.partition(':')[0]}"))


def no_room(place: str, size: int) -> MemoryError:
    return MemoryError(f"{place} has no room for a pool of {readable(size)}")


def card_index(device: str) -> int:
    return int(device.partition(":")[2])


def group_by_card(spans: list[Span]) -> dict[str, list[Span]]:
    """A span is carried out by the card that it writes to, or else by the one that it reads."""
    by_card: dict[str, list[Span]] = {}
    for span in spans:
        by_card.setdefault((span.source if span.target.device == "cpu" else span.target).device, []).append(span)
    return by_card
