"""`--quantization` on every family."""

import json
from functools import partial

import numpy as np
import pytest

from ipc.errors import Refused
from launcher.model.files import content_digest, prepare_model
from launcher.settings.config import Config
from launcher.settings.rules import resolve
from tests.unit import test_towers as towers
from tests.unit.held_weights import quantized_weights
from tests.unit.runner_harness import (
    DATA,
    EXPERT_MODELS,
    LONG_CONTEXT_MODELS,
    MEAN_TOLERANCE,
    TINY_MODELS,
    Replica,
    Sequence,
)
from worker.models import quantizer
from worker.models.checkpoint import Checkpoint
from worker.ops.bfloat16 import widen

FOLDERS = [f"models/{name}" for name in TINY_MODELS + EXPERT_MODELS + LONG_CONTEXT_MODELS[:2]]
FOLDERS += ["variants/granite", "variants/ernie-bias-tied", "variants/qwen3_moe-sparse-step"]
TOKENS = np.random.default_rng(0).integers(384, size=60)
# Of a logit, as a share of the logits' spread. Random weights lose more than trained ones, and unrelated logits give 1.
MEDIAN_ERRORS = {"wint8": 0.05, "wint4": 0.4}
WEIGHT_ERRORS = {"wint8": 0.008, "wint4": 0.11}  # rounding to the nearest of 2**bits steps across five deviations


@pytest.mark.parametrize("folder", FOLDERS)
def test_logits_stay_near_those_of_16_bits(folder):
    exact = Replica(DATA / folder).step([(Sequence(), TOKENS)], logits="all")
    errors = {}
    for flag, ranks in (("wint8", 1), ("wint4", 2)):
        logits = Replica(DATA / folder, ranks, quantization=flag).step([(Sequence(), TOKENS)], logits="all")
        errors[flag] = np.median(abs(logits - exact)) / exact.std()
    assert 0 < errors["wint8"] < MEDIAN_ERRORS["wint8"] and errors["wint8"] < errors["wint4"] < MEDIAN_ERRORS["wint4"]


@pytest.mark.parametrize("model", towers.TINY_MODELS)
@pytest.mark.parametrize(("flag", "mean_error"), [("wint8", MEAN_TOLERANCE), ("wint4", 0.5)])
def test_image_models_stay_near_their_references(monkeypatch, model, flag, mean_error):
    monkeypatch.setattr(towers, "Replica", partial(Replica, quantization=flag))
    assert towers.reference_errors(DATA / "models" / model, towers.cases_of(model)[:1], 2).mean() < mean_error


@pytest.mark.parametrize("flag", ["wint8", "wint4"])
@pytest.mark.parametrize("folder", ["models/tiny-granitemoe", "variants/ernie-no-shared"])
def test_any_number_of_ranks_holds_the_same_weights_and_they_are_near_the_saved_ones(folder, flag):
    held, *others = (quantized_weights(Replica(DATA / folder, ranks, quantization=flag)) for ranks in (1, 2, 3))
    np.testing.assert_equal(others, [held, held])
    with Checkpoint(DATA / folder) as checkpoint:
        for (module, stacked), weights in held.items():
            index, count = stacked or (0, 1)
            saved = widen(checkpoint.read(f"{module}.weight", (count, *weights.shape))[index])
            assert (weights - saved).std() < WEIGHT_ERRORS[flag] * saved.std(), module


def prepare(model, **settings):
    return prepare_model(resolve(Config(model=str(DATA / model), device="cpu", max_model_len=64, **settings)))


@pytest.mark.parametrize("model", ["models/tiny-awq", "models/tiny-fp8", "variants/gptq-desc-act"])
def test_a_quantized_checkpoint_is_not_quantized_again(model):
    with pytest.raises(Refused, match=r"--quantization wint8 .* quantized already .* drop the flag"):
        prepare(model, quantization="wint8")


def test_a_runner_of_ones_own_cannot_take_it():
    with pytest.raises(Refused, match=r"--quantization .* --runner"):
        prepare("models/tiny-llama", quantization="wint4", runner="tests.cluster.runners:HashRunner")


def test_stored_blocks_are_bound_to_the_bits_and_to_the_quantizer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = [prepare("models/tiny-mixtral", quantization=flag) for flag in (None, "wint8", "wint4")]
    assert files[0].config == json.loads((files[0].folder / "config.json").read_text())
    monkeypatch.setattr(quantizer, "VERSION", quantizer.VERSION + 1)
    files.append(prepare("models/tiny-mixtral", quantization="wint4"))
    assert len({content_digest(each) for each in files}) == 4
