import pytest

from launcher.control.routing.fleet import Fleet
from launcher.devices.inventory import Inventory
from launcher.planning.plan import HostSpec
from launcher.settings.config import Config
from launcher.settings.rules import resolve
from tests.decisions import Decisions


def host(devices, role=None):
    return HostSpec(Inventory("cpu", [f"cpu:{i}" for i in range(devices)], list(range(devices)), {}, {}), role)


def started(hosts, **settings):
    return Decisions(resolve(Config(model="none", device="cpu", max_model_len=64, **settings)), hosts)


def places(capacity):
    return [(plan.role, plan.node) for plan in capacity.state.plans]


@pytest.fixture
def split():
    return started({"": host(2), "b": host(4, "decode")}, prefill=2, decode=4)


def test_a_host_that_leaves_and_returns_gets_its_replicas_back(split):
    before = places(split)
    split.leave("b")
    assert split.state.missing == 4
    split.lose("b")
    split.join("b", host(4, "decode"), 4)
    assert (places(split), split.state.missing) == (before, 0)


def test_a_replacement_that_comes_before_the_loss_makes_up_for_it(split):
    split.join("c", host(4, "decode"), 4)
    assert places(split).count(("decode", "c")) == 4
    split.lose("b")
    assert (len(split.state.plans), split.state.missing) == (6, 0)


def test_a_late_host_brings_a_role_that_fits_it_and_takes_it_away_again():
    capacity = started({"": host(3)}, prefill=1, decode=1, decode_tp=2)
    capacity.join("small", host(1), 1)
    assert ("prefill", "small") in places(capacity)
    capacity.lose("small")
    assert (len(capacity.state.plans), capacity.state.missing) == (2, 0)


def test_a_lost_replica_goes_to_an_idle_host_but_not_to_a_busy_one():
    capacity = started({"a": host(4), "b": host(4), "c": host(4)}, data_parallel_size=2)
    capacity.lose("b")
    assert places(capacity) == [("mixed", "a"), ("mixed", "c")]
    capacity.lose("c")
    assert (places(capacity), capacity.state.missing) == ([("mixed", "a")], 1)


def test_the_first_turn_does_not_depend_on_which_replica_was_ready_first():
    fleet, replicas = Fleet(), started({"": host(2)}, data_parallel_size=2).state.replicas
    for name in ("mixed-1", "mixed-0"):
        fleet.set_ready(replicas[name], True)
    assert fleet.choose("mixed", [], 8).name == "mixed-0"
