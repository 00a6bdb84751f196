"""The one order in which quantized matrices are kept, on every device. This needs no Paddle.

A weight is `(code - zero) * scale`. Its code is an unsigned number of 8 or 4 bits, and a group of an output's columns
shares a scale and a zero. The columns are the inputs, padded to whole groups. Where a group's inputs are not
neighbours, or a rank's part begins inside a group, the matrix also has an order: each column's input, or -1 for none.

A matrix is stored as 32-bit words `[outputs / 16, groups, 1 + lines, 16]`, so a line has one word for each of a panel's
sixteen outputs. Outputs are padded to whole pairs of panels.

- A group's first word is its scale as a float32, whose lowest byte is given to the zero. The 24 bits that remain hold a
  float16 or a bfloat16 exactly. With 4-bit codes, the zero counts in sixteenths.
- Each further word has the next columns' codes: four of 8 bits, or eight of 4 bits. Of those eight, the first four are
  in the low halves of its bytes, and the rest in the high halves.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.ops.layout import PANEL, padded_outputs

GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Quantized:
    bits: int
    group: int  # one of GROUPS
    columns: int
    has_order: bool = False

    @property
    def groups(self) -> int:
        return self.columns // self.group

    @property
    def lines(self) -> int:
        """Of codes, in one group."""
        return self.group * self.bits // 32

    @property
    def zero_unit(self) -> float:
        return 2.0 ** (self.bits - 8)

    def matrix_bytes(self, outputs: int) -> int:
        return 4 * padded_outputs(outputs) * self.groups * (1 + self.lines)

    def write(
        self,
        codes: NDArray[np.uint8],
        scales: NDArray[np.float32],
        zeros: NDArray[np.float32],
        memory: NDArray[np.uint8],
    ) -> None:
        """`codes` is `[outputs, columns]`, and the other two are `[outputs, groups]`."""
        words: NDArray[Any] = np.ascontiguousarray(codes).view(np.uint32)
        if self.bits == 4:
            words = words[:, ::2] | words[:, 1::2] << 4
        rows = np.zeros((padded_outputs(len(codes)), self.groups, 1 + self.lines), np.uint32)
        rounded_scales = (scales.view(np.uint32) + 0x80) >> 8 << 8
        rows[: len(codes), :, 0] = rounded_scales | (zeros / self.zero_unit).astype(np.uint32)
        rows[: len(codes), :, 1:] = words.reshape(len(codes), self.groups, self.lines)
        panels = rows.reshape(len(rows) // PANEL, PANEL, -1).swapaxes(1, 2)
        memory.view(np.uint32).reshape(panels.shape)[:] = panels
