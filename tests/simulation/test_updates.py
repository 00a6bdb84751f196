"""Updates that hosts come into or leave, and the moment at which new requests change their model."""

import pytest

from launcher.protocol.control import Expel, HostLeaving
from launcher.protocol.models import ModelFetched
from launcher.protocol.names import LAUNCHER
from tests.simulation.test_giving_up import until
from tests.simulation.test_takeover import replace_controller
from tests.simulation.world import FIRST, MAX_LEN, World


def lose(world):
    world.lose(world.hosts["b"], for_good=True)


def let_leave(world):
    world.hosts["b"].is_leaving = True
    world.post(FIRST, HostLeaving("b"))


def lose_with_the_controller(world):
    lose(world)
    replace_controller(world)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("take_away", [lose, let_leave, lose_with_the_controller])
def test_a_replica_returns_to_the_old_model_to_finish_its_answers(take_away, seed):
    world = World(seed, nodes=["b"], data_parallel_size=2, max_num_seqs=1, num_gpu_blocks_override=60).start()
    first, last = world.state.replicas.values()
    assert (first.node, last.node) == ("", "b")
    clients = [world.submit([1, 2, 3], MAX_LEN - 3) for _ in range(20)]
    number = world.update()
    # The replica that is to return has an answer of the new model to give up.
    until(world, lambda: any(each.job.model == number and len(each.tokens) > 4 for each in clients))
    assert any(3 < len(each.tokens) < MAX_LEN and each.job.model != number for each in clients)
    began = world.now
    take_away(world)
    until(world, world.is_at_rest)
    assert all(len(each.tokens) == MAX_LEN for each in clients)
    assert world.state.update.state == "done" and world.state.serving == number
    assert world.now < began + world.config.startup_timeout, "it went on only after a deadline"


@pytest.mark.parametrize("layout", [{"data_parallel_size": 2}, {"prefill": 1, "decode": 1}], ids=["mixed", "split"])
def test_the_second_of_two_replicas_takes_new_requests_while_the_first_loads(layout):
    world = World(0, nodes=[], **layout).start()
    number = world.update()
    until(world, lambda: world.state.serving == number)
    assert any(each.model == number and each.takes_requests for each in world.state.replicas.values())
    until(world, world.is_at_rest)
    assert world.state.update.state == "done"


def test_a_host_that_has_only_the_new_model_cannot_hold_up_a_roll_back():
    world = World(0, nodes=[], data_parallel_size=2, max_num_seqs=1, num_gpu_blocks_override=60).start()
    clients = [world.submit([1, 2, 3], MAX_LEN - 3) for _ in range(60)]
    number, expelled, hear = world.update(), [], world.hear
    until(world, lambda: world.state.serving == number)
    world.join("late")
    host = world.hosts["late"]
    host.models, fetch = {number}, host.fetch

    def fetch_all_but_the_old():
        if host.fetching[-1] == world.state.update.old:
            host.post(LAUNCHER, ModelFetched(host.fetching.pop(), "its folder has been overwritten"))
        else:
            fetch()

    def obey_expulsions(message):
        if not isinstance(message, Expel):
            hear(message)
        elif not expelled:
            expelled.append(message.node)
            world.lose(host, for_good=True)

    host.fetch, world.hear = fetch_all_but_the_old, obey_expulsions
    until(world, lambda: any(each.node == "late" and each.takes_requests for each in world.state.replicas.values()))
    assert world.state.update.state == "rolling" and not expelled
    world.state.fail_update("a new replica has crashed")
    until(world, world.is_at_rest)
    assert expelled == ["late"] and world.state.update.state == "failed"
    assert all(len(each.tokens) == MAX_LEN for each in clients)
