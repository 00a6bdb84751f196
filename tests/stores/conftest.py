import pytest

from cache_manager.stores import link
from tests.stores.backends import address, sdk_folder
from tests.stores.blocks import context
from tests.stores.servers import mooncake_server, redis_server

__all__ = ["address", "mooncake_server", "redis_server", "sdk_folder"]


@pytest.fixture
def connect(monkeypatch):
    """Makes links, and closes them after the test."""
    monkeypatch.setattr(link, "PROBE_INTERVAL_S", 0.05)
    links = []

    def connect(backend, url, **settings):
        links.append(link.StoreLink(backend, context(url, **settings)))
        return links[-1]

    yield connect
    for made in links:
        made.close(0.1)
