"""Puts a chat's images into its prompt. Every file's header is checked before any image is decoded."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from typing import TYPE_CHECKING

from ipc.errors import Refused
from ipc.pictures import Picture
from ipc.sizes import readable
from launcher.devices.machine import usable_cores
from launcher.frontend.errors import ApiError, invalid, printable
from launcher.frontend.fields import Json
from launcher.frontend.memory import MEMORY, Claim
from launcher.frontend.prompt.media.data_urls import Lifted, is_data_url, read_data_url
from launcher.frontend.prompt.media.pixel_cache import PixelCache
from launcher.frontend.turns import Turns
from worker.models.images import Layout, Preprocessor

if TYPE_CHECKING:
    from launcher.frontend.prompt.media.decode import EncodedImage

MAX_IMAGES = 32
_CORES_PER_THREAD = 8  # The cores belong to the workers.
_MAX_THREADS = 4
_FILE_COPIES = 3  # while its header is read
_PICTURE_COPIES = 6  # while they are cut from the scaled image

_Source = str | memoryview | bytes  # a data URL, one that was lifted from the body, or a fetched file


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    pictures: Sequence[Picture] = ()
    pixels: Sequence[bytes] = ()  # of each picture


@dataclass(frozen=True)
class _Image:
    param: str
    encoded: "EncodedImage"
    digest: bytes
    layout: Layout
    peak_bytes: int  # while it becomes pictures


class Media:
    def __init__(self, preprocessor: Preprocessor | None, allowed_domains: list[str]) -> None:
        """Blocks. Raises `Refused`."""
        self._preprocessor = preprocessor
        # Pillow and httpx are slow to import, and most servers need neither.
        self._decoder = import_module("launcher.frontend.prompt.media.decode") if preprocessor else None
        self._fetcher = None
        if allowed_domains:
            from launcher.frontend.prompt.media.fetch import Fetcher

            self._fetcher = Fetcher(allowed_domains)
        threads = min(math.ceil(usable_cores() / _CORES_PER_THREAD), _MAX_THREADS)
        self._reading = Turns("read-images")  # An image seen before never waits for another's decoding.
        self._decoding = Turns("decode-images", threads)
        self._pixel_cache = PixelCache()

    def check_count(self, images: int) -> None:
        if images and not self._preprocessor:
            raise invalid("messages", "this model takes only text, not images", "unsupported_content")
        if images > MAX_IMAGES:
            raise invalid("messages", f"a request may hold at most {MAX_IMAGES} images", "too_many_images")

    async def expand(
        self,
        tokens: list[int],
        images: Sequence[tuple[str, str]],
        lifted: Lifted,
        salt: str = "",
        options: Json | None = None,
        check: Callable[[Prompt], Awaitable[object]] | None = None,
    ) -> Prompt:
        """`images` are each one's parameter and URL. Their pixels count as held until the calling task ends.

        `options` are the request's `mm_processor_kwargs`. `check` sees the prompt before it has pixels, and may refuse
        it. `lifted` is emptied, which frees the body.
        """
        if lifted.keys() - {url for _, url in images}:
            raise ApiError(413, "The body is too large outside its images.", code="request_too_large")
        if not images:
            return Prompt(tokens)
        places = self._placeholders(tokens, len(images))
        assert self._preprocessor
        with _blaming("mm_processor_kwargs", "invalid_value"):
            preprocessor = self._preprocessor.with_options(options) if options else self._preprocessor
        with Claim() as files:
            read = await self._read(images, lifted, partial(self._inspect, preprocessor, salt), files)
            prompt = Prompt(*_splice(tokens, places, read))
            if check:
                await check(prompt)
            return replace(prompt, pixels=await self._pixels(preprocessor, read))

    def _placeholders(self, tokens: list[int], images: int) -> list[int]:
        assert self._preprocessor
        places = [place for place, token in enumerate(tokens) if token in self._preprocessor.reserved]
        if len(places) < images:
            raise invalid("messages", "the chat template leaves out an image: put images in the user's messages")
        if [tokens[place] for place in places] != [self._preprocessor.placeholder] * images:
            raise invalid("messages", "beside images, the text must not spell out the model's image token")
        return places

    async def _read(
        self, images: Sequence[tuple[str, str]], lifted: Lifted, inspect: Callable[[str, _Source], _Image], files: Claim
    ) -> list[_Image]:
        read = []
        with Claim() as sources_held:
            sources_held.grow(sum(map(len, lifted.values())))
            sources = await self._sources(images, lifted, sources_held)
            lifted.clear()
            for (param, _), source in zip(images, sources, strict=True):
                work = partial(inspect, param, source)
                image = await self._reading.run(work, cost=len(source), peak_bytes=_FILE_COPIES * len(source))
                files.grow(len(image.encoded.data))
                _check_memory(image, files.size)
                read.append(image)
        return read

    async def _sources(self, images: Sequence[tuple[str, str]], lifted: Lifted, claim: Claim) -> list[_Source]:
        tasks = [asyncio.create_task(self._source(param, lifted.get(url, url), claim)) for param, url in images]
        try:
            return await asyncio.gather(*tasks)
        finally:  # After one has failed, no other may go on to claim memory.
            for task in tasks:
                task.cancel()

    async def _source(self, param: str, url: str | memoryview, claim: Claim) -> _Source:
        if isinstance(url, memoryview) or is_data_url(url):
            return url
        with _blaming(param):
            if "://" not in url[:16]:
                raise Refused("it is no data, http or https URL: send a file as data:image/png;base64,CONTENT")
            if not self._fetcher:
                raise Refused("this server has no --allowed-media-domains, so it takes only data URLs")
            return await self._fetcher.fetch(url, claim.grow)

    def _inspect(self, preprocessor: Preprocessor, salt: str, param: str, source: _Source) -> _Image:
        assert self._decoder
        with _blaming(param):
            file = source if isinstance(source, bytes) else read_data_url(source)
            encoded: EncodedImage = self._decoder.read_header(file)
            layout = preprocessor.layout(*encoded.size)
        # With the salt in it, no cache that is keyed by it can tell one tenant what another has sent.
        parts = (preprocessor.settings, salt.encode(), file)
        digest = sha256(b"".join(sha256(part).digest() for part in parts)).digest()
        picture_bytes = sum(3 * slot.height * slot.width for slot in layout.slots)
        peak_bytes = encoded.peak_bytes(preprocessor.scaled_size(*encoded.size)) + _PICTURE_COPIES * picture_bytes
        return _Image(param, encoded, digest, layout, peak_bytes)

    async def _pixels(self, preprocessor: Preprocessor, images: list[_Image]) -> list[bytes]:
        """One image at a time, so that a request with many takes turns with the others."""
        task, until_answered, pixels = asyncio.current_task(), ExitStack(), []
        assert task
        task.add_done_callback(lambda _: until_answered.close())
        for image in images:
            width, height = image.encoded.size
            work = partial(_pictures, preprocessor, image)
            decode = partial(self._decoding.run, work, cost=width * height, peak_bytes=image.peak_bytes)
            pixels += await self._pixel_cache.pixels(until_answered, image.digest, decode)
        return pixels


def _check_memory(image: _Image, file_bytes: int) -> None:
    if not MEMORY.could_fit(needed := image.peak_bytes + file_bytes):
        problem = (
            f"decoding it takes {readable(needed)}, and this server has about {readable(MEMORY.limit)} for requests"
        )
        raise invalid(image.param, f"{problem}: scale it down", "invalid_image")


def _pictures(preprocessor: Preprocessor, image: _Image) -> list[bytes]:
    with _blaming(image.param):
        return [picture.tobytes() for picture in preprocessor.pixels(image.encoded)]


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
def _blaming(param: str, code: str = "invalid_image") -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise invalid(param, printable(str(error), 300).rstrip("."), code) from None
