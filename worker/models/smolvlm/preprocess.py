"""An image is scaled to a fixed longest edge, stretched to whole tiles and cut up. An overview follows the tiles."""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from ipc.errors import Refused
from worker.models.encoder_spec import EncoderSpec, describe_encoder
from worker.models.fields import Config, count, section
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

LONGEST_EDGE = 4096  # whatever the settings say
BORDER, OVERVIEW = "<fake_token_around_image>", "<global-img>"
ENCODER_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "patch_size": 32}
IMAGE_DEFAULTS = {
    "resample": Resampling.LANCZOS.value,
    "image_mean": 0.5,
    "image_std": 0.5,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
}

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class SmolVlmSettings:
    encoder: EncoderSpec
    rules: PixelRules
    merge: int  # A token stands for a square of this many patches a side.
    longest_edge: int
    tile: int  # the side of every picture, in pixels
    splits: bool

    @property
    def tile_tokens(self) -> int:
        return (self.encoder.trained_side // self.merge) ** 2


def read_settings(config: Config) -> SmolVlmSettings:
    encoder, images = describe_encoder(config, ENCODER_DEFAULTS), IMAGE_DEFAULTS | config[IMAGE_SETTINGS]
    longest_edge, tile = (
        count(section(images, key, SOURCE), "longest_edge", key) for key in ("size", "max_image_size")
    )
    merge = count({"scale_factor": 2} | config, "scale_factor")
    if tile // encoder.patch_size != encoder.trained_side or encoder.trained_side % merge:
        raise Refused(
            f"Tiles of {tile} pixels are not implemented for this model: {SOURCE.lower()}'s max_image_size must be "
            "vision_config's image_size, and scale_factor must divide its patches."
        )
    return SmolVlmSettings(
        encoder, pixel_rules(images), merge, longest_edge, tile, bool(images.get("do_image_splitting", 1))
    )


class Preprocessor:
    def __init__(self, config: Config, tokenize: Tokenize) -> None:
        self._settings = read_settings(config)
        self.settings = key_of(self._settings)
        self.placeholder = count({"image_token_id": 128257} | config, "image_token_id", least=0)
        self.reserved = frozenset([self.placeholder])
        self._tokenize = cache(tokenize)

    def with_options(self, options: Config) -> "Preprocessor":
        given, settings = given_options(options, "size", "do_image_splitting"), self._settings
        if "size" in given:
            if not isinstance(size := given["size"], dict):
                raise Refused('size must be like {"longest_edge": 1024}')
            edge = bounded(given_options(size, "longest_edge"), "longest_edge", LONGEST_EDGE)
            settings = replace(settings, longest_edge=edge)
        if not isinstance(splits := given.get("do_image_splitting", settings.splits), bool):
            raise Refused("do_image_splitting must be true or false")
        changed = copy(self)
        changed._settings = replace(settings, splits=splits)
        changed.settings = key_of(changed._settings)
        return changed

    def layout(self, width: int, height: int) -> Layout:
        tile, length = self._settings.tile, self._settings.tile_tokens
        columns, rows = self._grid(self.scaled_size(width, height))
        labels = [f"{BORDER}{OVERVIEW}"]
        if columns * rows > 1:
            labels = [
                ("\n" if row and not column else "") + f"{BORDER}<row_{row + 1}_col_{column + 1}>"
                for row, column in np.ndindex(rows, columns)
            ] + [f"\n\n{BORDER}{OVERVIEW}"]
        tokens: list[int] = []
        slots = []
        for label in labels:
            tokens += self._tokenize(label)
            slots.append(Slot(len(tokens), len(tokens) + length, tile, tile, grid_width=0))
            tokens += [self.placeholder] * length
        return Layout(tokens + self._tokenize(BORDER), slots)

    def pixels(self, source: Resizable) -> list[NDArray[np.uint8]]:
        tile, resample = self._settings.tile, self._settings.rules.resample
        scaled = self.scaled_size(*source.size)
        columns, rows = self._grid(scaled)
        # One resize would be sharper, but the model was trained on the results of these.
        image = source.resize(scaled, resample).resize((columns * tile, rows * tile), resample)
        if columns * rows == 1:
            return [np.asarray(image)]
        tiles = [
            image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
            for row, column in np.ndindex(rows, columns)
        ]
        return [np.asarray(picture) for picture in (*tiles, image.resize((tile, tile), resample))]

    def scaled_size(self, width: int, height: int) -> Size:
        width, height = _with_longest_edge((width, height), self._settings.longest_edge, multiple=2)
        return (
            _with_longest_edge((width, height), LONGEST_EDGE) if max(width, height) > LONGEST_EDGE else (width, height)
        )

    def _grid(self, scaled: Size) -> Size:
        """The tiles across and down."""
        if not self._settings.splits:
            return 1, 1
        tile = self._settings.tile
        width, height = _with_longest_edge(scaled, math.ceil(max(scaled) / tile) * tile)
        return math.ceil(width / tile), math.ceil(height / tile)


def _with_longest_edge(size: Size, edge: int, multiple: int = 1) -> Size:
    """The shorter edge is rounded down, then up to the multiple. The float arithmetic is that of training."""
    aspect = size[0] / size[1]
    shorter = int(edge / aspect if aspect >= 1 else edge * aspect)
    shorter = max(shorter + -shorter % multiple, 1)
    return (edge, shorter) if aspect >= 1 else (shorter, edge)
