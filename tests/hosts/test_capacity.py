import pytest

from ipc.sampling import Sampling
from launcher.control.capacity import Capacity
from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from launcher.devices.inventory import Inventory
from launcher.planning.plan import HostSpec, ReplicaPlan
from launcher.protocol.jobs import Job
from launcher.settings.config import Config
from launcher.settings.rules import resolve


class Silence:
    """Hosts whose processes never answer."""

    def __getattr__(self, _):
        return lambda *_: None


def site(devices, role=None):
    return HostSpec(Inventory("cpu", [f"cpu:{i}" for i in range(devices)], list(range(devices)), {}, {}), role)


def started(sites, **settings):
    config = resolve(Config(model="none", device="cpu", **settings))
    router = Router(config, Silence())
    capacity = Capacity(config, Supervisor(config, Silence(), router, None), router)
    capacity.sites = dict(sites)
    capacity.scale({}, 0)
    return capacity


def places(capacity):
    return [(plan.role, plan.node) for plan in capacity.plans]


@pytest.fixture
def split():
    return started({"": site(2), "b": site(4, "decode")}, prefill=2, decode=4)


def test_a_host_that_leaves_and_returns_gets_its_replicas_back(split):
    before = places(split)
    split.leaving.add("b")
    split.retire_hosts(1)
    assert split.missing == 4
    split.lose("b", "gone", 2)
    split.join("b", site(4, "decode"), 4, 3)
    assert (places(split), split.missing) == (before, 0)


def test_a_replacement_that_comes_before_the_loss_makes_up_for_it(split):
    split.join("c", site(4, "decode"), 4, 1)
    assert places(split).count(("decode", "c")) == 4
    split.lose("b", "gone", 2)
    assert (len(split.plans), split.missing) == (6, 0)


def test_a_late_host_brings_a_role_that_fits_it_and_takes_it_away_again():
    capacity = started({"": site(3)}, prefill=1, decode=1, decode_tp=2)
    capacity.join("small", site(1), 1, 1)
    assert ("prefill", "small") in places(capacity)
    capacity.lose("small", "gone", 2)
    assert (len(capacity.plans), capacity.missing) == (2, 0)


def test_a_lost_replica_goes_to_an_idle_host_but_not_to_a_busy_one():
    capacity = started({"a": site(4), "b": site(4), "c": site(4)}, data_parallel_size=2)
    capacity.lose("b", "gone", 1)
    assert places(capacity) == [("mixed", "a"), ("mixed", "c")]
    capacity.lose("c", "gone", 2)
    assert (places(capacity), capacity.missing) == ([("mixed", "a")], 1)


def test_the_first_turn_does_not_depend_on_which_replica_was_ready_first():
    router = Router(resolve(Config(model="none", device="cpu")), Silence())
    for name in ("mixed-1", "mixed-0"):
        router.add(ReplicaPlan(name, "mixed", ["cpu:0"], [[0]]))
        router.set_ready(name, True)
    job_ids = [router.submit(Job([1], Sampling(), 1, []), print) for _ in range(2)]
    assert [router.journals[each].home.replica.name for each in job_ids] == ["mixed-0", "mixed-1"]
