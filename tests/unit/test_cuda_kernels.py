"""The CUDA kernels without a card: NVRTC compiles them, and their source runs on an emulated warp."""

import pytest

from tests.emulation.card import EmulatedCard, kernel_names
from tests.emulation.kernel_contract import GROUPED, MIXED, UNGROUPED, KernelContract, LoadedCase
from worker.ops.bfloat16 import widen
from worker.ops.cuda.kernels import most_parts_floats, parts_floats, source
from worker.ops.cuda.module import compile_kernels
from worker.ops.reference import AttentionCase


@pytest.fixture
def card():
    return EmulatedCard()


class TestOnTheEmulatedCard(KernelContract):
    pass


@pytest.mark.parametrize("architecture", [80, 90])
def test_nvrtc_compiles_every_kernel(architecture):
    cubin = compile_kernels(UNGROUPED, architecture)
    assert cubin.startswith(b"\x7fELF") and architecture in cubin[48:50]  # the header's flags, in either NVRTC
    names = kernel_names(source(UNGROUPED))
    assert len(names) == 9 and all(f".text.{name}".encode() in cubin for name in names)


def test_a_compiler_error_comes_with_its_log():
    with pytest.raises(RuntimeError, match=r"sm_11.*gpu-architecture"):
        compile_kernels(UNGROUPED, 11)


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
