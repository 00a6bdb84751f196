"""A whole cluster on real cards, with a runner that needs no Paddle."""

import pytest

from tests.pools.cluster_contract import *  # noqa: F403
from tests.pools.cluster_contract import on_cards


@pytest.fixture(scope="module")
def server(cards, tmp_path_factory):
    with on_cards(len(cards), tmp_path_factory.mktemp("store")) as server:
        yield server
