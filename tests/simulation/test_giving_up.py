"""What is given up and what never is, with the default budget, in one scripted story each."""

import pytest

from launcher.control.budget import STABLE_S, WINDOW_S
from launcher.control.units import Phase
from launcher.protocol.control import KILL_DEADLINE_S, Scale
from tests.simulation.processes import BLOCK_SIZE, CRASH_TOKEN
from tests.simulation.world import MAX_LEN, World


def serving(replicas, **settings):
    return World(0, nodes=[], data_parallel_size=replicas, max_num_seqs=3, **settings).start()


def until(world, condition):
    deadline = world.now + 1000
    while not condition():
        world.advance()
        assert world.now < deadline


def pass_time(world, seconds):
    end = world.now + seconds
    until(world, lambda: world.now >= end)


def kill(world, replica):
    starts = replica.starts
    world.harm(world.processes[f"{replica.name}.0"], "killed")
    until(world, lambda: replica.phase is Phase.GIVEN_UP or (replica.starts > starts and replica.phase is Phase.READY))


def test_a_slow_crash_loop_is_given_up_but_not_a_replica_that_serves_in_between():
    world = serving(2)
    replica, budget = world.state.replicas["mixed-0"], world.config.max_restarts
    for _ in range(2 * budget):
        kill(world, replica)
        pass_time(world, STABLE_S)
    for _ in range(budget + 1):
        assert replica.phase is Phase.READY
        kill(world, replica)
        pass_time(world, WINDOW_S / budget + 1)
    assert replica.phase is Phase.GIVEN_UP and "in a row" in replica.budget.explain()


def test_a_runner_that_raises_in_every_step_is_given_up_and_fails_no_request():
    world = serving(2)
    world.broken["mixed-0"] = "raises"
    replica = world.state.replicas["mixed-0"]
    while replica.phase is not Phase.GIVEN_UP:
        client = world.submit([world.random.randrange(5)])
        until(world, lambda client=client: client.done)
        assert len(client.tokens) == 4 and replica.starts <= world.config.max_restarts + 2
        assert world.now < 1000


@pytest.mark.parametrize("moment", ["in the fatal step", "after it"])
def test_poison_whose_client_leaves_spends_no_budget(moment):
    world = serving(1)
    for _ in range(2 * world.config.max_restarts):
        client = world.submit([1, CRASH_TOKEN])
        until(world, lambda: world.processes["mixed-0.0"].state == "killed")
        if moment == "after it":
            until(world, lambda: any(journal.strikes for journal in world.state.journals.values()))
        world.cancel(client)
        until(world, world.is_at_rest)


def test_a_probe_finds_room_in_a_pool_that_an_interrupted_request_fills():
    world = serving(1, num_gpu_blocks_override=MAX_LEN // BLOCK_SIZE)
    client = world.submit([1] * (MAX_LEN - 4) + [CRASH_TOKEN])
    until(world, lambda: client.done)
    until(world, world.is_at_rest)
    until(world, lambda: world.counts["preemptions"])


def test_a_restarted_cache_manager_that_hangs_in_its_first_allocation_is_replaced():
    world = serving(2)
    manager = world.state.managers["cache-mixed"]
    world.harm(world.processes["cache-mixed"], "killed")
    until(world, lambda: manager.starts == 2 and manager.asked_at)
    world.harm(world.processes["cache-mixed"], "hung")
    world.processes["cache-mixed"].excused = True
    until(world, world.is_at_rest)
    assert manager.starts == 3 and "did not make its pools" in world.state.exits["cache-mixed"].cause
    assert [replica.starts for replica in world.state.replicas.values()] == [3, 3]


def test_requests_that_cannot_move_do_not_keep_a_card_from_its_next_replica_for_ever():
    world = World(0, nodes=[], prefill=1, decode=2, max_num_seqs=1, tensor_parallel_size=1).start()
    clients = [world.submit([token], 38) for token in (1, 2)]
    until(world, lambda: all(len(client.tokens) > 3 for client in clients))
    staying = world.processes["decode-0.0"]
    staying.state, staying.excused = "hung", True  # So its one slot stays taken.
    world.ask(Scale, {"prefill": 2, "decode": 1})
    pass_time(world, 30)
    assert world.state.replicas["prefill-1"].starts == 0
    until(world, lambda: world.state.replicas["prefill-1"].phase is Phase.READY)
    staying.state = "running"
    until(world, lambda: all(client.done for client in clients))


def test_a_worker_that_sigkill_cannot_end_is_given_up_and_its_requests_move():
    world = serving(2)
    client = world.submit([1, 2, 3], 30)
    until(world, lambda: len(client.tokens) >= 10)
    [journal] = world.state.journals.values()
    replica, started = journal.home.replica, world.now
    world.processes[replica.leader.name].state = "hung"
    world.unkillable.add(replica.leader.name)
    until(world, lambda: client.done)
    assert replica.phase is Phase.GIVEN_UP and world.now > started + KILL_DEADLINE_S and len(client.tokens) == 33
    world.processes[replica.leader.name].state = "killed"  # It ends after all, and its lease with it.
    until(world, lambda: not world.processes["cache-mixed"].ledger.leases)
