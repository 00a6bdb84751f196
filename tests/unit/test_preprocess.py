"""From a checkpoint's settings and an image to tokens and pictures."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipc.errors import Refused
from tests.served import preprocessor_of
from worker.models.images import IMAGE_SETTINGS, with_image_settings
from worker.models.paddleocr_vl.preprocess import read_settings
from worker.models.spec import describe

DATA = Path(__file__).parents[1] / "data"
SMOL, OCR = DATA / "models" / "tiny-smolvlm", DATA / "models" / "tiny-paddleocr_vl"
SIZES = json.loads((DATA / "image-sizes.json").read_text())


def config_of(folder, vision=None, **images):
    config = with_image_settings(folder, json.loads((folder / "config.json").read_text()))
    config[IMAGE_SETTINGS] |= images
    config["vision_config"] |= vision or {}
    return config


def preprocessor(folder, vision=None, **images):
    return preprocessor_of(folder, config_of(folder, vision, **images))


def test_the_settings_enter_the_keys_of_blocks_as_in_the_release():
    assert preprocessor(SMOL).settings == (
        b"Settings(encoder=EncoderSpec(layers=2, hidden_size=40, intermediate_size=72, heads=2, patch_size=8, "
        b"trained_side=8, norm_epsilon=1e-06), rules=PixelRules(resample=1, scale=(0.00784313725490196, "
        b"0.00784313725490196, 0.00784313725490196), shift=(-1.0, -1.0, -1.0)), merge=2, longest_edge=192, tile=64, "
        b"splits=True)"
    )


def test_a_front_end_can_preprocess_without_paddle():
    modules = "worker.models.smolvlm.preprocess, worker.models.paddleocr_vl.preprocess"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('paddle' in sys.modules)"], check=True)


def test_a_text_model_has_no_preprocessor():
    assert preprocessor_of(DATA, {"architectures": ["LlamaForCausalLM"]}) is None
    assert preprocessor_of(DATA, {}) is None


def test_smolvlm_cuts_as_many_tiles_as_transformers():
    smol = preprocessor(SMOL, {"image_size": 512}, size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    for row in SIZES:
        across, down = row["smolvlm_tiles"]
        assert len(smol.layout(*row["size"]).slots) == across * down + 1, row


def test_paddleocr_resizes_as_transformers():
    ocr = preprocessor(OCR, size=None)
    for row in SIZES:
        (slot,) = ocr.layout(*row["size"]).slots
        assert [slot.width, slot.height] == row["paddleocr_size"], row
        assert (slot.grid_width, slot.end) == (slot.width // 28, slot.width * slot.height // 28**2)


@pytest.mark.parametrize(("least", "most"), [(3136, 50176), (50176, 50176), (784, 784), (384**2, 1536**2)])
def test_no_picture_is_larger_than_the_worker_allows_for(least, most):
    config = config_of(OCR, min_pixels=least, max_pixels=most)
    ocr, random = preprocessor_of(OCR, config), np.random.default_rng(0)
    heights = (2 ** random.uniform(0, 11, 3000)).astype(int)
    widths = (heights * 199.9 ** random.uniform(0, 1.2, 3000).clip(max=1)).astype(int)
    largest = max(
        len(ocr.layout(int(width), int(height)).tokens) for width, height in zip(widths, heights, strict=True)
    )
    assert largest <= read_settings(config).most_tokens <= 1.5 * largest


@pytest.mark.parametrize("size", [(1, 1), (199, 1), (3, 500), (640, 160), (300, 301)])
@pytest.mark.parametrize(("folder", "images"), [(OCR, {}), (SMOL, {}), (SMOL, {"do_image_splitting": False})])
def test_the_pixels_fill_the_layout(folder, images, size):
    model = preprocessor(folder, **images)
    layout, pictures = model.layout(*size), model.pixels(Image.new("RGB", size, (10, 20, 30)))
    assert [picture.shape for picture in pictures] == [(slot.height, slot.width, 3) for slot in layout.slots]
    assert all(picture.dtype == np.uint8 and (picture == (10, 20, 30)).all() for picture in pictures)
    placeholders = [at for at, token in enumerate(layout.tokens) if token == model.placeholder]
    assert placeholders == [at for slot in layout.slots for at in range(slot.start, slot.end)]


def test_paddleocr_refuses_a_sliver():
    with pytest.raises(Refused, match="200 times"):
        preprocessor(OCR).layout(6000, 29)


@pytest.mark.parametrize("folder", [SMOL, OCR])
def test_settings_differ_when_the_pictures_would(folder):
    changes = [{}, {"resample": 0}, {"image_mean": 0.1}, {"do_rescale": False}, {"size": {"longest_edge": 99999}}]
    assert len({preprocessor(folder, **change).settings for change in changes}) == len(changes)
    assert preprocessor(folder).settings == preprocessor(folder, processor_class="Other").settings


def test_the_first_published_layout_of_paddleocr_means_the_same(tmp_path):
    nested = json.loads((OCR / "config.json").read_text())
    flat = {key: value for key, value in nested.items() if key != "text_config"} | nested["text_config"]
    flat |= {"rope_parameters": None, "rope_theta": 500000, "rope_scaling": {"mrope_section": [2, 3, 3]}}
    images = config_of(OCR)[IMAGE_SETTINGS] | {"size": None, "min_pixels": 3136, "max_pixels": 50176}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(images), encoding="utf-8-sig")
    assert describe(flat) == describe(nested)
    assert preprocessor_of(tmp_path, flat).settings == preprocessor_of(OCR, nested).settings


@pytest.mark.parametrize(
    ("folder", "vision", "images", "named"),
    [
        (OCR, {"hidden_act": "relu"}, {}, "hidden_act"),
        (OCR, {"num_attention_heads": 3}, {}, "hidden_size"),
        (OCR, {"patch_size": "14"}, {}, "patch_size"),
        (OCR, {}, {"merge_size": 3}, "merge_size"),
        (OCR, {}, {"max_pixels": -1}, "max_pixels"),
        (OCR, {}, {"image_std": [1, 0, 1]}, "image_std"),
        (OCR, {}, {"image_mean": [1, 2]}, "image_mean"),
        (SMOL, {}, {"resample": "lanczos"}, "resample"),
        (SMOL, {}, {"do_resize": False}, "do_resize"),
        (SMOL, {}, {"size": 512}, "size"),
        (SMOL, {}, {"max_image_size": {"longest_edge": 128}}, "max_image_size"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(folder, vision, images, named):
    with pytest.raises(Refused, match=named):
        preprocessor(folder, vision, **images)


def test_sections_of_rope_must_cover_a_head():
    config = config_of(OCR)
    config["text_config"]["rope_parameters"]["mrope_section"] = [2, 3, 4]
    with pytest.raises(Refused, match="mrope_section"):
        describe(config)


@pytest.mark.parametrize(("content", "message"), [(None, "no settings"), ("{", "Cannot read"), ("[]", "an object")])
def test_missing_or_broken_settings_are_refused(tmp_path, content, message):
    shutil.copy(OCR / "config.json", tmp_path)
    if content:
        (tmp_path / "processor_config.json").write_text(content)
    with pytest.raises(Refused, match=message):
        config_of(tmp_path)
