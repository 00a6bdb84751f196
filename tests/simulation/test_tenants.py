"""Sharing, with time counted in steps."""

from collections import Counter

import pytest

from launcher.protocol.events import Poll
from launcher.protocol.tenants import Tenant
from tests.simulation.processes import BLOCK_SIZE, Worker
from tests.simulation.world import FIRST, MAX_LEN, World

A, B = Tenant("a", shares_cache=False, has_rivals=True), Tenant("b", shares_cache=False, has_rivals=True)
SHARING = [Tenant("key-1", has_rivals=True), Tenant("key-2", has_rivals=True)]
CHAT = [1, 2, 3, 4, 0, 1]
ROOMY = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 200, "num_cpu_blocks": 0}


class Stepped(World):
    """All workers step at once, and messages take no time. A worker begins a step before its last report is heard."""

    def __init__(self, nodes=(), **settings):
        layout = {} if "prefill" in settings else {"data_parallel_size": 1}
        fixed = {"tensor_parallel_size": 1, "enable_prefix_caching": True, "min_remote_prefill_tokens": 0}
        super().__init__(0, nodes=list(nodes), **layout | fixed | ROOMY | settings)
        self.config = self.config.model_copy(update={"kvcache_storage_backend": None})
        self.start_controller()
        self.start()
        while not self.is_at_rest():
            self.advance()

    def pass_messages(self):
        steps = (Worker.begin_step, Worker.finish_step)
        while actions := [each for each in self.actions() if getattr(each, "__func__", None) not in steps]:
            actions[0]()

    def step(self, count=1):
        for _ in range(count):
            self.pass_messages()
            for worker in [each for each in self.processes.values() if isinstance(each, Worker)]:
                if worker.step:
                    worker.finish_step()
                while worker.inbox or worker.from_manager:
                    worker.obey((worker.inbox or worker.from_manager).popleft())
                if worker.plan.role != "prefill":
                    assert len(worker.scheduler.sequences) <= self.config.max_num_seqs
                if worker.window.is_open:
                    worker.begin_step()
            self.pass_messages()

    def steps_until(self, condition, most=2000):
        for count in range(most):
            if condition():
                return count
            self.step()
            if count % 8 == 7:
                self.tick()
        raise AssertionError("it never happened")

    def steps_to_answer(self, prompt=CHAT, **terms):
        client = self.submit(prompt, 4, **terms)
        return self.steps_until(lambda: answered(client))

    def finish(self):
        self.steps_until(lambda: all(client.done for client in self.clients.values()))


def answered(client):
    return len(client.tokens) - len(client.job.prompt)


def distinct(index, length):
    return [index // 5**place % 5 for place in range(4)] + [2] * (length - 4)


def many_answers(world, tenant):
    for index in range(24):
        world.submit(distinct(index, 5), MAX_LEN - 5, tenant=tenant)


def many_choices(world, tenant):
    world.submit_choices(128, CHAT[:5], MAX_LEN - 5, tenant=tenant)


def many_long_choices(world, tenant):
    world.submit_choices(128, distinct(7, 37), 3, tenant=tenant)


def many_prompts(world, tenant):
    """The last begins as the chat does."""
    for prompt in [*(distinct(index, 36) for index in range(12)), CHAT + [2] * 30]:
        world.submit(prompt, 4, tenant=tenant)


@pytest.mark.parametrize(
    ("flood", "tenants", "settings"),
    [
        (many_answers, (A, B), {}),
        (many_answers, (A, B), {"max_num_seqs": 1}),
        (many_answers, (Tenant("a", 1000.0), Tenant("b", 0.001)), {}),
        (many_answers, (A, B), {"data_parallel_size": 2}),
        (many_answers, (A, B), {"max_num_seqs": 12, "num_gpu_blocks_override": 16}),
        (many_answers, (A, B), {"max_num_seqs": 32, "max_num_batched_tokens": 48, "num_gpu_blocks_override": 20}),
        (many_answers, (A, B), {"prefill": 1, "decode": 1}),
        (many_prompts, (A, B), {}),
        (many_prompts, SHARING, {"max_num_seqs": 16}),
        (many_prompts, (A, B), {"prefill": 1, "decode": 1, "num_gpu_blocks_override": 30}),
        (many_long_choices, (Tenant(), Tenant()), {}),
        (many_choices, (Tenant(), Tenant()), {}),
        (many_choices, (Tenant(), Tenant()), {"max_num_seqs": 1}),
        (many_choices, (Tenant(), Tenant()), {"max_num_seqs": 12, "num_gpu_blocks_override": 16}),
    ],
)
def test_a_short_chat_waits_three_steps_more_at_most(flood, tenants, settings):
    idle = Stepped(**settings).steps_to_answer(tenant=tenants[1])
    for head_start in (1, 6, 11):
        world = Stepped(**settings)
        flood(world, tenants[0])
        world.step(head_start)
        assert world.steps_to_answer(tenant=tenants[1]) <= idle + 3


@pytest.mark.parametrize("settings", [{}, {"enable_prefix_caching": False}, {"data_parallel_size": 3, "nodes": "bc"}])
def test_a_request_that_gives_way_computes_nothing_again(settings):
    world = Stepped(**settings)
    flood = [world.submit(distinct(index, 9), 31, tenant=A) for index in range(4 * len(world.state.replicas))]
    world.step(15)
    world.steps_to_answer(tenant=B)
    world.finish()
    again = [world.computed[client.id] - (MAX_LEN - 1) for client in flood]
    assert world.seen["gave a slot to a tenant"] == world.seen["kept a partly filled block"] == 1 and sum(again) == 0


@pytest.mark.parametrize(
    ("weight", "settings"),
    [
        (1.0, {"max_num_seqs": 3}),
        (3.0, {"max_num_seqs": 1}),
        (3.0, {}),
        (3.0, {"max_num_seqs": 48, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 60}),
    ],
)
def test_tenants_get_tokens_by_their_weights_however_much_they_ask(weight, settings):
    """Where the pool is what limits them, they share its blocks, so there their answers are equally long."""
    world, heavy = Stepped(**settings), Tenant("b", weight)
    for index in range(60):
        world.submit(distinct(index, 4), 36, tenant=A)
    world.step(60)  # What it takes while it is alone is not held against it.
    clients = list(world.clients.values())
    before = sum(map(answered, clients))
    length = 36 if "num_gpu_blocks_override" in settings else 18
    theirs = [world.submit(distinct(index, 4), length, tenant=heavy) for index in range(70)]
    world.steps_until(lambda: sum(map(answered, theirs)) > 700)
    assert sum(map(answered, theirs)) / (sum(map(answered, clients)) - before) == pytest.approx(weight, rel=0.25)


@pytest.mark.parametrize("settings", [{"max_num_seqs": 1}, {"num_gpu_blocks_override": MAX_LEN // BLOCK_SIZE}])
def test_a_request_gains_a_block_before_it_gives_way_again(settings):
    world = Stepped(**settings)
    long = world.submit([3] * 29, 11, tenant=A)
    world.steps_until(lambda: answered(long))
    for _ in range(5):
        chat = world.submit([1] * 9, 2, tenant=B)
        world.steps_until(lambda each=chat: each.done)
    world.finish()
    world.post(FIRST, Poll(1))
    world.step()
    assert 2 <= world.counts["preemptions"] <= 3


def test_priority_orders_a_tenants_own_requests_and_no_others():
    world = Stepped(max_num_seqs=1)
    clients = {
        priority: world.submit(distinct(priority + 9, 5), 6, tenant=A, priority=priority) for priority in (5, 0, 7, -3)
    }
    order = {}
    world.steps_until(
        lambda: order.update({key: None for key, each in clients.items() if each.done}) or len(order) == 4
    )
    assert list(order) == [-3, 0, 5, 7]
    world.submit(distinct(1, 5), 35, tenant=A, priority=-100)
    world.step(3)
    assert world.steps_to_answer(tenant=B, priority=100) <= 5


def test_single_requests_of_one_tenant_run_in_order_and_none_gives_way():
    world = Stepped(max_num_seqs=2)
    clients = [world.submit(distinct(index, 5), 9) for index in range(8)]
    for client in clients[::2]:
        world.steps_until(lambda each=client: answered(each))
        assert not any(map(answered, clients[clients.index(client) + 2 :]))
    assert not any(count for name, count in world.seen.items() if name.startswith("gave"))


def test_a_limit_holds_over_front_ends_and_controllers_and_refuses_nothing_that_was_accepted():
    world, limited = Stepped(nodes="b"), Tenant("a", max_concurrency=2)
    near, far = world.hosts[""].front_ends["frontend-0"], world.hosts["b"].front_ends["frontend-1"]
    accepted = [world.submit(CHAT, 34, front_end=far, tenant=limited) for _ in range(2)]
    world.step(3)
    refused = [world.submit(CHAT, front_end=near, tenant=limited)]
    other = world.submit(CHAT, front_end=near, tenant=B)
    world.step(3)
    world.kill_controller()
    refused.append(world.submit(CHAT, front_end=near, tenant=limited))  # It is heard before the far front end.
    world.finish()
    assert [each.refusal for each in refused] == ["tenant_limit"] * 2
    assert [answered(each) for each in (*accepted, other)] == [34, 34, 3]
    assert world.steps_to_answer(tenant=limited)


@pytest.mark.parametrize(("settings", "n", "fit"), [({"max_concurrency": 8}, 1, 6), ({}, 1024, 3)])
def test_no_tenant_fills_the_queue_for_the_rest(settings, n, fit):
    world = Stepped(**settings)
    flood = [world.submit_choices(n, CHAT, 30, tenant=A)[0] for _ in range(fit + 2)]
    world.step()
    assert Counter(each.refusal for each in flood) == {None: fit, "tenant_limit": 2}
    assert world.steps_to_answer(tenant=B) <= 5


def test_max_concurrency_counts_requests_and_not_choices():
    world = Stepped(max_concurrency=3)
    clients = [world.submit_choices(5, CHAT)[-1] for _ in range(4)]
    world.finish()
    assert [each.refusal for each in clients] == [None, None, None, "queue_full"]


def test_max_waiting_time_turns_away_only_what_has_not_begun():
    world = Stepped(max_num_seqs=1, max_waiting_time=0.5)
    running, late = world.submit(CHAT, 34), world.submit(CHAT)
    world.steps_until(lambda: late.done)
    assert late.refusal == "queue_timeout" and not running.done
    world.finish()
    choices = world.submit_choices(3, CHAT, 34)
    world.finish()
    assert [answered(each) for each in (running, *choices)] == [34] * 4
