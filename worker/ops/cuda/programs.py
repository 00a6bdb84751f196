"""The CUDA sources as programs, which are compiled apart so that a worker pays only for those that its model needs."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from worker.ops.interface import Geometry

WARPS = 4  # in a thread block, unless its program says otherwise
BUSY_WARPS = 2048  # About as many as a large card runs at once. A launch with fewer divides its work further.
THREAD_ELEMENTS = 8  # in the kernels that work element by element
_FOLDER = Path(__file__).parent

Grid = tuple[int, int, int]
Launch = Callable[[str, Grid, Sequence[int]], None]  # a kernel's name, its grid, its arguments


@dataclass(frozen=True)
class Program:
    files: tuple[str, ...]
    constants: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, geometry: Geometry, files: tuple[str, ...], **constants: int | str) -> "Program":
        shared: dict[str, int | str] = {
            "GELU_GATE": 1 if geometry.activation == "gelu_tanh" else 0,
            "WARPS": WARPS,
            "THREAD_ELEMENTS": THREAD_ELEMENTS,
        }
        return cls(("common.cu", *files), tuple((shared | constants).items()))

    @property
    def warps(self) -> int:
        """In each of its thread blocks."""
        return int(dict(self.constants)["WARPS"])

    def text(self, primitives: Path = _FOLDER / "primitives.cu") -> str:
        """One translation unit."""
        files = [primitives, *(_FOLDER / name for name in self.files)]
        defines = [f"#define {name} {value}" for name, value in self.constants]
        return "\n".join(defines + [f'#line 1 "{file.name}"\n{file.read_text()}' for file in files])


Load = Callable[[Program], Launch]


def float_constant(value: float) -> str:
    return f"{value:e}f"


def warps_grid(warps: int, y: int = 1, z: int = 1) -> Grid:
    return math.ceil(warps / WARPS), y, z


def elements_grid(elements: int) -> Grid:
    return warps_grid(math.ceil(elements / (32 * THREAD_ELEMENTS)))


def rows_grid(rows: int, columns: int) -> Grid:
    return rows, math.ceil(columns / (32 * WARPS)), 1


def float_argument(value: float) -> int:
    """As the function of this name in common.cu takes it."""
    return int.from_bytes(struct.pack("<f", value), "little")
