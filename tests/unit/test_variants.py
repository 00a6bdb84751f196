"""Other shapes, options and formats than the tiny models have, against the answers of tests/make_variants.py.

PADDOCK_TEST_VARIANTS names another folder of variants, such as one that has them all.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from ipc.errors import Refused
from tests.unit.held_weights import quantized_weights
from tests.unit.runner_harness import DATA, MEAN_TOLERANCE, TOLERANCE, Replica, config_as_launched, reference_errors
from worker.models.spec import describe
from worker.ops.choice import runnable

FOLDER = Path(os.environ.get("PADDOCK_TEST_VARIANTS", DATA / "variants"))
VARIANTS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
QUANTIZED = [name for name, variant in VARIANTS.items() if "sums" in variant]
FASTEST = runnable()[0]
HEAVY = [(FASTEST, 1), (FASTEST, 2), ("plain_bf16", 2), ("paddle", 1), ("paddle", 2), ("paddle", 3)]


def replica_of(name, ranks):
    folder = FOLDER / VARIANTS[name]["model"]
    return Replica(folder, ranks, config=config_as_launched(folder, config=VARIANTS[name].get("config")))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("kernels", "ranks"), [(FASTEST, 3)] + [pytest.param(*each, marks=pytest.mark.heavy) for each in HEAVY]
)
def test_a_variant_gives_its_tools_answers(monkeypatch, kernels, ranks, name):
    monkeypatch.setenv("PADDOCK_KERNELS", kernels)
    errors = reference_errors(replica_of(name, ranks), FOLDER / f"{name}.json")
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE / (1 if name in QUANTIZED else 3)  # Those round activations.


@pytest.mark.parametrize("name", QUANTIZED)
def test_any_number_of_ranks_holds_the_weights_that_the_tool_reads(name):
    replica = replica_of(name, 1)
    held = quantized_weights(replica)
    for ranks in (2, 3):
        np.testing.assert_equal(quantized_weights(replica_of(name, ranks)), held)

    quantization, expected = describe(replica.config).quantization, VARIANTS[name]["sums"]
    compared = [module for module in expected if (module, None) in held]
    assert {module for module in expected if quantization.scheme(module)} <= set(compared) and compared
    schemes = {quantization.scheme(module) for module in compared}
    # Integers are kept as they are, and anything else is rounded again, by up to half of a step of 8 bits.
    share = 1e-6 if len(schemes) == 1 and schemes.pop().is_integer else 2**-9
    for module in compared:
        weights, sums = held[module, None], expected[module]
        assert [weights.sum(), abs(weights).sum()] == pytest.approx([sums["sum"], sums["abs"]], abs=share * sums["abs"])


def test_zero_points_that_the_config_denies_are_refused():
    folder = DATA / "models" / "tiny-w4a16"
    config = config_as_launched(folder)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] = True
    with pytest.raises(Refused, match="weight_zero_point is not symmetric"):
        Replica(folder, config=config)
