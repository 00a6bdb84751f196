"""Settings, the layout of workers, and the size of pools."""

import os

import pytest

from ipc.errors import Refused
from ipc.kv import KVShape
from launcher.devices.inventory import Inventory
from launcher.devices.machine import allowed_cores, free_memory, usable_cores
from launcher.planning.plan import HostSpec, lay_out
from launcher.planning.sizing import size_pools
from launcher.settings.config import make_config
from launcher.settings.config_file import read_config_file
from launcher.settings.rules import resolve

MIB = 1 << 20
SHAPE = KVShape(layers=16, total_heads=4, first_head=0, heads=4, head_bytes=128, layout="")  # 1 MiB for 64 tokens


def config(**settings):
    return resolve(make_config({"model": "m", "max_model_len": 640} | settings))


@pytest.mark.parametrize(
    "data",
    [
        b"max-num-seqs: 8\ndevice: cpu\ndevice_ids: 0,1\n",
        b"\xef\xbb\xbfMax_Num_Seqs: 8\r\nDEVICE: CPU\r\ndevice-ids: [0, 1]\r\nversion: 1\r\nrevision:\r\n",
        "max_num_seqs: '8'\ndevice: cpu\ndevice_ids: 0, 1".encode("utf-16"),
    ],
)
def test_a_config_file_as_people_save_it(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    assert config(**read_config_file(tmp_path / "c.yaml")) == config(max_num_seqs=8, device="cpu", device_ids=[0, 1])


def test_text_that_looks_like_a_number_stays_as_written(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: 012345\nrevision: 1.10\nport: 1_000\n")
    assert read_config_file(tmp_path / "c.yaml") == {"api_key": "012345", "revision": "1.10", "port": 1000}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"port: 1\nPort: 2\n", "sets port twice"),
        (b"port: 1\n\thost: a\n", "line 2"),
        (b"- port\n", "name: value"),
        (b"version: 2\n", "version 2"),
        (b"host: caf\xe9\n", "UTF-8"),
        (b"prefill: yes\n", "--prefill cannot be True"),
        (b"hang_timeout: .nan\n", "--hang-timeout"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, data, cause):
    (tmp_path / "c.yaml").write_bytes(data)
    with pytest.raises(Refused, match=cause):
        config(**read_config_file(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("cores", "wanted"),
    [(8, [[0, 1], [2, 3], [4, 5], [6, 7]]), (5, [[0], [1], [2], [3, 4]]), (2, [[0], [0], [1], [1]])],
)
def test_cores_are_split_evenly_or_shared(cores, wanted):
    settings, cores = config(data_parallel_size=2, tensor_parallel_size=2), list(range(cores))
    site = HostSpec(Inventory("cpu", [f"cpu:{index}" for index in range(8)], cores, {}, {}))
    assert [share for plan in lay_out(settings, {"": site}) for share in plan.cores] == wanted


@pytest.mark.parametrize(("quota", "wanted"), [(8, [2, 2, 2, 2]), (5, [1, 1, 1, 2]), (1, [1, 1, 1, 1])])
def test_a_quota_sets_the_threads_and_pins_nothing(quota, wanted):
    settings, cores = config(data_parallel_size=2, tensor_parallel_size=2), list(range(64))
    site = HostSpec(Inventory("cpu", [f"cpu:{index}" for index in range(8)], cores, {}, {}, quota=quota))
    plans = lay_out(settings, {"": site})
    assert [threads for plan in plans for threads in plan.threads] == wanted
    assert [share for plan in plans for share in plan.cores] == [cores] * 4


def test_under_a_quota_a_worker_stays_near_its_card():
    near = {"gpu:0": [0, 1], "gpu:1": list(range(32, 64))}
    site = HostSpec(Inventory("gpu", list(near), list(range(64)), near, {}, quota=8))
    (plan,) = lay_out(config(tensor_parallel_size=2), {"": site})
    assert (plan.cores, plan.threads) == (list(near.values()), [2, 4])


def test_pools_share_the_free_memory_and_stop_at_what_the_batch_can_use():
    def blocks(free_mib, **settings):
        return size_pools(
            config(gpu_memory_utilization=0.5, **settings), {"mixed": [SHAPE]}, free_mib * MIB
        ).device_blocks

    assert blocks(400) == 200
    assert blocks(400, data_parallel_size=2) == 100
    assert blocks(400, num_cpu_blocks=100) == 150
    assert blocks(400, max_num_seqs=3) == 30
    with pytest.raises(Refused, match=r"needs 10 blocks \(10.0 MiB\), but each pool has 9"):
        blocks(18)
    with pytest.raises(Refused, match=r"300\.0 MiB on the devices and 200\.0 MiB on the host, but 400\.0 MiB"):
        blocks(400, num_gpu_blocks_override=300, num_cpu_blocks=200)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        {
            "proc/self/cgroup": "2:memory:/hidden\n1:cpu,cpuacct:/hidden\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 500
    assert usable_cores(tmp_path) == 1
    assert allowed_cores(tmp_path) == sorted(os.sched_getaffinity(0))
