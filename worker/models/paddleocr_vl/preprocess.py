"""An image is one picture: its sides are rounded to whole tokens, and its area is brought within two bounds."""

import math
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from ipc.errors import Refused
from worker.models.encoder_spec import EncoderSpec, describe_encoder
from worker.models.fields import Config, count, positive, require, section
from worker.models.images import (
    IMAGE_SETTINGS,
    SOURCE,
    Layout,
    PixelRules,
    Resizable,
    Slot,
    Tokenize,
    bounded,
    given_options,
    key_of,
    pixel_rules,
)

MOST_ELONGATED = 200  # the longer side over the shorter
ASKABLE_TOKENS = 2048  # PaddleOCR's client asks for as many to spot text, whatever the model's own bound.
ENCODER_DEFAULTS = {"intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 384, "patch_size": 14}
IMAGE_DEFAULTS = {
    "resample": Resampling.BICUBIC.value,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class PaddleOcrSettings:
    encoder: EncoderSpec
    rules: PixelRules
    merge: int  # A token stands for a square of this many patches a side.
    min_pixels: int
    max_pixels: int
    rope_theta: float

    @property
    def token_side(self) -> int:
        return self.encoder.patch_size * self.merge

    @property
    def most_tokens(self) -> int:
        """A bound for any image. Rounding can take a thin one past `max_pixels`, and a small one far past its least."""
        most, least = self.max_pixels / self.token_side**2, self.min_pixels / self.token_side**2
        thin = math.sqrt(most * MOST_ELONGATED)
        enlarged = (math.sqrt(least * MOST_ELONGATED) + 1) * (math.sqrt(least / MOST_ELONGATED) + 1)
        return math.ceil(max(most, thin, enlarged))

    @property
    def most_tokens_on_request(self) -> int:
        """Workers set aside memory for a picture of this many."""
        return max(self.most_tokens, ASKABLE_TOKENS)


def read_settings(config: Config) -> PaddleOcrSettings:
    encoder, images = describe_encoder(config, ENCODER_DEFAULTS), IMAGE_DEFAULTS | config[IMAGE_SETTINGS]
    vision = {"spatial_merge_size": 2} | section(config, "vision_config")
    merge = count(vision, "spatial_merge_size")
    for key, value in {"patch_size": encoder.patch_size, "merge_size": merge, "temporal_patch_size": 1}.items():
        require(images, key, value, SOURCE)
    size = section(images, "size", SOURCE)  # Its "edges" are areas.
    areas = {"min_pixels": size.get("shortest_edge", 384**2), "max_pixels": size.get("longest_edge", 1536**2)} | images
    rope = {"rope_theta": 10000} | section(vision, "rope_parameters")
    return PaddleOcrSettings(
        encoder,
        pixel_rules(images),
        merge,
        count(areas, "min_pixels", SOURCE),
        count(areas, "max_pixels", SOURCE),
        positive(rope, "rope_theta"),
    )


class Preprocessor:
    def __init__(self, config: Config, tokenize: Tokenize) -> None:
        self._settings = read_settings(config)
        self.settings = key_of(self._settings)
        self._most_tokens = self._settings.most_tokens_on_request
        self.placeholder = count({"image_token_id": 100295} | config, "image_token_id", least=0)
        self.reserved = frozenset([self.placeholder])

    def with_options(self, options: Config) -> "Preprocessor":
        given = given_options(options, "min_pixels", "max_pixels")
        areas: Config = {name: bounded(given, name, 1 << 31) for name in given}
        if len(areas) == 2 and areas["min_pixels"] > areas["max_pixels"]:
            raise Refused("min_pixels must not pass max_pixels")
        changed = copy(self)
        changed._settings = replace(self._settings, **areas)
        changed.settings = key_of(changed._settings)
        return changed

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        columns, rows = self._grid(width, height)
        return columns * self._settings.token_side, rows * self._settings.token_side

    def layout(self, width: int, height: int) -> Layout:
        side = self._settings.token_side
        columns, rows = self._grid(width, height)
        if (length := columns * rows) > self._most_tokens:
            raise Refused(
                f"It would be scaled to {length * side**2:,} pixels, and this server has room for "
                f"{self._most_tokens * side**2:,}: lower min_pixels or max_pixels."
            )
        return Layout([self.placeholder] * length, [Slot(0, length, rows * side, columns * side, columns)])

    def pixels(self, image: Resizable) -> list[NDArray[np.uint8]]:
        return [np.asarray(image.resize(self.scaled_size(*image.size), self._settings.rules.resample))]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The tokens across and down. The float arithmetic is that of training."""
        settings, side = self._settings, self._settings.token_side
        if height < side:
            width, height = round(width * side / height), side
        if width < side:
            width, height = side, round(height * side / width)
        if max(width, height) > MOST_ELONGATED * min(width, height):
            raise Refused(f"One side of the image is over {MOST_ELONGATED} times the other: crop it or pad it.")
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > settings.max_pixels:
            shrink = math.sqrt(width * height / settings.max_pixels)
            return max(1, math.floor(width / shrink / side)), max(1, math.floor(height / shrink / side))
        if columns * rows * side**2 < settings.min_pixels:
            grow = math.sqrt(settings.min_pixels / (width * height))
            return math.ceil(width * grow / side), math.ceil(height * grow / side)
        return columns, rows
