"""The pool contract, on real cards. With one card, both sides of a copy are on it."""

import pytest

from tests.pools.contract import *  # noqa: F403


@pytest.fixture
def devices(cards):
    return [cards[0], cards[-1]]
