"""Which op set a worker runs."""

from worker.ops.interface import Geometry, Ops
from worker.ops.portable import PortableOps


def warm_up() -> None:
    """Make Paddle's first calls, which are slow."""
    PortableOps(Geometry(1, 1, 16, 16, 1e-6), threads=1)


def choose_ops(geometry: Geometry, threads: int) -> tuple[Ops, str]:
    """The op set, and a few words on it for the start-up log."""
    return PortableOps(geometry, threads), "Paddle's own ops"
