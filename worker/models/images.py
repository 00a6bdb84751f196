"""How a model turns an image into prompt tokens and pictures. A front end uses this, so it needs no Paddle."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ipc.errors import Refused
from worker.models.fields import Config, positive, require, section, without_nulls
from worker.models.spec import vision_folder

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SETTINGS = "image_processor"  # where a config holds them, once `with_image_settings` has added them
SOURCE = "The image processor"
FILTERS = range(6)  # Pillow's numbers for its resampling filters, which checkpoints use too

Tokenize = Callable[[str], list[int]]  # It adds no special token.


@dataclass(frozen=True)
class Slot:
    """The place of one picture. The fields are those of `ipc.pictures.Picture`, counted from the image's start."""

    start: int
    end: int
    height: int
    width: int
    grid_width: int


@dataclass(frozen=True)
class Layout:
    tokens: list[int]  # These take the placeholder's place.
    slots: list[Slot]


class Resizable(Protocol):
    """An upright RGB image, such as Pillow's. A front end's is decoded as it is resized, so resize it only once."""

    @property
    def size(self) -> tuple[int, int]: ...

    def resize(self, size: tuple[int, int], resample: int, /) -> "Image": ...


class Preprocessor(Protocol):
    """Each model's preprocess.py has a class of this name, made by `load_preprocessor`. Threads share it."""

    placeholder: int  # the token that the chat template writes once for each image
    reserved: frozenset[int]  # the tokens that only an image may bring into a prompt, the placeholder among them
    settings: bytes  # all that decides the pictures, beside the file

    def with_options(self, options: Config) -> "Preprocessor":
        """One that obeys a request's `mm_processor_kwargs`. It raises `Refused`."""

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """The size to which `pixels` first resizes an image."""

    def layout(self, width: int, height: int) -> Layout:
        """What an upright image of this size becomes. It raises `Refused` for a shape that the model cannot take."""

    def pixels(self, image: Resizable) -> list[NDArray[np.uint8]]:
        """`[height, width, RGB]` for each slot of the image's layout."""


@dataclass(frozen=True)
class PixelRules:
    """The settings that all image processors have. A tower sees `pixels * scale + shift`, for each of RGB."""

    resample: int
    scale: tuple[float, ...]
    shift: tuple[float, ...]


def load_preprocessor(config: Config, tokenize: Tokenize) -> Preprocessor | None:
    """None for a model that takes only text. The config comes from `with_image_settings`."""
    if (name := vision_folder(config)) is None:
        return None
    module = import_module(f"worker.models.{name}.preprocess")
    preprocessor: Preprocessor = module.Preprocessor(config, tokenize)
    return preprocessor


def with_image_settings(folder: Path, config: Config) -> Config:
    """The config with the image processor's settings in it, so that a restarted worker need not read them again."""
    if vision_folder(config) is None or IMAGE_SETTINGS in config:
        return config
    # Newer checkpoints nest the settings in the processor's file. Older ones give them a file of their own.
    settings = section(_read(folder / "processor_config.json"), IMAGE_SETTINGS, "processor_config.json")
    settings = settings or without_nulls(_read(folder / "preprocessor_config.json"))
    if not settings:
        raise Refused(
            f"{folder} has no settings for images: it needs the checkpoint's preprocessor_config.json "
            "or processor_config.json."
        )
    return config | {IMAGE_SETTINGS: settings}


def key_of(settings: object) -> bytes:
    """The keys of stored blocks cover these bytes, so no field or class within the settings may be renamed."""
    return repr(settings).replace(type(settings).__name__, "Settings", 1).encode()


def given_options(options: Config, *known: str) -> Config:
    given = without_nulls(options)
    if (unknown := next((name for name in given if name not in known), None)) is not None:
        raise Refused(f"this model takes {' and '.join(known)}, but not {unknown!r:.80}")
    return given


def bounded(options: Config, name: str, most: int) -> int:
    if type(value := options.get(name)) is not int or not 1 <= value <= most:
        raise Refused(f"{name} must be an integer from 1 to {most:,}")
    return value


def pixel_rules(settings: Config) -> PixelRules:
    """Read them from settings that already have the model's defaults."""
    require(settings, "do_resize", True, SOURCE)
    if type(settings["resample"]) is not int or settings["resample"] not in FILTERS:
        raise Refused(f"{SOURCE}'s resample must be a filter's number, 0 to 5, not {settings['resample']!r:.80}.")
    factor = 1.0
    if settings.get("do_rescale", True):
        factor = positive({"rescale_factor": 1 / 255} | settings, "rescale_factor", SOURCE)
    mean, deviation = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    try:
        colours = np.broadcast_to(np.array(mean, float), 3).tolist(), np.broadcast_to(np.array(deviation, float), 3)
        scale, shift = zip(*((factor / float(d), -m / float(d)) for m, d in zip(*colours, strict=True)), strict=True)
    except (TypeError, ValueError, ZeroDivisionError):
        raise Refused(f"{SOURCE}'s image_mean and image_std must each be three numbers, and no deviation 0.") from None
    return PixelRules(settings["resample"], scale, shift)


def _read(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot read {path} ({error}): mend it, or download it again.") from None
    return section({path.name: content}, path.name, str(path.parent))
