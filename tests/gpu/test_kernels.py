"""The CUDA kernels on a card, against numpy."""

import numpy as np
import pytest

from tests.emulation.grouped_contract import EXPERTS, SILU, LoadedMixture, assert_close, draw
from tests.emulation.kernel_contract import DECODE, GROUPED, KernelContract, LoadedCase
from tests.emulation.sampling_contract import LoadedSampler, random_step
from tests.unit.sampling import assert_same_tokens
from worker import sampler
from worker.ops.interface import Geometry
from worker.ops.quantized import Quantized
from worker.ops.reference import AttentionCase
from worker.ops.reference_weights import MixtureCase


@pytest.fixture(scope="module")
def card(cards):
    from tests.gpu.card import RealCard  # It needs the gpu extra, which collecting the tests must not.

    card = RealCard(int(cards[0].partition(":")[2]))
    yield card
    card.free()


class TestOnTheCard(KernelContract):
    pass


@pytest.mark.parametrize("head_dim", [80, 128, 256])
def test_a_step_of_a_real_models_size(card, head_dim):
    geometry = Geometry(query_heads=14, kv_heads=2, head_dim=head_dim, block_size=64, norm_epsilon=1e-6)
    chunks = [range(1500, 2012), *(range(97 * i, 97 * i + 1) for i in range(40)), range(300)]
    loaded = LoadedCase(card, geometry, AttentionCase(geometry, chunks))
    loaded.store_kv()
    loaded.attend()
    assert loaded.check() < 0.015


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("rows", [1, 32, 300])
def test_a_mixture_of_a_real_models_size(card, bits, rows):
    sizes = 1024, 512
    case = MixtureCase(SILU, sizes, [Quantized(bits, 64, size) if bits < 16 else None for size in sizes], 32, 8)
    x = draw(rows, 1024)
    assert_close(LoadedMixture(card, case, rows).mixed(x), case.mixed(x), 0.012)


@pytest.mark.parametrize("name", EXPERTS)
def test_a_mixture_captured_over_padding_replays_other_routes(card, name):
    case = MixtureCase(SILU, *EXPERTS[name], count=9, chosen=2)
    values = draw(24, case.up.inputs)
    loaded, x = LoadedMixture(card, case, 24), card.put(np.zeros_like(values))
    loaded.launch(x)  # It loads the programs, which a capture forbids.
    replay = card.capture(lambda: loaded.launch(x))
    card.put(values, x)
    replay()
    assert_close(card.get(x), case.mixed(values), 0.012)


def test_a_real_vocabulary_gives_numpys_tokens_but_for_rounding_and_always_the_same(card):
    draws, logits = random_step(151_936, 256)
    loaded = LoadedSampler(card, logits)
    first, *others = (loaded.sample(draws).ids for _ in range(5))
    assert (first == others).all()
    assert (first != sampler.sample(logits, draws).ids).sum() <= 3  # Here a token's weight may be a millionth.


def test_a_sampler_captured_with_no_draws_replays_any(card):
    draws, logits = random_step(1021, 140)
    loaded, request = LoadedSampler(card, logits), np.zeros(6, np.int64)
    card.put(request, loaded.at.request)
    loaded.launch()  # It loads the program, which a capture forbids.
    replay = card.capture(loaded.launch)
    card.put(loaded.request(draws), loaded.at.request)
    replay()
    assert_same_tokens(draws, loaded.read(draws), sampler.sample(logits, draws), 1021)


def test_a_graph_captured_over_padding_replays_a_real_step(card):
    case = AttentionCase(GROUPED, DECODE)
    loaded = LoadedCase(card, GROUPED, case)
    inputs = {loaded.paging.positions: case.rows.positions, loaded.paging.block_tables: case.rows.block_tables}
    for address, array in inputs.items():
        card.put(np.zeros_like(array), address)
    loaded.store_kv()
    loaded.attend()
    assert (card.get(loaded.pool)[:, 1:] == case.pool[:, 1:]).all()

    replay = card.capture(lambda: (loaded.store_kv(), loaded.attend()))
    for address, array in (inputs | {loaded.pool: case.pool}).items():
        card.put(array, address)
    replay()
    assert loaded.check() < 0.015
