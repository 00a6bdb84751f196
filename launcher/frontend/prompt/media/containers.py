"""Takes out of an image's file all that is not needed to show it.

Browsers skip comments and other metadata, however large or damaged. Pillow reads them all: it refuses the file for
some, and others can take it gigabytes or minutes.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from ipc.errors import Refused

MAX_PARTS = 1 << 18  # chunks, segments or blocks
MAX_SCANS = 100  # of a progressive JPEG. Each is a pass over the whole image, however few bytes it has.
_MAX_TABLE_BYTES = 128 << 10
_MAX_ICON_SIDE = 256
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that start a segment
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_COLOURS = re.compile(rb"\xff\xe0..JFIF\0.{9}|\xff\xe2..ICC_PROFILE\0..|\xff\xee..Adobe.{7}", re.DOTALL)
_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG = 0x112


@dataclass(frozen=True)
class Stripped:
    data: bytes
    exif: bytes = b""
    has_many_scans: bool = False  # Then a JPEG's decoder keeps the whole image's coefficients.


def strip(file: bytes) -> Stripped:
    """A file of another kind is left as it is. Raises `Refused`, or any error for a file that is cut short."""
    strippers: list[tuple[bool, Callable[[bytes], Stripped]]] = [
        (file.startswith(_PNG), _strip_png),
        (file.startswith(b"\xff\xd8\xff"), _strip_jpeg),
        (file.startswith(b"GIF8"), _strip_gif),
        (file.startswith(b"\0\0\1\0"), _largest_icon),
        (file.startswith(b"ftyp", 4), _strip_avif),
    ]
    return next((stripper(file) for applies, stripper in strippers if applies), Stripped(file))


def orientation(exif: bytes) -> int:
    """From 1 to 8. Viewers take 1, upright, if the EXIF is damaged."""
    tiff = exif.removeprefix(_EXIF)
    with suppress(KeyError, struct.error):
        order = {b"II": "<", b"MM": ">"}[tiff[:2]]
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        for index in range(*struct.unpack_from(order + "H", tiff, directory)):
            entry = directory + 2 + 12 * index
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    return 1


def _each_part() -> Iterator[None]:
    for _ in range(MAX_PARTS):
        yield
    raise Refused(f"the file has more than {MAX_PARTS:,} parts: save it again")


def _strip_png(file: bytes) -> Stripped:
    view, position, kept, exif, has_pixels = memoryview(file), len(_PNG), bytearray(_PNG), b"", False
    for _ in _each_part():
        kind = file[position + 4 : position + 8]
        if has_pixels and kind != b"IDAT":
            break
        end = position + 12 + struct.unpack_from(">I", file, position)[0]
        checksum = zlib.crc32(view[position + 4 : end - 4])
        is_whole = checksum.to_bytes(4, "big") == file[end - 4 : end]
        if kind in (b"IHDR", b"PLTE", b"IDAT") and not is_whole:
            raise ValueError(f"its {kind.decode()} chunk")
        if is_whole and kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT"):
            kept += view[position:end]
        elif is_whole and kind == b"eXIf":
            exif = file[position + 8 : end - 4]
        position, has_pixels = end, kind == b"IDAT"
    kept += _PNG_END
    return Stripped(bytes(kept), exif)


def _strip_jpeg(file: bytes) -> Stripped:
    position, kept, exif, table_bytes, components = 2, bytearray(file[:2]), b"", 0, 0
    for _ in _each_part():
        if not (found := _JPEG_MARKER.search(file, position)) or table_bytes > _MAX_TABLE_BYTES:
            raise ValueError("no pixels follow its header")
        start, marker = found.start(), found[0][1]
        if found[0] == _JPEG_SCAN:
            break
        position = found.end() + int.from_bytes(file[found.end() : found.end() + 2], "big")
        segment = file[start:position]
        if marker < 0xE0:
            table_bytes += len(segment)
        if marker < 0xE0 or _JPEG_COLOURS.match(segment):
            kept += segment
        elif marker == 0xE1 and segment.startswith(_EXIF, 4):
            exif = exif or segment[4:]
        if marker in (0xC0, 0xC1, 0xC9):  # the header of a frame that is not progressive
            components = segment[9]
    end = file.find(_JPEG_END, start)
    if file.count(_JPEG_SCAN, start, len(file) if end < 0 else end) > MAX_SCANS:
        raise Refused(f"it has more than {MAX_SCANS} scans: save it again")
    # The decoder reads a few bytes ahead. Given an end marker instead, it would make up the rest of a file cut short.
    scans = [memoryview(file)[start:], bytes(8)] if end < 0 else [memoryview(file)[start : end + 2]]
    return Stripped(b"".join([kept, *scans]), exif, has_many_scans=file[start + 4] != components)


def _strip_gif(file: bytes) -> Stripped:
    head_end = position = 13 + (6 << (file[10] & 7) if file[10] & 0x80 else 0)  # after its palette
    control, in_extension = b"", False
    for _ in _each_part():
        if in_extension:
            position, in_extension = position + 1 + file[position], file[position] > 0
        elif file.startswith(b"!", position):
            if file.startswith(b"!\xf9\4", position):  # Of this, only the transparent colour matters to one frame.
                control = b"!\xf9\4%c\0\0%c\0" % (file[position + 3] & 1, file[position + 6])
            position, in_extension = position + 2, True
        elif file[position] == ord(","):
            break
        else:
            position += 1
    return Stripped(b"".join([file[:head_end], control, memoryview(file)[position:]]))


def _largest_icon(file: bytes) -> Stripped:
    """Pillow decodes an icon as it opens it, whatever the size of the image inside."""
    (count,) = struct.unpack_from("<H", file, 4)
    entries = (file[start : start + 16] for start in range(6, 6 + 16 * count, 16))
    entry = max(entries, key=lambda each: ((each[0] or 256) * (each[1] or 256), each[6]))
    image = file[int.from_bytes(entry[12:], "little") :]
    if image.startswith(_PNG):
        return _strip_png(image)
    header_size, width, height_with_mask = struct.unpack_from("<3I", image)
    if header_size < 40 or max(width, height_with_mask // 2) > _MAX_ICON_SIDE:
        raise ValueError("its bitmap is not an icon's")
    return Stripped(b"\0\0\1\0\1\0" + entry[:12] + struct.pack("<I", 22) + image)


def _strip_avif(file: bytes) -> Stripped:
    """An item of an unknown type is skipped. AVIF keeps its orientation elsewhere, and Pillow reports that as EXIF."""
    return Stripped(_AVIF_EXIF_ITEM.sub(rb"\1skip", file))
