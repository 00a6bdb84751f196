"""Sizing once workers have reported: shared cards, the length that fits, and the check before scaling."""

import pytest

from ipc.errors import Refused
from ipc.messages import Loaded
from launcher.control.capacity import Capacity
from launcher.control.effects import Effects
from launcher.control.memory_check import MemoryCheck
from launcher.control.pool_tasks import PoolTasks
from launcher.devices.cards import Card
from launcher.devices.inventory import assume_inventory
from launcher.planning.plan import HostSpec, lay_out
from launcher.protocol.control import FreeMemory
from launcher.settings.config import make_config
from launcher.settings.rules import CONTEXT_BYTES, resolve, resolve_for_model
from tests.decisions import Decisions
from tests.unit.test_plan import MIB, SHAPE

WEIGHTS, WORKING = 1000, 100  # MiB, as are all sizes here. A block takes one.
CONTEXT = CONTEXT_BYTES // MIB


class Bench:
    """A cluster's decisions about memory, with hosts of cards whose readings the test sets."""

    def __init__(self, ids, nodes=("",), longest=64_000, **settings):
        settings = {"device": "gpu", "use_cudagraph": False, "gpu_memory_utilization": 1} | settings
        config = resolve_for_model(resolve(make_config({"model": "m"} | settings)), None)
        config = config.model_copy(update={"max_model_len": config.max_model_len or longest})
        self.decisions = Decisions(config, dict.fromkeys(nodes, HostSpec(assume_inventory("gpu", ids, 0))))
        self.state, self.effects = self.decisions.state, Effects()
        self.tasks, self.memory = PoolTasks(self.state, self.effects), MemoryCheck(self.state)
        self.memory.note_replicas()
        self.free = {}

    def pass_time(self, now):
        self.state.now = now
        self.memory.note_replicas()

    def blocks(self, *workers, node=""):
        """Each worker is a role, a card, and what was free there before and after it loaded."""
        replicas = [
            (role, [Loaded(SHAPE, WORKING * MIB, "", after * MIB, before * MIB, f"gpu:{card}")])
            for role, card, before, after in workers
        ]
        (blocks,) = {task.device_blocks for task in self.tasks.make(self.state.models[0], node, replicas).values()}
        return blocks

    def check(self, **asked):
        cards = [Card(card, "", free and (9000 - free) * MIB, 9000 * MIB, 0) for card, free in self.free.items()]
        self.state.hosts[""].memory = FreeMemory(1 << 40, cards)
        self.memory.check(Capacity(self.state, self.effects, None).try_out(asked))


@pytest.mark.parametrize(
    ("ids", "layout", "wanted"),
    [
        ([0, 0, 1, 1], {"data_parallel_size": 2}, ["0", "1"]),
        ([0, 0, 1, 1], {"data_parallel_size": 2, "tensor_parallel_size": 2}, ["01", "01"]),
        ([0, 1, 2, 2], {"data_parallel_size": 2, "tensor_parallel_size": 2}, ["02", "12"]),
        ([1, 0, 0], {"prefill": 1, "decode": 1, "decode_tp": 2}, ["0", "10"]),
    ],
)
def test_replicas_share_cards_and_ranks_do_not(ids, layout, wanted):
    config = resolve(make_config({"model": "m", "device": "gpu"} | layout))
    plans = lay_out(config, {"": HostSpec(assume_inventory("gpu", ids, 0))})
    assert ["".join(device[-1] for device in plan.devices) for plan in plans] == wanted
    assert plans[0].places.isdisjoint(plans[1].places)


def test_a_shared_card_is_divided_alike_however_its_workers_come():
    half = (9000 - 2 * (CONTEXT + WEIGHTS + WORKING) - 2 * CONTEXT) // 2  # less two workers and two cache managers
    layout, alone, both = {"prefill": 1, "decode": 1}, 9000 - CONTEXT, 9000 - 2 * CONTEXT
    in_turn = ("prefill", 0, both, both - WEIGHTS), ("decode", 0, both - WEIGHTS, both - 2 * WEIGHTS)
    at_once = [(role, 0, both, both - 2 * WEIGHTS) for role in layout]
    assert Bench([0, 0], **layout).blocks(*in_turn) == Bench([0, 0], **layout).blocks(*at_once) == half

    apart = Bench([0, 0], **layout)
    assert apart.blocks(("prefill", 0, alone, alone - WEIGHTS)) == half
    apart.state.managers["cache-prefill"].pools["prefill-0"] = None
    left = both - WEIGHTS - half
    assert apart.blocks(("decode", 0, left, left - WEIGHTS)) == half


def test_the_smallest_pools_at_the_start_set_the_length_and_a_late_host_must_hold_it():
    bench = Bench([0], ["", "b", "c", "d"], data_parallel_size=4)
    for node, blocks, length in (("", 500, 500), ("b", 300, 300), ("c", 400, 300)):
        assert bench.blocks(("mixed", 0, 9000, blocks + WORKING + CONTEXT), node=node) == blocks
        assert bench.state.models[0].sizing.max_model_len == length * 64
    assert "chose for host b --max-model-len 19200: one request of 32000 tokens needs 500 blocks" in repr(
        bench.effects.take()
    )
    bench.state.has_served = True
    with pytest.raises(Refused, match=r"On host d: .* 19200 needs 300 blocks"):
        bench.blocks(("mixed", 0, 9000, 299 + WORKING + CONTEXT), node="d")


@pytest.mark.parametrize(
    ("given", "free", "cause"), [(6400, 99, "lower --max-model-len"), (None, 0, "free some memory")]
)
def test_a_given_length_is_kept_and_so_is_the_need_for_one_block(given, free, cause):
    with pytest.raises(Refused, match=cause):
        Bench([0], max_model_len=given).blocks(("mixed", 0, 9000, free + WORKING + CONTEXT))


@pytest.fixture
def split():
    """Three of four cards are in use. A replica takes 4000 MiB, with the block that its pool never leases."""
    bench = Bench([0, 1, 2, 3], prefill=1, decode=2, num_gpu_blocks_override=3999 - WEIGHTS - WORKING)
    bench.blocks(*[(role, card, 8000, 8000 - WEIGHTS) for card, role in enumerate(["prefill", "decode", "decode"])])
    bench.free = {"gpu:0": 10, "gpu:1": 10, "gpu:2": 10, "gpu:3": 3999}
    return bench


def test_scaling_onto_a_card_that_something_else_has_filled_is_refused(split):
    with pytest.raises(Refused, match=r"need 3\.9 GiB, but 3\.9 GiB of memory is free on gpu:3"):
        split.check(decode=3)
    for free in (4000, None):  # enough, and a card that gives no figure
        split.free["gpu:3"] = free
        split.check(decode=3)


def test_a_card_counts_as_free_of_a_replica_that_leaves_or_has_just_left(split):
    split.check(prefill=2, decode=1)
    split.state.counts["decode"] = 1
    del split.state.replicas["decode-1"]
    split.pass_time(2)
    split.check(prefill=2)
    split.pass_time(60)
    with pytest.raises(Refused, match="free on gpu:2"):
        split.check(prefill=2)
