"""The requests of hostile.py. Their sizes are the limits in docs/reference/api.md and docs/reference/images.md."""

import base64
import io
import json
import secrets
import struct
import zlib
from dataclasses import dataclass

from PIL import Image

MIB = 1 << 20
BODY = 4 * MIB - 4096
SIDE = 8192
NO_ROOM = "no room"  # a 400 for an image that takes more memory to decode than is free
SALT = b"a salt that is new each time"


@dataclass
class Request:
    name: str
    statuses: tuple  # that are right for it
    fields: dict
    leaves_after_s: float | None = None

    def __post_init__(self):
        self.path = "/v1/chat/completions" if "messages" in self.fields else "/v1/completions"
        text = json.dumps({"max_tokens": 1, "cache_salt": SALT.decode()} | self.fields, separators=(",", ":"))
        self._head, self._tail = text.encode().split(SALT)
        self.fields = {}

    def body(self):
        """No cache has seen it."""
        return self._head + secrets.token_hex(8).encode() + self._tail


def saved(mode, size, kind, **options):
    Image.new(mode, size, "#8090a0").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def padded_png(size, kind=b"tEXt", content=None):
    small, chunk = saved("RGB", (64, 64), "PNG"), kind + (content or b"a\0" + bytes(size))
    return small[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + small[33:]


def chat(*files, text="What is this?"):
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}


def image_requests():
    huge, photo = saved("RGBA", (SIDE, SIDE), "PNG", compress_level=1), saved("RGB", (4032, 3024), "JPEG")
    photos = [photo + bytes([index]) * MIB for index in range(32)]
    fits_or_not = (200, NO_ROOM)
    return [
        Request("image: 8192 x 8192 RGBA PNG", (200,), chat(huge)),
        Request("image: the same, cut short", (400,), chat(huge[:-1000])),
        Request("image: 8192 x 8192 JPEG", (200,), chat(saved("RGB", (SIDE, SIDE), "JPEG"))),
        Request(
            "image: the same, progressive", fits_or_not, chat(saved("RGB", (SIDE, SIDE), "JPEG", progressive=True))
        ),
        Request("image: 4096 x 4096 WebP", fits_or_not, chat(saved("RGB", (4096, 4096), "WEBP", method=0))),
        Request("image: 8192 x 8192 WebP", fits_or_not, chat(saved("RGB", (SIDE, SIDE), "WEBP", method=0))),
        Request("image: a file of 32 MiB", (200,), chat(padded_png(32 * MIB - 4096))),
        Request("image: a body of 64 MiB", (200,), chat(*(padded_png(23 * MIB + index) for index in range(2)))),
        Request("image: a body past 64 MiB", (413,), chat(*(padded_png(25 * MIB + index) for index in range(2)))),
        Request("image: 15 MiB that are no image", (400,), chat(bytes(15 * MIB))),
        Request(
            "image: a comment of 256 MiB",
            (200,),
            chat(padded_png(0, b"zTXt", b"a\0\0" + zlib.compress(bytes(256 * MIB)))),
        ),
        Request("image: millions of JPEG segments", (400,), chat(photo[:2] + b"\xff\xfe\0\2" * (4 * MIB) + photo[2:])),
        Request("image: 32 photos", (200, 400), chat(*photos)),
        Request("image: 16 photos, too many tokens asked", (400,), chat(*photos[:16]) | {"max_tokens": 1 << 30}),
        Request("image: a client that leaves", (None,), chat(huge), leaves_after_s=0.05),
    ]


def text_requests(context):
    longest, scored = [7] * (context - 2), [7] * min(context - 2, (1 << 20) // 21 - 1)
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 0}
    wordy = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20, "n": 128}
    wordy |= {"max_tokens": 390, "ignore_eos": True}
    tools = [{"type": "function", "function": {"name": f"f{i}", "description": "a " * 4000}} for i in range(512)]
    properties = {f"property_{index}": {"type": "boolean"} for index in range(3400)}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"properties": properties}}}
    return [
        Request("text: 4 MiB of words", (400,), {"prompt": "7 " * (BODY // 2)}),
        Request("text: 4 MiB of spaces", (400,), {"prompt": " " * BODY}),
        Request("text: 4 MiB of token ids", (400,), {"prompt": [7] * (BODY // 2)}),
        Request("text: 4 MiB of empty lists", (400,), {"prompt": [[]] * (BODY // 3)}),
        Request("text: 4 MiB of logit_bias", (400,), {"prompt": "a", "logit_bias": dict.fromkeys(range(380_000), 1)}),
        Request("text: 4 MiB of metadata", (200,), {"prompt": "a", "metadata": [{}] * (BODY // 3)}),
        Request("text: 4,096 messages", (400,), {"messages": [{"role": "user", "content": "a " * 490}] * 4096}),
        Request("text: 512 tools", (200, 400), chat() | {"tools": tools, "tool_choice": "required"}),
        Request("text: 128 KiB of schema", (200, 400), {"prompt": "a", "response_format": schema}),
        Request("text: 1,024 prompts, the last one bad", (400,), {"prompt": ["7 " * 1000] * 1023 + [[-1]]}),
        Request("text: 1,024 choices", (200,), {"prompt": [[7] * 64] * 8, "n": 128}),
        Request("text: the whole context, 128 times", (200,), {"prompt": longest, "n": 128}),
        Request(
            "reply: the most scores", (200,), scoring | {"prompt": scored, "n": (1 << 20) // 21 // (len(scored) + 1)}
        ),
        Request("reply: too many scores", (400,), scoring | {"prompt": [scored] * 8, "n": 128}),
        Request("reply: the most alternatives", (200,), wordy),
        Request("reply: the same, streamed and never read", (None,), wordy | {"stream": True}, leaves_after_s=5),
    ]


def make_requests(context, only):
    """Those with `only` in their names. The images take seconds to make, so they are left out if none can match."""
    images = [] if only.startswith(("text:", "reply:")) else image_requests()
    return [each for each in images + text_requests(context) if only in each.name]
