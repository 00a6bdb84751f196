"""PaddleRunner on the models that see, without a cluster."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.unit.runner_harness import DATA, MEAN_TOLERANCE, TOLERANCE, Replica, Sequence, log_softmax
from worker.models.images import load_preprocessor
from worker.ops.choice import runnable

OCR = DATA / "models" / "tiny-paddleocr_vl"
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
    preprocessor = load_preprocessor(folder, json.loads((folder / "config.json").read_text()))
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


@pytest.mark.parametrize(("kernels", "ranks"), [(name, 1) for name in runnable()] + [(FASTEST, 3), ("paddle", 2)])
def test_paddleocr_gives_its_reference_answers(monkeypatch, kernels, ranks):
    monkeypatch.setenv("PADDOCK_KERNELS", kernels)
    errors = reference_errors(OCR, cases_of("tiny-paddleocr_vl"), ranks)
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE / 3


@pytest.mark.heavy
@pytest.mark.parametrize(("kernels", "ranks"), [(FASTEST, 2), ("paddle", 1)])
def test_smolvlm_gives_its_reference_answer(monkeypatch, kernels, ranks):
    from huggingface_hub import snapshot_download

    monkeypatch.setenv("PADDOCK_KERNELS", kernels)
    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    errors = reference_errors(Path(folder), cases_of("smolvlm-256m")[:1], ranks)
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE
