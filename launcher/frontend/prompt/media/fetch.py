"""Fetches images from the hosts that the operator allows, and from no other."""

import io
import ssl
from collections.abc import Callable
from contextlib import aclosing

import httpx

from ipc.addresses import bracketed
from ipc.errors import Refused
from launcher.frontend.deadlines import fail_after
from launcher.frontend.errors import printable
from launcher.frontend.prompt.media.data_urls import check_file_size

DEADLINE_S = 10.0
MAX_REDIRECTS = 5
_HEADERS = {
    "Accept": "image/png,image/jpeg,image/webp,image/gif",
    "Accept-Encoding": "identity",
    "User-Agent": "paddock",
}
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Fetcher:
    def __init__(self, domains: list[str]) -> None:
        """Raises `Refused`."""
        self._allowed = {_host_and_port(domain) for domain in domains if domain}
        # A bare transport keeps no cookies, reads no proxy settings and follows no redirect.
        limits = httpx.Limits(max_connections=64, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(verify=ssl.create_default_context(), limits=limits)

    async def fetch(self, url: str, reserve: Callable[[int], None]) -> bytes:
        """`reserve` is told of the bytes as they arrive. Raises `Refused`."""
        try:
            with fail_after(DEADLINE_S):
                return await self._follow(httpx.URL(url), reserve)
        except TimeoutError:
            raise Refused(f"it did not arrive within {DEADLINE_S:g} seconds") from None
        except (httpx.InvalidURL, UnicodeError):
            raise Refused("it is not a valid URL, or redirects to one that is not") from None
        except httpx.HTTPError as error:
            raise Refused(f"it could not be fetched ({printable(str(error)) or type(error).__name__})") from None

    async def _follow(self, url: httpx.URL, reserve: Callable[[int], None]) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            self._check(url)
            request = httpx.Request("GET", url, headers=_HEADERS)
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                if not response.has_redirect_location:
                    return await _read(response, reserve)
                url = url.join(response.headers["location"])
        raise Refused(f"it redirects more than {MAX_REDIRECTS} times")

    def _check(self, url: httpx.URL) -> None:
        if url.scheme not in _DEFAULT_PORTS or not 0 <= (url.port or 0) < 1 << 16:
            raise Refused("it must be a data URL, or a valid http or https one")
        if not {(url.raw_host, None), (url.raw_host, url.port or _DEFAULT_PORTS[url.scheme])} & self._allowed:
            host = printable(url.netloc.decode())
            raise Refused(f"'{host}' is not among this server's --allowed-media-domains: send a data URL instead")


async def _read(response: httpx.Response, reserve: Callable[[int], None]) -> bytes:
    if response.status_code != 200:
        raise Refused(f"its host answered with status {response.status_code}")
    check_file_size(int(response.headers.get("content-length", 0)))
    file = io.BytesIO()
    async for piece in response.aiter_raw():
        check_file_size(file.tell() + len(piece))
        reserve(len(piece))
        file.write(piece)
    return file.getvalue()


def _host_and_port(domain: str) -> tuple[bytes, int | None]:
    try:
        url = httpx.URL(f"any://{bracketed(domain)}")
        if url.host and not set(domain) & set("/*@?# "):
            return url.raw_host, url.port
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise Refused(f"--allowed-media-domains takes hosts such as example.com or example.com:8080, not {domain!r}.")
