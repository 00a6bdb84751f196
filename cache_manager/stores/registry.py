"""From the name in `--kvcache-storage-backend` to a class, and the checks made before start-up."""

from dataclasses import dataclass

from cache_manager.stores.protocol import Store
from cache_manager.stores.urls import describe, redact
from ipc.errors import Refused
from ipc.imports import import_named

__all__ = ["check_store", "load_backend", "redact"]


@dataclass(frozen=True)
class _BuiltIn:
    path: str
    example_url: str
    how_to_install: str = "reinstall Paddock"


_BUILT_IN = {
    "file": _BuiltIn("cache_manager.stores.file:FileStore", "/var/cache/paddock?max_gib=16"),
    "redis": _BuiltIn("cache_manager.stores.redis:RedisStore", "redis://HOST:6379/0", 'run pip install ".[redis]"'),
    "mooncake": _BuiltIn(
        "cache_manager.stores.mooncake:MooncakeStore",
        "mooncake://HOST:50051",
        'run pip install ".[mooncake]" and apt-get install libcurl4 libibverbs1 libnuma1 librdmacm1',
    ),
    "attention_store": _BuiltIn(
        "cache_manager.stores.attention_store:AttentionStore",
        "",
        "install the attentionstore_sdk package, which is not public, from its vendor",
    ),
}


def check_store(backend: str, url: str) -> None:
    """Refuse what could never work. This contacts nothing: a store that is down now may come up later."""
    check_url = getattr(load_backend(backend), "check_url", None)
    if check_url is None:
        return
    try:
        check_url(url)
    except ValueError as error:
        example = _BUILT_IN[backend].example_url if backend in _BUILT_IN else ""
        hint = f", such as {example}" if example else ""
        if not url:
            raise Refused(f"The {backend} store needs --kvcache-storage-url{hint}.") from None
        reason = describe(error, url).removeprefix("ValueError: ")
        raise Refused(
            f"The {backend} store cannot use --kvcache-storage-url {redact(url)} ({reason}): give another{hint}."
        ) from None


def load_backend(backend: str) -> type[Store]:
    built_in = _BUILT_IN.get(backend)
    if built_in is None and (":" not in backend or "/" in backend):
        raise Refused(f"There is no store backend {redact(backend)!r}: choose {', '.join(_BUILT_IN)} or module:Class.")
    try:
        found: type[Store] = import_named(built_in.path if built_in else backend)
    except Exception as error:  # Importing a user's module can raise anything.
        way_out = built_in.how_to_install if built_in else "name a class that imports from the working folder"
        raise Refused(f"The {backend} store cannot be imported ({describe(error, '')}): {way_out}.") from None
    if not all(callable(getattr(found, method, None)) for method in ("get", "put", "close")):
        raise Refused(f"{backend} is not a store backend: it needs the methods get, put and close.")
    return found
