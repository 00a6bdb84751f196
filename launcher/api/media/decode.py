"""From an image's file to what a person who opened it would see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ipc.errors import Refused

MAX_PIXELS = 64 << 20
MAX_SIDE = 65_535  # The memory that resizing takes grows with a side, however thin the image is.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side: scale it down"
_TURNS = {  # by EXIF orientation. From 5 on, they swap width and height.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.")  # A client's odd file is no news for the operator.


def upright_size(file: bytes) -> tuple[int, int]:
    """Width and height, with no pixel decoded. Raises `Refused`."""
    with _opened(file) as image:
        width, height = image.size
        turned = _orientation(image) >= 5
        image.verify()
    return (height, width) if turned else (width, height)


def decode(file: bytes) -> Image.Image:
    """The first frame, upright, in RGB, and over white where it is transparent. Raises `Refused`."""
    with _opened(file) as image:
        turn = _TURNS.get(_orientation(image))
        image.load()
        seen = _as_rgb(image)
    return seen if turn is None else seen.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        yield image
    except UnidentifiedImageError:
        raise Refused("it is not a PNG, JPEG, WebP or GIF file, or its start is damaged") from None
    except Image.DecompressionBombError:
        raise Refused(_TOO_LARGE) from None
    except Exception as error:  # Pillow's readers have no one kind of error for a bad file.
        raise Refused(f"the file is damaged or cut short ({error})") from None


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers show a file whose EXIF is damaged.
        # PNG's own method would decode the pixels, to look for EXIF behind them.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow's conversion would clip it, not scale it.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")
