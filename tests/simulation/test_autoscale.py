"""The autoscaler within the real controller, in virtual time."""

from types import SimpleNamespace

import pytest

from launcher.control.controller import Controller
from launcher.protocol.control import Govern, HostLost, Scale
from launcher.protocol.names import manager_name
from tests.decisions import model_of
from tests.simulation.loads import LONG_ANSWERS, LONG_PROMPTS, phase, serve
from tests.simulation.timed import FRONT_END, Costs, Phase, TimedCluster

SMALL = {"prefill": 3, "decode": 3, "autoscale": True}
COSTS = Costs(0.2, 0.04, 0, 2e-3, 0, 3)  # Slow decoding makes for few events.


def start(costs=COSTS, **settings):
    return TimedCluster(costs, **settings)


def prompts(seconds, load=0.8, devices=6):
    return phase((2000, 4), seconds, load, devices, COSTS)


def answers(seconds, load=0.8, devices=6):
    return phase((20, 40), seconds, load, devices, COSTS)


def desired(cluster):
    return {role: each["desired"] for role, each in cluster.view["autoscale"]["roles"].items()}


def test_it_serves_more_within_the_bound_than_any_fixed_split():
    phases = [phase(lengths, 200, 0.7, devices=4) for lengths in (LONG_PROMPTS, LONG_ANSWERS)]
    fixed = [serve(phases, 0, prefill=prefill, decode=4 - prefill)[1] for prefill in (1, 2, 3)]
    cluster, served = serve(phases, 0, prefill=2, decode=2, autoscale=True)
    assert served >= 1.3 * max(fixed)
    assert all(request.last_at < cluster.now + 1 for request in cluster.requests)


def test_a_steady_load_settles():
    cluster = start(prefill=1, decode=5, autoscale=True)
    cluster.offer([phase((2000, 60), 900, 0.7, 6, COSTS)])
    assert 1 <= len(cluster.moves) <= 2 and cluster.split == (4, 2)


def test_a_burst_is_not_worth_a_slow_move_but_a_lasting_load_is():
    quick, slow = (start(COSTS._replace(start_s=start_s), **SMALL) for start_s in (1, 120))
    for cluster in (quick, slow):
        cluster.offer([prompts(60)])
    assert quick.moves and not slow.moves
    slow.offer([prompts(300)])
    assert slow.split[0] > 3


def test_a_load_that_swings_is_followed_ever_more_slowly():
    cluster = start(prefill=2, decode=1, autoscale=True)
    cluster.offer([prompts(30, devices=3), answers(30, devices=3)] * 8)
    assert 1 <= len(cluster.moves) <= 8


@pytest.mark.parametrize(("prefill_tp", "decode_tp", "splits"), [(1, 2, [(6, 1), (2, 3)]), (3, 1, [(2, 2), (1, 5)])])
def test_replicas_of_unequal_sizes_use_the_same_devices(prefill_tp, decode_tp, splits):
    sizes = {"prefill_tp": prefill_tp, "decode_tp": decode_tp}
    cluster = start(hosts={"": (8, None)}, prefill=splits[1][0], decode=splits[1][1], autoscale=True, **sizes)
    for load, split in zip((prompts(150), answers(120)), splits, strict=True):
        cluster.offer([load])
        assert cluster.split == split


def test_devices_that_a_move_leaves_over_are_used_by_the_next():
    cluster = start(prefill=4, decode=1, prefill_tp=2, decode_tp=3, autoscale=True)
    cluster.offer([answers(60, 0.5, devices=8)])
    assert cluster.split == (2, 2)  # ten devices of the eleven
    cluster.offer([prompts(150, devices=10)])
    assert cluster.split == (4, 1)


def test_a_host_that_takes_one_role_keeps_its_replicas():
    hosts = {"": (3, None), "b": (1, "prefill"), "c": (2, "decode")}
    cluster = start(hosts=hosts, **SMALL)
    for load, split in ((prompts(120), (4, 2)), (answers(120), (1, 5))):
        cluster.offer([load])
        assert cluster.split == split
        assert all(hosts[plan.node][1] in (None, plan.role) for plan in cluster.state.plans)


def test_a_move_that_does_not_fit_is_refused_once_with_its_cause():
    hosts = {"": (2, "decode"), "b": (2, None), "c": (1, "prefill"), "d": (1, "prefill")}
    cluster = start(hosts=hosts, prefill=4, decode=1, decode_tp=2, autoscale=True)
    cluster.state.models[cluster.state.serving].sizing.host_bytes[manager_name("decode", "b")] = 1 << 50
    cluster.offer([answers(60, 1, devices=3)])
    [refusal] = [event.text for event in cluster.events if event.kind == "autoscale_refused"]
    assert "2 prefill and 2 decode would be better" in refusal and "of memory is free on b" in refusal
    assert cluster.split == (4, 1) and cluster.view["autoscale"]["holding"] in refusal


def test_replicas_that_wait_for_a_host_go_on_waiting():
    cluster = start(hosts={"": (4, None), "b": (2, None)}, **SMALL)
    cluster.tell(HostLost("b", "was lost"))
    cluster.offer([prompts(100, devices=4)])
    assert cluster.moves and cluster.split == (3, 1) and cluster.state.missing == 2


def test_it_holds_while_another_change_is_under_way():
    cluster = start(**SMALL)
    cluster.costs = COSTS._replace(start_s=100)
    cluster.tell(Scale(1, {"decode": 4}), FRONT_END)
    cluster.offer([prompts(95)])
    assert not cluster.moves and cluster.view["autoscale"]["holding"] == "a change is under way"
    cluster.costs = COSTS
    cluster.run_until(lambda: not cluster.state.changes)
    cluster.offer([prompts(100)])
    assert cluster.moves and sum(cluster.split) == 7


def test_the_next_controller_has_the_last_decision():
    cluster = start(**SMALL)
    cluster.offer([prompts(60)])
    last, offers = cluster.view["autoscale"]["last_decision"], [host.offer for host in cluster.state.hosts.values()]
    task = Govern(2, cluster.now, {}, model_of(cluster.config), offers, cluster.record)
    learnt = Controller(task, cluster.config, SimpleNamespace(suspect=0)).state.learnt
    assert (learnt.last_move, learnt.move_s) == (cluster.state.learnt.last_move, cluster.state.learnt.move_s)
    assert learnt.last_move.after == last["to"] and learnt.last_move.reason in cluster.moves[-1]


def test_the_mixed_role_gets_only_the_gauge():
    cluster = start(data_parallel_size=2, autoscale=True)
    cluster.offer([answers(180, 1, devices=4)])
    assert desired(cluster)["mixed"] >= 4
    cluster.finish()
    cluster.offer([Phase(120, 0, 0, 0)])
    assert desired(cluster) == {"mixed": 1} and len(cluster.state.replicas) == 2 and not cluster.moves


def test_a_replica_that_decodes_a_few_requests_without_pause_is_not_taken_for_full():
    cluster = start(prefill=1, decode=2, autoscale=True)
    cluster.offer([Phase(10, 0.8, 20, 300), Phase(20, 0, 0, 0)])
    assert all(worker.is_stepping for name, worker in cluster.workers.items() if "decode" in name)
    assert cluster.view["autoscale"]["roles"]["decode"]["demand"] < 1


def test_nothing_moves_without_the_flag():
    cluster = start(prefill=3, decode=3)
    cluster.offer([prompts(60)])
    assert cluster.split == (3, 3) and "autoscale" not in cluster.view


def test_waiting_prompts_neither_hold_a_leaving_replica_nor_leave_a_new_one_idle():
    cluster = start(prefill=1, decode=2)
    cluster.offer([prompts(10, 1, devices=20)])
    cluster.tell(Scale(1, {"prefill": 2, "decode": 1}), FRONT_END)
    cluster.offer([Phase(20, 0, 0, 0)])
    queues = [len(each.leases) for each in cluster.state.replicas.values() if each.role == "prefill"]
    assert not cluster.state.is_changing and min(queues) >= max(queues) - 2 > 5
