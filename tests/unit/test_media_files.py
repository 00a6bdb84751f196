"""Image files and data URLs, as people really save and send them."""

import base64
import json
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from ipc.errors import Refused
from launcher.api.media import data_urls
from launcher.api.media.data_urls import lift, read_data_url
from launcher.api.media.decode import decode, upright_size
from tests.pictures import data_url, noise, saved

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
KINDS = ["PNG", "JPEG", "WEBP", "GIF"]


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    if mode == "P":
        image.putpalette([*RED, *GREY])
    return image


def png(width, height, depth=8, colour_type=2, rows=b""):
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


SEEN = {
    **{kind: (saved(halves("RGB", RED, GREY), kind), RED, GREY) for kind in KINDS},
    "grey": (saved(halves("L", 255, 128), "JPEG"), WHITE, GREY),
    "one bit": (saved(halves("1", 1, 0)), WHITE, (0, 0, 0)),
    "palette": (saved(halves("P", 0, 1)), RED, GREY),
    "CMYK": (saved(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 127)), "JPEG"), RED, GREY),
    "CMYK, bad profile": (saved(halves("CMYK", (0, 255, 255, 0), 0), "JPEG", icc_profile=b"x" * 200), RED, WHITE),
    "16-bit grey": (saved(halves("I;16", 65535, 32768)), WHITE, GREY),
    "16-bit grey, clear": (saved(halves("I;16", 7, 32768), transparency=7), WHITE, GREY),
    "16-bit colour": (png(32, 16, 16, 2, (b"\0" + b"\xff\xff\0\0\0\0" * 16 + b"\x80\0" * 48) * 16), RED, GREY),
    "alpha": (saved(halves("RGBA", (0, 0, 0, 0), (0, 0, 0, 127))), WHITE, GREY),
    "alpha WebP": (saved(halves("RGBA", (0, 0, 0, 0), (*RED, 255)), "WEBP", lossless=True), WHITE, RED),
    "grey alpha": (saved(halves("LA", (0, 0), (128, 255))), WHITE, GREY),
    "clear colour": (saved(halves("RGB", RED, GREY), transparency=RED), WHITE, GREY),
    "clear palette": (saved(halves("P", 0, 1), transparency=0), WHITE, GREY),
    "clear GIF": (saved(halves("P", 0, 1), "GIF", transparency=0), WHITE, GREY),
    "animated": (saved(halves("P", 0, 1), "GIF", save_all=True, append_images=[halves("P", 1, 0)]), RED, GREY),
    "bad EXIF": (saved(halves("RGB", RED, GREY), "JPEG", exif=b"Exif\0\0nonsense"), RED, GREY),
}


@pytest.mark.parametrize("name", SEEN)
def test_a_file_gives_what_the_person_saw(name):
    file, left, right = SEEN[name]
    image = decode(file)
    assert (image.mode, image.size, upright_size(file)) == ("RGB", (32, 16), (32, 16))
    assert [*image.getpixel((4, 8)), *image.getpixel((27, 8))] == pytest.approx([*left, *right], abs=4)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    (path := tmp_path / "image").write_bytes(file := saved(noise(12, 7), kind, exif=exif))
    wanted = ImageOps.exif_transpose(Image.open(path))
    assert upright_size(file) == wanted.size == ((7, 12) if 5 <= orientation <= 8 else (12, 7))
    assert (np.asarray(decode(file)) == np.asarray(wanted)).all()


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a PNG"),
        (b"<html>", "not a PNG"),
        (saved(noise(8, 8), "TIFF"), "not a PNG"),
        (saved(noise(64, 64))[:-200], "cut short"),
        (png(9000, 9000), "pixels"),
        (png(60_000, 60_000), "pixels"),
        (png(1_000_000, 1), "on a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_bad_file_is_refused_with_no_pixel_decoded(file, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert upright_size(SEEN["PNG"][0]) == (32, 16)
    with pytest.raises(Refused, match=cause):
        upright_size(file)


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_or_has_the_size_that_its_header_gave(kind):
    whole, rng = saved(noise(24, 16), kind), random.Random(0)
    with pytest.raises(Refused):
        decode(whole[: len(whole) * 3 // 4])
    for _ in range(100):
        file = bytearray(whole)
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            assert upright_size(bytes(file)) == decode(bytes(file)).size
        except Refused as error:
            assert str(error)


FILE = random.Random(0).randbytes(3001)
SPELLINGS = {
    "plain": json.dumps(data_url(FILE)),
    "escaped slashes": json.dumps(data_url(FILE)).replace("/", "\\/"),
    "escaped signs": json.dumps(data_url(FILE)).replace("+", "\\u002B").replace("=", "\\u003d"),
    "lines": json.dumps("data:;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n")),
    "URL-safe": json.dumps("data:image/JPG;BASE64," + base64.urlsafe_b64encode(FILE).decode().rstrip("=")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_data_url_reads_the_same_in_the_body_and_lifted_from_it(name, monkeypatch):
    body = f'{{"a": [{{"url" : {SPELLINGS[name]}}}, {{"image_url":{SPELLINGS[name]}}}], "b": "\\"url\\": \\"data:"}}'
    rest, lifted = lift(bytearray(body.encode()), 200)
    first, second = lifted
    assert json.loads(rest) == {"a": [{"url": first}, {"image_url": second}], "b": '"url": "data:'}
    for piece in range(40, 60):
        monkeypatch.setattr(data_urls, "_PIECE", piece)
        assert read_data_url(lifted[second]) == read_data_url(json.loads(SPELLINGS[name])) == FILE
    assert lift(bytearray(body.encode()), 100) is None


@pytest.mark.parametrize(
    "url", ["data:", "data:image/png,abc", "data:;base64,a", "data:;base64,ab!d", "data:;base64,é"]
)
def test_a_bad_data_url_is_refused(url):
    for form in (url, memoryview(url.encode())):
        with pytest.raises(Refused, match="base64"):
            read_data_url(form)
