from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from cache_manager.grants import Grants
from cache_manager.keys import chain, digest
from ipc.codec import decode, encode
from ipc.group import SharedGroup, create_group
from ipc.leases import Progress, Report
from ipc.mapping import map_handle
from ipc.memory import Handle, Memfd
from ipc.messages import ClaimRefused, Grant, PoolClaim, Pools
from ipc.sampling import Token


def test_messages_round_trip_and_nothing_else_is_sent():
    report = Report([Progress(lease, 5, [7], Token(3, -0.1, [3], [-0.1]), False) for lease in range(2000)])
    assert decode(encode(report)) == report
    with pytest.raises(TypeError, match="not a message"):
        encode(Grants())


def test_a_handle_to_another_file_is_refused():
    memfd = Memfd("test", 8)
    with pytest.raises(FileNotFoundError):
        map_handle(Handle(memfd.handle.pid, memfd.fd, memfd.handle.inode + 1))


@pytest.mark.parametrize("length", [0, 5, 600_000])
def test_ranks_exchange_arrays_of_any_length(length):
    memfd = create_group(3)
    values = np.random.default_rng(0).standard_normal((3, length), np.float32)

    def run(rank):
        group, total = SharedGroup(memfd.handle, rank, 3, lambda: None), values[rank].copy()
        group.all_reduce(total)
        return total, group.gather(values[rank]), group.broadcast(np.arange(length * (rank == 0), dtype=np.int32) - 3)

    with ThreadPoolExecutor(3) as pool:
        for rank, (total, gathered, plan) in enumerate(pool.map(run, range(3))):
            assert np.array_equal(total, values[0] + values[1] + values[2])
            assert np.array_equal(gathered, values if rank == 0 else [])
            assert np.array_equal(plan, np.arange(length) - 3)


def test_a_pool_is_granted_to_one_live_worker():
    grants, pools, claim = Grants(), Pools("mixed-0", [], [Handle(1, 2, 3)]), PoolClaim("mixed-0", 0)
    grants.offer(pools)
    assert grants.claim(7, claim) == grants.claim(7, claim) == Grant(Handle(1, 2, 3))
    assert isinstance(grants.claim(8, claim), ClaimRefused)
    grants.offer(pools)  # A new controller has adopted 7.
    assert isinstance(grants.claim(8, claim), ClaimRefused)
    grants.offer(replace(pools, attempt=pools.attempt + 1))  # The launcher has reaped 7.
    assert grants.claim(8, claim) == Grant(Handle(1, 2, 3))
    grants.withdraw("mixed-0")
    assert isinstance(grants.claim(8, claim), ClaimRefused) and grants.leader("mixed-0") is None


def test_keys_stay_as_stored_blocks_know_them():
    assert [key.hex() for key in chain(digest(b"model", b"salt"), list(range(5)), 2)] == [
        "efb649aad3e96054aedd7f0945638f4f",
        "29bcb372767dc39d0d587f2b0f74bafd",
    ]
