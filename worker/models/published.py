"""Reads a checkpoint's matrices, whether it holds them as floats or in a published quantized format."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipc.errors import Refused
from worker.models.checkpoint import FLOATS, Checkpoint
from worker.models.plan import Piece
from worker.models.quantizer import Codes, Floats
from worker.models.schemes import Quantization, Scheme
from worker.ops.bfloat16 import widen

Indices = NDArray[np.int64]
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # which nibble of a word has each of its eight outputs


def _e4m3_values() -> Floats:
    bits = np.arange(256)
    exponent, mantissa = bits >> 3 & 15, bits & 7
    magnitudes = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    return np.where(bits & 127 == 127, np.nan, np.where(bits & 128, -magnitudes, magnitudes)).astype(np.float32)


_E4M3 = _e4m3_values()


class PublishedTensors:
    """One piece's tensors. It maps them anew for each read, so that no page stays in this process's memory."""

    def __init__(self, checkpoint: Checkpoint, piece: Piece, quantization: Quantization | None) -> None:
        self._checkpoint, self._piece = checkpoint, piece
        self._published = quantization.scheme(piece.module) if quantization else None
        self._outputs, self._inputs = piece.shape[0], piece.shape[-1]

    def floats(self, rows: Indices, inputs: range) -> NDArray[Any]:
        """`[rows, inputs]`, as floats or as bfloat16."""
        piece, kept = self._piece, slice(inputs.start, inputs.stop)
        if self._checkpoint.holds_floats(piece.name) or not self._published:
            return self._read(piece.name, piece.shape, FLOATS).reshape(self._outputs, -1)[rows, kept]
        if self._scheme.is_integer:
            return self.codes(rows, inputs).weights()
        values = _E4M3.take(self._tensor("weight", piece.shape, "F8_E4M3")[rows, kept])
        return values * self._scales(rows)[:, self.groups(inputs)]

    def codes(self, rows: Indices, inputs: range) -> Codes:
        read = {"awq": self._awq, "pack-quantized": self._packed, "int-quantized": self._integers}
        if self._scheme.symmetric and (name := self._name("weight_zero_point")) in self._checkpoint:
            # Some releases save them all the same: as zeros, or packed as the middle code.
            saved = self._checkpoint.read_bytes(name)
            if not any((saved == middle).all() for middle in (0, 0x80, 0x88)):
                raise self._malformed("weight_zero_point", "is not symmetric, as config.json says")
        codes, scales, zeros = read.get(self._scheme.packing, self._gptq)(rows, inputs)
        return Codes(codes.astype(np.uint8, copy=False), scales, zeros.astype(np.float32), self.groups(inputs))

    def groups(self, inputs: range) -> Indices:
        """Each input's group."""
        scheme, name = self._scheme, "g_idx" if self._scheme.packing.startswith("gptq") else "weight_g_idx"
        in_place = np.arange(self._inputs) // (scheme.group or self._inputs)
        groups = in_place
        if scheme.reordered or self._name(name) in self._checkpoint:
            saved = self._tensor(name, (self._inputs,), "I32", "I64").astype(np.int64)
            groups = in_place if (saved == -1).all() else saved  # So compressed-tensors marks an order that is unused.
            if not np.array_equal(np.sort(groups) if scheme.reordered else groups, in_place):
                raise self._malformed(name, "does not make the groups that config.json describes")
        return groups[inputs.start : inputs.stop]

    @property
    def _scheme(self) -> Scheme:
        assert self._published
        return self._published

    @property
    def _group_count(self) -> int:
        return math.ceil(self._inputs / (self._scheme.group or self._inputs))

    def _gptq(self, rows: Indices, inputs: range) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        bits, middle = self._scheme.bits, 1 << self._scheme.bits - 1
        words = self._tensor("qweight", (_words(self._inputs, bits), self._outputs), "I32")
        codes = _along_rows(words[_covering_words(inputs, bits), rows].T, bits, inputs)
        zero_words = self._zero_words()
        if self._scheme.packing == "gptq" and not self._scheme.symmetric:
            # The first format stores each zero less one. It subtracts from whole words, so a 0 borrows from the next.
            zero_words = zero_words + np.int32(0xFFFFFFFF // (2 * middle - 1))
        zeros = _across_rows(zero_words, bits, rows)
        if self._scheme.symmetric:
            if not np.isin(zeros, (middle - 1, middle)).all():  # Some files name one format and have the other.
                raise self._malformed("qzeros", "is not symmetric, as config.json says")
            zeros = np.full_like(zeros, middle)
        return codes, self._scales_by_group(rows), zeros

    def _awq(self, rows: Indices, inputs: range) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        places = rows - rows % 8 + _AWQ_PLACES[rows % 8]
        words = self._tensor("qweight", (self._inputs, _words(self._outputs, 4)), "I32")
        codes = _across_rows(words[inputs.start : inputs.stop].T, 4, places)
        return codes, self._scales_by_group(rows), _across_rows(self._zero_words(), 4, places)

    def _packed(self, rows: Indices, inputs: range) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        bits, scales = self._scheme.bits, self._scales(rows)
        words = self._tensor("weight_packed", (self._outputs, _words(self._inputs, bits)), "I32")
        if self._tensor("weight_shape", (2,), "I64", "I32").tolist() != [self._outputs, self._inputs]:
            raise self._malformed("weight_shape", f"is not {[self._outputs, self._inputs]}, as config.json needs")
        codes = _along_rows(words[rows, _covering_words(inputs, bits)], bits, inputs)
        if self._scheme.symmetric:
            return codes, scales, np.full(scales.shape, 1 << bits - 1)
        zero_words = self._tensor("weight_zero_point", (_words(self._outputs, bits), self._group_count), "I32")
        return codes, scales, _across_rows(zero_words, bits, rows)

    def _integers(self, rows: Indices, inputs: range) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        middle, scales = 1 << self._scheme.bits - 1, self._scales(rows)

        def unsigned(name: str, signed: NDArray[Any]) -> NDArray[Any]:
            if signed.min() < -middle or signed.max() >= middle:
                raise self._malformed(name, f"has values that need more than {self._scheme.bits} bits")
            return signed.view(np.uint8) + np.uint8(middle)

        codes = self._tensor("weight", self._piece.shape, "I8")[rows, inputs.start : inputs.stop]
        symmetric = self._scheme.symmetric
        zeros = np.zeros(scales.shape, np.int8) if symmetric else self._shared("weight_zero_point", rows, "I8")
        return unsigned("weight", codes), scales, unsigned("weight_zero_point", zeros)

    def _zero_words(self) -> NDArray[Any]:
        return self._tensor("qzeros", (self._group_count, _words(self._outputs, self._scheme.bits)), "I32").T

    def _scales_by_group(self, rows: Indices) -> Floats:
        return self._finite("scales", self._tensor("scales", (self._group_count, self._outputs), *FLOATS).T[rows])

    def _scales(self, rows: Indices) -> Floats:
        names = self._scheme.scale_names
        name = next((name for name in names if self._name(name) in self._checkpoint), names[0])
        return self._finite(name, self._shared(name, rows, *FLOATS))

    def _shared(self, name: str, rows: Indices, *dtypes: str) -> NDArray[Any]:
        """`[rows, groups]` of a tensor that has one value for each block of the matrix."""
        height = self._scheme.scale_rows or self._outputs
        return self._tensor(name, (math.ceil(self._outputs / height), self._group_count), *dtypes)[rows // height]

    def _finite(self, name: str, values: NDArray[Any]) -> Floats:
        if not np.isfinite(floats := widen(values)).all():
            raise self._malformed(name, "has values that are not finite")
        return floats

    def _tensor(self, name: str, shape: tuple[int, ...], *dtypes: str) -> NDArray[Any]:
        return self._read(self._name(name), shape, dtypes)

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> NDArray[Any]:
        if self._piece.stacked is None:
            return self._checkpoint.read(name, shape, dtypes)
        index, count = self._piece.stacked
        matrix: NDArray[Any] = self._checkpoint.read(name, (count, *shape), dtypes)[index]
        return matrix

    def _name(self, name: str) -> str:
        return f"{self._piece.module}.{name}"

    def _malformed(self, name: str, problem: str) -> Refused:
        return Refused(f"The tensor {self._name(name)} {problem}: download the checkpoint again, or quantize it anew.")


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _covering_words(inputs: range, bits: int) -> slice:
    return slice(inputs.start * bits // 32, _words(inputs.stop, bits))


def _along_rows(words: NDArray[Any], bits: int, inputs: range) -> NDArray[np.uint8]:
    """The codes of rows whose words each have neighbouring inputs, the first in the lowest bits."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = codes.astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return codes[:, inputs.start % (32 // bits) :][:, : len(inputs)]


def _across_rows(words: NDArray[Any], bits: int, rows: Indices) -> NDArray[Any]:
    """These rows of a matrix whose words each have neighbouring rows, the first in the lowest bits."""
    word, place = np.divmod(rows, 32 // bits)
    near = np.ascontiguousarray(words[word.min() : word.max() + 1])
    codes: NDArray[Any] = near[word - word.min()] >> (bits * place[:, None]).astype(np.int32) & (1 << bits) - 1
    return codes
