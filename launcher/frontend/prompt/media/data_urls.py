"""Images that come inside a request. They are decoded piece by piece, since each call here holds the GIL."""

import base64
import io
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from ipc.errors import Refused

Lifted = dict[str, memoryview]  # the data URLs cut from a body, still escaped as JSON, by what stands in for each

MAX_FILE_BYTES = 32 << 20
_MAX_LIFTED = 1024
_PIECE = 256 << 10
_LONGEST_ESCAPE = len(r"\u002b")
_BARE_IMAGE = rb"(?=iVBOR|\\?/9j|R0lGOD|UklGR)"  # how PNG, JPEG, GIF and WebP start in base64, with no URL around it
_OPENING = re.compile(rb'url"\s{0,99}:\s{0,99}"(?=data:)|"data"\s{0,99}:\s{0,99}"' + _BARE_IMAGE)
_HEAD = re.compile(rb"(?i:data:[^,]{0,200};base64,)|" + _BARE_IMAGE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def lift(body: bytearray, limit: int) -> tuple[bytes, Lifted] | None:
    """Cut data URLs out of JSON, so that parsing the rest is quick. None if more than `limit` bytes would be left."""
    view, rest, position = memoryview(body), bytearray(), 0
    lifted: Lifted = {}
    while len(lifted) < _MAX_LIFTED and (found := _OPENING.search(body, position, position + limit - len(rest))):
        if (end := body.find(b'"', found.end())) < 0:
            break
        name = f"data:{secrets.token_hex(16)}"
        rest += bytes(view[position : found.end()]) + name.encode()
        lifted[name], position = view[found.end() : end], end
    return (bytes(rest + view[position:]), lifted) if len(rest) + len(body) - position <= limit else None


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str | memoryview) -> bytes:
    """Raises `Refused`."""
    pieces = (
        _unescaped(url) if isinstance(url, memoryview) else (url[i : i + _PIECE] for i in range(0, len(url), _PIECE))
    )
    try:
        return _from_base64(_percent_decoded(piece.encode("ascii") for piece in pieces))
    except ValueError:
        raise Refused("its data is not valid base64") from None


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Refused(f"the file is larger than {MAX_FILE_BYTES >> 20} MiB: send a smaller one")


def _unescaped(text: memoryview) -> Iterator[str]:
    while text:
        piece = bytes(text[:_PIECE])
        if len(piece) < len(text) and (cut := piece.find(b"\\", -_LONGEST_ESCAPE)) > 0:
            piece = piece[:cut]
        text = text[len(piece) :]
        yield json.loads(b'"%b"' % piece)


def _percent_decoded(pieces: Iterable[bytes]) -> Iterator[bytes]:
    carried = b""  # the start of an escape that the next piece ends
    for piece in pieces:
        piece, carried = carried + piece, b""
        if (cut := piece.find(b"%", -len("%2"))) >= 0:
            piece, carried = piece[:cut], piece[cut:]
        yield unquote_to_bytes(piece)
    yield carried


def _from_base64(pieces: Iterable[bytes]) -> bytes:
    """Line breaks, the URL-safe alphabet and missing padding are all common, and all accepted."""
    file, carried = io.BytesIO(), b""
    for index, piece in enumerate(pieces):
        if index == 0:
            if not (head := _HEAD.match(piece)):
                raise Refused("a data URL must start like 'data:image/png;base64,'")
            piece = piece[head.end() :]
        letters = carried + piece.translate(_FROM_URL_SAFE, b" \t\r\n=")
        whole = len(letters) - len(letters) % 4
        file.write(base64.b64decode(letters[:whole], validate=True))
        carried = letters[whole:]
        check_file_size(file.tell())
    file.write(base64.b64decode(carried + b"=" * (-len(carried) % 4), validate=True))
    return file.getvalue()  # This copies nothing.
