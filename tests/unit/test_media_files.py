"""Image files and data URLs, as people really save and send them."""

import base64
import json
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from ipc.errors import Refused
from launcher.frontend.prompt.media import containers, data_urls
from launcher.frontend.prompt.media import decode as decoder
from launcher.frontend.prompt.media.data_urls import lift, read_data_url
from launcher.frontend.prompt.media.decode import read_header
from tests.cluster.harness import ROOT
from tests.pictures import data_url, noise, saved

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
KINDS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", *["AVIF"] * ("AVIF" in Image.SAVE)]


def upright_size(file):
    return read_header(file).size


def decode(file):
    return read_header(file).resize(upright_size(file), Image.Resampling.NEAREST)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    if mode == "P":
        image.putpalette([*RED, *GREY])
    return image


def chunk(content):
    return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))


def png(width, height, depth=8, colour_type=2, rows=b""):
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]))


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def inserted(file, place, extra):
    return file[:place] + extra + file[place:]


PLAIN = halves("RGB", RED, GREY)
PNG, JPEG, GIF = (saved(PLAIN, kind) for kind in ("PNG", "JPEG", "GIF"))
PACKED = zlib.compress(b"a" * (2 << 20))
# Each of its entries points at all of it, so reading them all would take 4 GiB.
HUNGRY_EXIF = b"II*\0\x08\0\0\0\0\x40" + b"".join(struct.pack("<2H2I", 1000 + i, 1, 1 << 18, 0) for i in range(1 << 15))
ODD_BUT_SHOWN = {
    "2 MB comment": inserted(PNG, 33, chunk(b"zTXtComment\0\0" + PACKED)),
    "2 MB of XMP, last": inserted(PNG, -12, chunk(b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + PACKED)),
    "2 MB profile": inserted(PNG, 33, chunk(b"iCCPp\0\0" + PACKED)),
    "bad checksum of a comment": inserted(PNG, 33, chunk(b"tEXta\0b")[:-4] + bytes(4)),
    "short pHYs": inserted(PNG, 33, chunk(b"pHYs\0")),
    "comment named transparency": inserted(PNG, 33, chunk(b"tEXttransparency\0yes")),
    "hungry EXIF": inserted(PNG, 33, chunk(b"eXIf" + HUNGRY_EXIF)),
    "no IEND": PNG[:-12],
    "animated PNG": saved(PLAIN, save_all=True, append_images=[noise(32, 16)], disposal=1),
    "JPEG with no end marker": JPEG[:-2],
    "short JFIF": inserted(JPEG, 2, segment(0xE0, b"JFIF\0")),
    "short profile": inserted(JPEG, 2, segment(0xE2, b"ICC_PROFILE\0")),
    "junk between segments": inserted(JPEG, 20, b"\0junk\xff\xff"),
    "thumbnail": inserted(JPEG, 2, segment(0xE1, b"Exif\0\0" + saved(noise(4, 4), "JPEG"))),
    "video behind a photo": JPEG + b"\xff\xda" * 1000,
    "progressive": saved(PLAIN, "JPEG", progressive=True),
    "two pictures": saved(PLAIN, "MPO", save_all=True, append_images=[noise(32, 16)]),
    "GIF with a long comment": saved(PLAIN, "GIF", comment=b"a" * (2 << 20)),
    "GIF with no trailer": GIF[:-1],
    "icon": saved(PLAIN, "ICO", sizes=[(8, 4), (32, 16)]),
    "old icon": saved(PLAIN, "ICO", sizes=[(8, 4), (32, 16)], bitmap_format="bmp"),
}
SEEN = {
    **{name: (file, RED, GREY) for name, file in ODD_BUT_SHOWN.items()},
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


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"GIF", "BMP"}))
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it_upright(kind, orientation, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_BAND_PIXELS", 36)
    exif = Image.Exif()
    exif[0x112] = orientation
    (path := tmp_path / "image").write_bytes(file := saved(noise(12, 7), kind, exif=exif))
    wanted = ImageOps.exif_transpose(Image.open(path))
    assert upright_size(file) == wanted.size == ((7, 12) if 5 <= orientation <= 8 else (12, 7))
    assert (np.asarray(decode(file)) == np.asarray(wanted)).all()


@pytest.mark.parametrize("resample", range(6))
@pytest.mark.parametrize("size", [(28, 56), (140, 28), (90, 200)])
def test_resizing_is_pillows_own_and_for_a_huge_image_is_across_and_then_down(size, resample, monkeypatch):
    monkeypatch.setattr(decoder, "_BAND_PIXELS", 1000)
    image = noise(90, 70)
    assert read_header(saved(image)).resize(size, resample) == image.resize(size, resample)
    monkeypatch.setattr(decoder, "_COPIED_PIXELS", 1000)
    narrowed = image.resize((min(size[0], 90), 70), resample)
    assert read_header(saved(image)).resize(size, resample) == narrowed.resize(size, resample)


MEASURE_PEAK = """
import re, sys
from pathlib import Path
from launcher.frontend.prompt.media import decode
from launcher.frontend.heap import map_large_allocations, return_free_pages

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

map_large_allocations()
decode._COPIED_PIXELS = 1 << 20
for path in sys.argv[1:]:
    image = decode.read_header(Path(path).read_bytes())
    return_free_pages()
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    image.resize((224, 224), 3)
    print(peak() - before, image.peak_bytes((224, 224)))
"""


def test_decoding_takes_no_more_memory_than_was_foreseen(tmp_path):
    clear, turned = Image.new("RGBA", (3000, 2000), (9, 9, 9, 9)), Image.Exif()
    turned[0x112] = 6
    files = {
        "png": saved(clear, exif=turned, compress_level=1),
        "jpeg": saved(clear.convert("RGB"), "JPEG"),
        "progressive": saved(clear.convert("CMYK"), "JPEG", progressive=True),
        "gif": saved(Image.new("P", clear.size), "GIF", transparency=0, disposal=2),
        "webp": saved(clear, "WEBP", lossless=True, method=0),
    } | ({"avif": saved(clear, "AVIF", speed=10, subsampling="4:4:4")} if "AVIF" in KINDS else {})
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    command = [sys.executable, "-c", MEASURE_PEAK, *(tmp_path / name for name in files)]
    lines = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    for name, line in zip(files, lines, strict=True):
        peak, foreseen = map(int, line.split())
        assert foreseen / 3 < peak < foreseen, name


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a PNG"),
        (b"<html>", "not a PNG"),
        (saved(noise(8, 8), "TIFF"), "not a PNG"),
        (saved(noise(64, 64))[:-200], "cut short"),
        (inserted(JPEG, 2, segment(0xFE, b"") * containers.MAX_PARTS), "parts"),
        (inserted(JPEG, -2, segment(0xDA, bytes(6)) * containers.MAX_SCANS), "scans"),
        (ODD_BUT_SHOWN["old icon"][:4] + b"\1\0" + bytes(12) + struct.pack("<4I", 22, 40, 9000, 9000), "icon"),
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
    whole, rng = saved(noise(48, 32), kind), random.Random(0)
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
    "percent-encoded": json.dumps(data_url(FILE)).replace("+", "%2B").replace("/", "%2f").replace("=", "%3D"),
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
    "url",
    ["data:", "data:image/png,abc", *(f"data:;base64,{data}" for data in ("a", "ab!d", "é", "abc%21", "abcd%3"))],
)
def test_a_bad_data_url_is_refused(url):
    for form in (url, memoryview(url.encode())):
        with pytest.raises(Refused, match="base64"):
            read_data_url(form)
