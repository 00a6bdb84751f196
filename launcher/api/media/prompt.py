"""Puts a chat's images into its prompt. All that can be refused from the files' headers is, before any is decoded."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from importlib import import_module

import anyio

from ipc.errors import Refused
from ipc.pictures import Picture
from launcher.api.errors import ApiError, invalid, printable, too_long
from launcher.api.media.data_urls import Lifted, is_data_url, read_data_url
from launcher.api.media.shelf import Shelf
from worker.models.images import Layout, Preprocessor

MAX_IMAGES = 32
DECODE_DEADLINE_S = 120.0


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    pictures: Sequence[Picture] = ()
    pixels: Sequence[bytes] = ()  # of each picture


@dataclass(frozen=True)
class _Image:
    param: str
    file: bytes
    digest: bytes
    layout: Layout


class Media:
    def __init__(self, preprocessor: Preprocessor | None, max_model_len: int, allowed_domains: list[str]) -> None:
        """Blocks. Raises `Refused`."""
        self._preprocessor, self._max_model_len = preprocessor, max_model_len
        # Pillow and httpx are slow to import, and most servers need neither.
        self._decoder = import_module("launcher.api.media.decode") if preprocessor else None
        self._fetcher = None
        if allowed_domains:
            from launcher.api.media.fetch import Fetcher

            self._fetcher = Fetcher(allowed_domains)
        self._reader = ThreadPoolExecutor(1, "read-images")  # An image seen before never waits for another's decoding.
        self._shelf = Shelf()

    def check_count(self, images: int) -> None:
        if images and not self._preprocessor:
            raise invalid("messages", "this model takes only text, not images", "unsupported_content")
        if images > MAX_IMAGES:
            raise invalid("messages", f"a request may hold at most {MAX_IMAGES} images", "too_many_images")

    async def expand(
        self, tokens: list[int], images: Sequence[tuple[str, str]], lifted: Lifted, salt: str = ""
    ) -> Prompt:
        """`images` are each one's parameter and URL. Their pixels count as held until the calling task ends."""
        if lifted.keys() - {url for _, url in images}:
            raise ApiError(413, "The body is too large outside its images.", code="request_too_large")
        if not images:
            return Prompt(tokens)
        places = self._placeholders(tokens, len(images))
        task, until_answered = asyncio.current_task(), ExitStack()
        assert task
        task.add_done_callback(lambda _: until_answered.close())
        with ExitStack() as until_decoded:
            reads = [asyncio.create_task(self._read(p, lifted.get(url, url), salt, until_decoded)) for p, url in images]
            try:
                read = await asyncio.gather(*reads)
            finally:  # After one has failed, no other may go on to reserve memory.
                for each in reads:
                    each.cancel()
            tokens, pictures = _splice(tokens, places, read)
            self._check_length(len(tokens))
            return Prompt(tokens, pictures, await self._pixels(read, until_answered))

    def _placeholders(self, tokens: list[int], images: int) -> list[int]:
        assert self._preprocessor
        places = [place for place, token in enumerate(tokens) if token in self._preprocessor.reserved]
        if len(places) < images:
            raise invalid("messages", "the chat template leaves out an image: put images in the user's messages")
        if [tokens[place] for place in places] != [self._preprocessor.placeholder] * images:
            raise invalid("messages", "beside images, the text must not spell out the model's image token")
        return places

    def _check_length(self, length: int) -> None:
        if length >= self._max_model_len:
            demand = f"'messages' takes {length} tokens with its images, which leaves none for an answer"
            raise too_long(self._max_model_len, "messages", demand)

    async def _read(self, param: str, url: str | memoryview, salt: str, until: ExitStack) -> _Image:
        source: str | memoryview | bytes = url
        with _blaming(param):
            if isinstance(url, memoryview) or is_data_url(url):
                self._shelf.reserve(until, 2 * len(url))  # the URL and the file
            elif "://" not in url[:16]:
                raise Refused("it is no data, http or https URL: send a file as data:image/png;base64,CONTENT")
            elif self._fetcher:
                source = await self._fetcher.fetch(url, partial(self._shelf.reserve, until))
            else:
                raise Refused("this server has no --allowed-media-domains, so it takes only data URLs")
            return await asyncio.get_running_loop().run_in_executor(self._reader, self._inspect, param, source, salt)

    def _inspect(self, param: str, source: str | memoryview | bytes, salt: str) -> _Image:
        assert self._preprocessor and self._decoder
        file = source if isinstance(source, bytes) else read_data_url(source)
        # With the salt in it, no cache that is keyed by it can tell one tenant what another has sent.
        parts = (self._preprocessor.settings, salt.encode(), file)
        digest = sha256(b"".join(sha256(part).digest() for part in parts)).digest()
        return _Image(param, file, digest, self._preprocessor.layout(*self._decoder.upright_size(file)))

    async def _pixels(self, images: list[_Image], until: ExitStack) -> list[bytes]:
        futures: list[Future[list[bytes]]] = []
        for image in images:
            size = sum(3 * slot.height * slot.width for slot in image.layout.slots)
            futures.append(self._shelf.pixels(until, image.digest, size, partial(self._prepare, image.file)))
        pixels = []
        try:
            with anyio.fail_after(DECODE_DEADLINE_S):
                for image, future in zip(images, futures, strict=True):
                    with _blaming(image.param):
                        pixels += await asyncio.shield(asyncio.wrap_future(future))  # Others may wait for it too.
        except TimeoutError:
            raise ApiError(
                429, "Too many images are waiting to be decoded; try again soon.", code="queue_full"
            ) from None
        return pixels

    def _prepare(self, file: bytes) -> list[bytes]:
        assert self._preprocessor and self._decoder
        return [picture.tobytes() for picture in self._preprocessor.pixels(self._decoder.decode(file))]


def _splice(tokens: list[int], places: list[int], images: list[_Image]) -> tuple[list[int], list[Picture]]:
    spliced, pictures = tokens[: places[0]], []
    for image, place, next_place in zip(images, places, [*places[1:], len(tokens)], strict=True):
        for index, slot in enumerate(image.layout.slots):
            digest = sha256(image.digest + b"%d" % index).digest()
            start, end = len(spliced) + slot.start, len(spliced) + slot.end
            pictures.append(Picture(digest, start, end, slot.height, slot.width, slot.grid_width))
        spliced += image.layout.tokens + tokens[place + 1 : next_place]
    return spliced, pictures


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise invalid(param, printable(str(error), 300).rstrip("."), "invalid_image") from None
