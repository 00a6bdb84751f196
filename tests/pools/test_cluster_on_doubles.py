"""The tests of tests/gpu/test_cluster.py on doubles of the driver and of NVML, and a fault that only they can stage."""

import pytest

from tests.cluster.harness import prompt
from tests.doubles.cards import card_environment
from tests.doubles.nvml import nvml_environment
from tests.pools.cluster_contract import *  # noqa: F403
from tests.pools.cluster_contract import greedy, on_cards


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return tmp_path_factory.mktemp("card") / "fault"


@pytest.fixture(scope="module")
def server(fault, tmp_path_factory):
    environment = card_environment("gpu") | nvml_environment() | {"CARD_DOUBLE_FAULT": str(fault)}
    with on_cards(2, tmp_path_factory.mktemp("store"), environment) as server:
        yield server


def test_a_device_error_in_a_copy_replaces_the_cache_manager(server, fault):
    (manager,) = [each for each in server.status()["cache_managers"] if each["role"] == "decode"]
    fault.write_text(str(manager["pid"]))
    tokens = prompt(100, seed=2)
    assert server.ask(tokens).token_ids == greedy(tokens)
    server.wait_restarts(manager["name"], 1)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in server.log
    assert "counts as a miss" not in server.log
    assert server.ask(tokens[:-1]).token_ids == greedy(tokens[:-1])
