"""PaddleRunner on the models that see, without a cluster."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipc.errors import Refused
from tests.served import preprocessor_of
from tests.unit.runner_harness import DATA, MEAN_TOLERANCE, TOLERANCE, Replica, Sequence, log_softmax
from worker.models.images import with_image_settings
from worker.ops.choice import runnable
from worker.runner import Encoder

OCR = DATA / "models" / "tiny-paddleocr_vl"
TINY_MODELS = ["tiny-paddleocr_vl", "tiny-smolvlm"]
FASTEST = runnable()[0]


def pictures_of(case, preprocessor):
    """Each picture's slot in the reference's prompt, and its pixels."""
    prompt, at = case["prompt_token_ids"], 0
    for part in (part for message in case["messages"] for part in message["content"] if part["type"] == "image"):
        image = Image.open(DATA / part["file"]).convert("RGB")
        layout = preprocessor.layout(*image.size)
        at = next(i for i in range(at, len(prompt)) if prompt[i : i + len(layout.tokens)] == layout.tokens)
        for slot, pixels in zip(layout.slots, preprocessor.pixels(image), strict=True):
            yield replace(slot, start=at + slot.start, end=at + slot.end), pixels
        at += len(layout.tokens)


def grid_positions(length, slots):
    grid = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for slot in (slot for slot in slots if slot.grid_width):
        first, count = grid[0, slot.start], slot.end - slot.start
        grid[:, slot.start : slot.end] = first + np.array([np.zeros(count), *np.divmod(range(count), slot.grid_width)])
        grid[:, slot.end :] -= count - max(slot.grid_width, count // slot.grid_width)
    return grid


def reference_errors(folder, cases, ranks):
    """Feed each case its prompt and its reference answer. Return the errors of every step's top five, in nats."""
    replica, errors = Replica(folder, ranks, threads=2), []
    preprocessor = preprocessor_of(folder)
    for case in cases:
        slots, pictures = zip(*pictures_of(case, preprocessor), strict=True)
        tokens = case["prompt_token_ids"] + case["token_ids"][:-1]
        batch = replace(
            replica.batch([(Sequence(), tokens)]),
            logit_rows=np.arange(len(case["prompt_token_ids"]) - 1, len(tokens), dtype=np.int32),
            embedded_rows=np.concatenate([np.arange(slot.start, slot.end, dtype=np.int32) for slot in slots]),
            embeddings=np.concatenate([replica.runners[0].encode(pixels) for pixels in pictures]),
            grid_positions=grid_positions(len(tokens), slots),
        )
        with ThreadPoolExecutor(ranks) as threads:
            logits, *_ = threads.map(lambda runner, batch=batch: runner.forward(batch), replica.runners)
        for logprobs, top5 in zip(log_softmax(logits), case["top5"], strict=True):
            errors += [abs(logprobs[token] - logprob) for token, logprob in top5]
    return np.array(errors)


def cases_of(name):
    return json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))["cases"]


@pytest.mark.parametrize("model", TINY_MODELS)
@pytest.mark.parametrize(("kernels", "ranks"), [(name, 1) for name in runnable()] + [(FASTEST, 3), ("paddle", 2)])
def test_the_tiny_models_give_their_reference_answers(monkeypatch, kernels, ranks, model):
    monkeypatch.setenv("PADDOCK_KERNELS", kernels)
    errors = reference_errors(DATA / "models" / model, cases_of(model), ranks)
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE / 3


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def test_only_a_model_that_sees_is_an_encoder():
    assert all(isinstance(runner, Encoder) for runner in Replica(OCR, 2).runners)
    assert not isinstance(Replica(DATA / "models" / "tiny-llama").runners[0], Encoder)


def test_a_result_is_the_callers_and_every_layer_reports_progress():
    replica = Replica(OCR)
    (runner,), replica.progress_calls = replica.runners, 0
    first = runner.encode(noise(56, 84))
    assert replica.progress_calls >= 2
    kept = first.copy()
    runner.encode(noise(224, 224))
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(runner.encode(noise(56, 84)), kept)


@pytest.mark.parametrize("shape", [(1288, 1288), (42, 56), (0, 28)])
def test_a_picture_that_preprocessing_cannot_make_is_an_error(shape):
    with pytest.raises(ValueError, match="no picture of shape"):
        Replica(OCR).runners[0].encode(noise(*shape))


def test_smolvlm_over_another_decoder_is_refused():
    folder = DATA / "models" / "tiny-smolvlm"
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["model_type"] = "qwen2"
    with pytest.raises(Refused, match="model_type to 'qwen2'"):
        Replica(folder, config=config)


def test_a_restart_needs_no_files(tmp_path):
    config = with_image_settings(OCR, json.loads((OCR / "config.json").read_text()))
    first = Replica(OCR, config=config)
    second = Replica(tmp_path, config=config, weights=first.weights)
    np.testing.assert_array_equal(first.runners[0].encode(noise(56, 56)), second.runners[0].encode(noise(56, 56)))


@pytest.mark.heavy
@pytest.mark.parametrize(("kernels", "ranks"), [(FASTEST, 2), ("paddle", 1)])
def test_smolvlm_gives_its_reference_answer(monkeypatch, kernels, ranks):
    from huggingface_hub import snapshot_download

    monkeypatch.setenv("PADDOCK_KERNELS", kernels)
    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    errors = reference_errors(Path(folder), cases_of("smolvlm-256m")[:1], ranks)
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE
