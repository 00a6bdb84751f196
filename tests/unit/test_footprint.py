"""What is known of a plan's memory before anything has loaded, and which starts that refuses."""

import pytest

from ipc.errors import Refused
from ipc.messages import Loaded
from launcher.devices.inventory import assume_inventory
from launcher.devices.machine import free_swap
from launcher.planning import room
from launcher.planning.footprint import Footprint
from launcher.planning.plan import OWN_NODE, HostSpec, count_workers, lay_out
from launcher.planning.room import NoRoom, check_joining_host, check_own_host, describe_lacks
from launcher.planning.sizing import GIB, kv_shapes, pool_room, size_pools
from launcher.settings.config import Config
from launcher.settings.rules import CONTEXT_BYTES, resolve, resolve_for_model
from tests.large_models import LLAMA_8B, VAST

WEIGHTS = 2 * 8_030_261_248 + 2 * 65 * 4096  # Llama 3 8B's parameters, of which the norms take four bytes
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def settings(device="cpu", **given):
    config = resolve_for_model(resolve(Config(model="m", device=device, **given)), None)
    config = config.model_copy(update={"max_model_len": config.max_model_len or 131072})
    return config, assume_inventory(device, config.device_ids, count_workers(config))


def footprint(device="cpu", free=1024 * GIB, card=None, **given):
    config, inventory = settings(device, **given)
    replicas = lay_out(config, {OWN_NODE: HostSpec(inventory)})
    return Footprint(config, LLAMA_8B, replicas, inventory, dict.fromkeys(inventory.devices, card), free)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_host_keeps_one_copy_for_each_number_of_ranks(device):
    assert footprint(device, data_parallel_size=3).host.weight_bytes == WEIGHTS
    assert footprint(device, prefill=1, decode=2).host.weight_bytes == WEIGHTS
    unequal = footprint(device, prefill=1, decode=1, decode_tp=2, swap_space=3, free=20 * GIB)
    assert unequal.host.weight_bytes == 2 * WEIGHTS + 4 * 65 * 4096, "each rank has all the norms"
    assert unequal.host.reserved_bytes == 6 * GIB
    assert "make --prefill-tp and --decode-tp equal" in describe_lacks(unequal)[0]


def test_on_the_cpu_a_length_is_lowered_to_what_the_weights_leave():
    free = WEIGHTS + 10 * GIB
    lowered = footprint(free=free, data_parallel_size=2)
    assert lowered.max_model_len == 4 * GIB // 2 // TOKEN_BYTES and describe_lacks(lowered) == []
    (lack,) = describe_lacks(footprint(free=free, data_parallel_size=2, max_model_len=20000))
    assert f"lower --max-model-len to {lowered.max_model_len} or less" in lack
    too_small = footprint(free=WEIGHTS - 1)
    assert too_small.shortened is None and "--max-model-len" not in describe_lacks(too_small)[0]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"num_gpu_blocks_override": 500},
        {"device_ids": "0,0", "prefill": 1, "decode": 1},
        {"device_ids": "0,0,0", "data_parallel_size": 2},
    ],
)
def test_a_card_needs_just_what_the_pools_are_sized_by_after_a_load(given):
    def start_on(size):
        plan = footprint("gpu", card=size, max_model_len=4096, **given)
        config, workers, shape = plan.config, len(plan.workers["gpu:0"]), plan.spec.kv_shape(0, 1)
        before = size - workers * CONTEXT_BYTES
        loaded = [Loaded(shape, 0, "", before - workers * WEIGHTS, before, "gpu:0")] * workers
        left = pool_room(config, loaded, plan.inventory.slots("gpu:0"), 0)
        try:
            size_pools(config, kv_shapes(config, plan.spec), 0, [(shape, left)])
        except Refused:
            return plan.fits(plan.cards["gpu:0"]), False
        return plan.fits(plan.cards["gpu:0"]), True

    plan = footprint("gpu", max_model_len=4096, **given)
    needed = plan.needed_bytes(plan.cards["gpu:0"])
    assert (start_on(needed - 16), start_on(needed + 16)) == ((False, False), (True, True))


def test_a_start_is_refused_on_a_card_only_if_its_size_is_known(monkeypatch):
    config, inventory = settings("gpu")
    monkeypatch.setattr(room, "host_room", lambda _: 64 * GIB)
    for sizes in ({}, {"gpu:0": 24 * GIB}):  # The second only lowers the length.
        monkeypatch.setattr(room, "card_sizes", lambda _, sizes=sizes: sizes)
        check_own_host(inventory, config, LLAMA_8B)
    monkeypatch.setattr(room, "card_sizes", lambda _: {"gpu:0": 16 * GIB})
    with pytest.raises(NoRoom, match=r"gpu:0 has 16\.0 GiB.* 15\.0 GiB for the weights: give each replica more ranks"):
        check_own_host(inventory, config, LLAMA_8B)


def test_a_host_that_may_get_no_replica_is_not_refused(caplog):
    config, inventory = settings(listen="127.0.0.1:0", device_ids="none")
    check_own_host(inventory, config, VAST)
    assert caplog.text == ""
    config, inventory = settings(listen="127.0.0.1:0", nnodes=2)
    check_own_host(inventory, config, VAST)
    assert "this host has no room for a replica" in caplog.text


def test_a_joining_host_needs_room_for_one_replica_of_a_role_that_it_takes(monkeypatch):
    config, inventory = settings("gpu", prefill=2, decode=2, decode_tp=2)
    monkeypatch.setattr(room, "host_room", lambda _: 16 * GIB)
    monkeypatch.setattr(room, "card_sizes", lambda _: dict.fromkeys(inventory.devices, 12 * GIB))
    for role in (None, "decode"):
        check_joining_host(HostSpec(inventory, role), config, LLAMA_8B)
    with pytest.raises(NoRoom, match="gpu:0 has 12"):
        check_joining_host(HostSpec(inventory, "prefill"), config, LLAMA_8B)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"memory.swap.max": 500, "memory.swap.current": 200}),
        (
            "3:memory:/",
            {"memory/memory.memsw.limit_in_bytes": 1500, "memory/memory.memsw.usage_in_bytes": 900}
            | {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 700},
        ),
    ],
)
def test_a_container_limits_the_swap(tmp_path, monkeypatch, group, files):
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"free": GIB}))
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {"proc/self/cgroup": group}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert free_swap(tmp_path) == 300
