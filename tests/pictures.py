"""Image files for tests, and chats about them."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from tests.cluster.harness import HTTP, RequestFailed


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def question(*parts):
    """A user's message, of texts and image files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


@dataclass
class Reply:
    prompt_token_ids: list
    token_ids: list
    logprobs: list
    cached_tokens: int = field(compare=False)


def chat(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True}
    response = HTTP.post(f"{server.url}/v1/chat/completions", json=body | fields)
    if response.status_code != 200:
        raise RequestFailed(f"{response.status_code} {response.text}")
    reply = response.json()
    (choice,), cached = reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return Reply(reply["prompt_token_ids"], choice["token_ids"], logprobs, cached)
