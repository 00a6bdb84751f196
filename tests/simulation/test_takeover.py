"""What a new controller keeps of the last one's work."""

import pytest

from ipc.sampling import Sampling
from launcher.control.units import Phase
from launcher.frontend.journals import CRASHES_TO_FAIL, Journals
from launcher.protocol.control import Restart
from launcher.protocol.jobs import Accepted, Failure, JobEvent, Recall, Submit
from tests.simulation.processes import BLOCK_SIZE
from tests.simulation.test_giving_up import kill, serving, until
from tests.simulation.world import World


def replace_controller(world, away_s=0):
    last = world.controller
    world.kill_controller(away_s)
    until(world, lambda: world.controller is not last)


@pytest.mark.parametrize("away_s", [0, 5], ids=["killed", "hung"])
def test_no_worker_restarts_and_at_most_a_block_of_each_request_is_computed_again(away_s):
    for seed in range(60):
        world = World(seed, num_gpu_blocks_override=60, max_num_seqs=8, enable_prefix_caching=seed % 2 == 0).start()
        processes = world.processes
        clients = [world.submit(world.random.choices(range(5), k=18), 20) for _ in range(3)]
        for _ in range(world.random.randrange(500)):
            world.advance()
        replace_controller(world, away_s)
        until(world, world.is_at_rest)
        assert world.processes == processes
        for client in clients:
            assert len(client.tokens) == 38 and world.computed[client.id] <= 37 + BLOCK_SIZE, seed


def test_an_unclaimed_lease_outlasts_the_step_that_writes_to_it():
    world = serving(1)
    client = world.submit([1, 2, 3], 30)
    until(world, lambda: len(client.tokens) > 10)
    world.processes["mixed-0.0"].busy_until = world.now + 1.5
    world.kill_controller()
    world.cancel(client)
    until(world, world.is_at_rest)
    assert not world.processes["cache-mixed"].ledger.leases


def test_a_worker_that_dies_while_the_controller_is_away_is_replaced_once():
    world = serving(1)
    client = world.submit([1, 2, 3], 30)
    until(world, lambda: len(client.tokens) > 10)
    world.harm(world.processes["mixed-0.0"], "killed")
    replace_controller(world, 5)
    until(world, world.is_at_rest)
    assert len(client.tokens) == 33 and world.state.replicas["mixed-0"].starts == 2


def test_budgets_and_what_was_given_up_outlast_the_controller():
    world = serving(2, max_restarts=2)
    for _ in range(3):
        kill(world, world.state.replicas["mixed-0"])
        replace_controller(world)
        until(world, lambda: not world.state.is_recovering and world.state.replicas["mixed-1"].phase is Phase.READY)
    assert world.state.replicas["mixed-0"].phase is Phase.GIVEN_UP


def test_a_restart_is_made_once_and_answered_whenever_the_controller_dies():
    for events in range(0, 120, 3):
        world = serving(2)
        world.ask(Restart, None)
        for _ in range(events):
            world.advance()
        replace_controller(world)
        until(world, world.is_at_rest)
        assert [replica.starts for replica in world.state.replicas.values()] == [2, 2]
        assert not world.hosts[""].front_ends["frontend-0"].changes


def test_a_request_that_crashes_controllers_is_failed_and_its_neighbour_goes_on():
    job, sent, heard = serving(1).submit([1]).job, [], []
    journals = Journals(sent.append)
    [poison], [other] = (journals.submit([job], lambda _, event: heard.append(event)) for _ in range(2))
    for job_id in (poison, other):
        journals.hear_event(JobEvent(job_id, Accepted()))
    for epoch in range(CRASHES_TO_FAIL):
        assert not any(isinstance(event, Failure) for event in heard)
        sent.clear()
        journals.recall(Recall(epoch, poison))
    assert heard[-1].status == 500
    assert [each.prompts[0].entries[0].job_id for each in sent if isinstance(each, Submit)] == [other]


def test_a_job_that_scores_its_prompt_does_not_skip_blocks_whose_scores_were_lost():
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "num_gpu_blocks_override": 60}
    world = World(0, nodes=[], data_parallel_size=1, **sizes).start()
    scoring = world.submit(world.random.choices(range(5), k=36), 1, sampling=Sampling(score_prompt=True))
    until(world, lambda: world.computed[scoring.id] > 2 * BLOCK_SIZE)
    urgent = world.submit([1, 2, 3], 30, priority=-1)
    until(world, lambda: len(urgent.tokens) > 5)
    before = world.computed[scoring.id]
    assert not scoring.done
    replace_controller(world)
    until(world, world.is_at_rest)
    assert world.computed[scoring.id] == before + 36
