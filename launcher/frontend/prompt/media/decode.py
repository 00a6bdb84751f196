"""From an image's file to what a person who opened it would see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

from ipc.errors import Refused
from launcher.frontend.prompt.media.containers import orientation, strip
from launcher.frontend.turns import stop_if_abandoned

MAX_PIXELS = 64 << 20
MAX_SIDE = 65_535  # The memory that resizing takes grows with a side, however thin the image is.
_COPIED_PIXELS = 16 << 20  # An image with more is narrowed while it is converted, to avoid a second copy at full size.
_BAND_PIXELS = 1 << 19
_BAND_BYTES = 24  # for each of its pixels, over all its conversions
# What decoding takes for each pixel. WebP's and AVIF's decoders have whole images of their own, beside Pillow's.
_PEAK_BYTES = {"PNG": 4, "JPEG": 4, "GIF": 1, "BMP": 4, "ICO": 16, "WEBP": 17, "AVIF": 22}
_COPIED = ("WEBP", "AVIF")  # Their decoders copy the file too.
_COEFFICIENT_BYTES = 2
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
_TOP_IS_STORED_LAST = (3, 4, 7, 8)

Image.init()
_FORMATS = [name for name in _PEAK_BYTES if name in Image.OPEN]  # Pillow reads AVIF from 11.3 on.
warnings.filterwarnings("ignore", module=r"PIL\.")  # A client's odd file is no news for the operator.


@dataclass(frozen=True)
class EncodedImage:
    """It stands for the file's first frame: upright, in RGB, and over white where it is transparent."""

    data: bytes
    orientation: int
    size: tuple[int, int]
    decoding_bytes: int

    def peak_bytes(self, size: tuple[int, int]) -> int:
        """The most memory that `resize` takes."""
        (width, height), upright_width = size, self._upright_width(size[0])
        upright, band = upright_width * self.size[1], min(_BAND_PIXELS, self.size[0] * self.size[1])
        resizing = 4 * (max(width * self.size[1], upright_width * height) + width * height)
        return 4 * upright + max(self.decoding_bytes + _BAND_BYTES * band, resizing)

    def resize(self, size: tuple[int, int], resample: int) -> Image.Image:
        """Raises `Refused`."""
        return self._upright(self._upright_width(size[0]), resample).resize(size, resample)

    def _upright_width(self, final_width: int) -> int:
        """Pillow too resizes in one direction and then in the other, so narrowing first changes only the rounding."""
        width, height = self.size
        return min(width, final_width) if width * height > _COPIED_PIXELS else width

    def _upright(self, width: int, resample: int) -> Image.Image:
        height, rows = self.size[1], _BAND_PIXELS // self.size[0]
        with _explaining_errors():
            stored = _open(self.data)
            stored.load()
            colours, resized = _cmyk_transform(stored), Image.new("RGB", (width, height))
            for top in range(0, height, rows):
                stop_if_abandoned()
                band = self._upright_band(stored, top, min(top + rows, height))
                band = colours.apply(band) if colours else _as_rgb(band)
                resized.paste(band.resize((width, band.height), resample), (0, top))
        return resized

    def _upright_band(self, stored: Image.Image, start: int, end: int) -> Image.Image:
        width, height = self.size
        if self.orientation in _TOP_IS_STORED_LAST:
            start, end = height - end, height - start
        band = stored.crop((start, 0, end, width) if self.orientation >= 5 else (0, start, width, end))
        return band.transpose(_TURNS[self.orientation]) if self.orientation in _TURNS else band


def read_header(file: bytes) -> EncodedImage:
    """Raises `Refused`."""
    with _explaining_errors():
        stripped = strip(file)
        image = _open(stripped.data)
        bytes_per_pixel: float = _PEAK_BYTES[str(image.format)]
        if stripped.has_many_scans:
            samples = [across * down for _, across, down, _ in image.layer]  # type: ignore[attr-defined]
            bytes_per_pixel += _COEFFICIENT_BYTES * sum(samples) / max(samples)
    turn = orientation(stripped.exif or image.info.get("exif", b""))
    size = (image.height, image.width) if turn >= 5 else image.size
    decoding_bytes = int(bytes_per_pixel * image.width * image.height)
    if image.format in _COPIED:
        decoding_bytes += 2 * len(file)
    return EncodedImage(stripped.data, turn, size, decoding_bytes)


class _Reader(io.BytesIO):
    def read(self, size: int | None = -1, /) -> bytes:
        stop_if_abandoned()
        return super().read(size)


def _open(data: bytes) -> Image.Image:
    image = Image.open(_Reader(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise Image.DecompressionBombError
    return image


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except UnidentifiedImageError:
        formats = f"{', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        raise Refused(f"it is not a {formats} file, or its start is damaged") from None
    except Image.DecompressionBombError:
        raise Refused(_TOO_LARGE) from None
    except Exception as error:  # Pillow's readers have no one kind of error for a bad file.
        raise Refused(f"the file is damaged or cut short ({error})") from None


def _cmyk_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow's conversion would clip it, not scale it.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")
