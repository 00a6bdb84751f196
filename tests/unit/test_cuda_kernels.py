"""The CUDA kernels without a card: NVRTC compiles them, and their source runs on an emulated warp."""

from itertools import product

import pytest

from tests.emulation.card import EmulatedCard, kernel_names
from tests.emulation.kernel_contract import GEMMA, GROUPED, MIXED, UNGROUPED, KernelContract, LoadedCase
from worker.ops.bfloat16 import widen
from worker.ops.cuda.grouped import Form, grouped_program
from worker.ops.cuda.kernels import layer_program, most_parts_floats, parts_floats
from worker.ops.cuda.mixture import experts_program
from worker.ops.cuda.module import compile_program
from worker.ops.cuda.sampling import sampling_program
from worker.ops.quantized import GROUPS, Quantized
from worker.ops.reference import AttentionCase


@pytest.fixture
def card():
    return EmulatedCard()


class TestOnTheEmulatedCard(KernelContract):
    pass


def matmuls(bits, group=32, inputs=128):
    return grouped_program(GROUPED, Form(16, inputs, Quantized(bits, group, inputs) if bits < 16 else None))


PROGRAMS = {  # with the number of their kernels
    "layer": (layer_program(UNGROUPED), 10),
    "wide heads": (layer_program(GEMMA), 10),
    "experts": (experts_program(GROUPED), 4),
    "sampling": (sampling_program(GROUPED), 2),
    "bfloat16": (matmuls(16), 5),
    "ragged": (matmuls(16, inputs=5), 5),
    **{f"{bits} bits in {group}s": (matmuls(bits, group), 7) for bits in (8, 4) for group in GROUPS},
}
USUAL = {
    ("layer", 80),
    ("wide heads", 90),
    ("experts", 80),
    ("sampling", 90),
    ("bfloat16", 90),
    ("8 bits in 64s", 90),
    ("4 bits in 64s", 80),
}


@pytest.mark.parametrize(
    ("name", "architecture"),
    [pytest.param(*case, marks=[] if case in USUAL else pytest.mark.heavy) for case in product(PROGRAMS, (80, 90))],
)
def test_nvrtc_compiles_every_kernel(name, architecture):
    program, count = PROGRAMS[name]
    cubin = compile_program(program, architecture)
    assert cubin.startswith(b"\x7fELF") and architecture in cubin[48:50]  # the header's flags, in either NVRTC
    names = kernel_names(program)
    assert len(names) == count and all(f".text.{name}".encode() in cubin for name in names)


def test_a_compiler_error_comes_with_its_log():
    with pytest.raises(RuntimeError, match=r"sm_11.*gpu-architecture"):
        compile_program(layer_program(UNGROUPED), 11)


def test_the_scratch_bound_covers_every_step():
    for rows in (1, 2, 7, 64, 333, 5000, 8192):
        assert all(parts_floats(GROUPED, rows, n) <= most_parts_floats(GROUPED, rows) for n in (1, 2, 9, rows))


def test_the_reference_notices_a_missing_write_and_a_wrong_row(card):
    loaded = LoadedCase(card, GROUPED, AttentionCase(GROUPED, MIXED))
    with pytest.raises(ArithmeticError, match="KV write"):
        loaded.check()
    loaded.store_kv()
    loaded.attend()
    attended = widen(card.get(loaded.out))
    attended[38] *= 1.05
    with pytest.raises(ArithmeticError, match="attention differs"):
        loaded.case.check(card.get(loaded.pool), attended)
