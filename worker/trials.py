"""What `paddock check` tries on a device. Each raises with the cause, or says in a few words what it saw."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from ipc.child import die_with
from ipc.command import python_command
from ipc.group import SharedGroup, create_group
from ipc.memory import Handle
from worker.backend import Backend, open_backend, use_device
from worker.collectives import Collectives
from worker.ops.bfloat16 import widen
from worker.ops.interface import Geometry, Upload
from worker.ops.reference import AttentionCase
from worker.ops.upload import layer_caches, upload

GEOMETRY = Geometry(query_heads=8, kv_heads=2, head_dim=128, block_size=64, norm_epsilon=1e-6)
ALL_REDUCE_DEADLINE_S = 40.0
_REDUCED_FLOATS = 1 << 20


def attention(device: str) -> str:
    """A worker's own KV write and attention, for prefill and decode together, against numpy."""
    backend = _open_alone(device)
    layer = _Layer(backend, [range(70), range(700, 701), range(60, 69), range(1)], upload)
    return f"{backend.description}: within {layer.check(layer.run()):.1%} of numpy"


def graph_replay(device: str) -> str:
    """The graph is captured over buffers of zeros, as padding is, and only its replay sees the real step."""
    backend, inputs = _open_alone(device), []
    if (recorder := backend.recorder) is None:
        raise ValueError(f"{device} has no graphs")

    def upload_zeros(array: NDArray[Any]) -> Tensor:
        inputs.append((recorder.upload(np.zeros_like(array)), array))
        return inputs[-1][0]

    layer = _Layer(backend, [range(length, length + 1) for length in (0, 63, 64, 700)], upload_zeros)
    replay = recorder.capture(layer.run)
    for buffer, array in [*inputs, (layer.pool, layer.pool_before)]:
        recorder.overwrite(buffer, array)
    return f"replayed with new inputs: within {layer.check(replay()):.1%} of numpy"


def all_reduce(devices: list[str]) -> str:
    """One process for each device. They meet as a replica's ranks do."""
    group, deadline = create_group(len(devices)), time.monotonic() + ALL_REDUCE_DEADLINE_S
    handle = group.handle
    with ExitStack() as stack:
        ranks = []
        for rank, device in enumerate(devices):
            log = stack.enter_context(tempfile.TemporaryFile())
            numbers = map(str, (handle.pid, handle.fd, handle.inode, rank, len(devices)))
            command, guard = python_command(__name__, device, *numbers), partial(die_with, os.getpid())
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=guard))
            stack.callback(process.kill)
            ranks.append((device, process, log))
        while any(process.poll() != 0 for _, process, _ in ranks):
            for device, process, log in ranks:
                if process.poll():
                    log.seek(0)
                    ending = " ".join(log.read().decode(errors="replace").split())[-400:]
                    raise RuntimeError(f"the rank on {device} ended with status {process.returncode}: {ending}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the ranks did not finish within {ALL_REDUCE_DEADLINE_S:.0f} s")
            time.sleep(0.02)
    return f"{len(devices)} ranks summed {4 * _REDUCED_FLOATS >> 20} MiB exactly"


def _reduce_as_rank(device: str, pid: int, fd: int, inode: int, rank: int, size: int) -> None:
    group = SharedGroup(Handle(pid, fd, inode), rank, size, lambda: None)
    use_device(device)
    pattern = np.arange(_REDUCED_FLOATS, dtype=np.float32) % 1021
    values = upload(pattern + rank)
    Collectives(device, group).all_reduce(values)
    if (values.numpy() != size * pattern + sum(range(size))).any():
        raise ArithmeticError("the sum is wrong")
    group.barrier()  # Rank 0 holds the rendezvous.


def _open_alone(device: str) -> Backend:
    group = create_group(1)
    return open_backend(device, GEOMETRY, 1, SharedGroup(group.handle, 0, 1, lambda: None))


class _Layer:
    def __init__(self, backend: Backend, chunks: list[range], upload_input: Upload) -> None:
        self._backend, self._case = backend, AttentionCase(GEOMETRY, chunks)
        assert self._case.head_norms is not None
        self.pool_before = self._case.pool[None].view(np.uint8)
        self.pool = upload(self.pool_before)
        (self._cache,) = layer_caches(self.pool)
        self._paging = backend.ops.page(self._case.rows, upload_input)
        self._inputs = [upload_input(x) for x in (widen(self._case.qkv), self._case.head_norms, self._case.rotation)]

    def run(self) -> Tensor:
        ops, (qkv, head_norms, rotation) = self._backend.ops, self._inputs
        queries = ops.store_kv(qkv, head_norms, rotation, self._paging, self._cache)
        return ops.attend(queries, self._paging, self._cache)

    def check(self, attended: Tensor) -> float:
        self._backend.finish()
        return self._case.check(self.pool.numpy()[0].view(np.uint16), attended.astype("float32").numpy())


if __name__ == "__main__":
    _reduce_as_rank(sys.argv[1], *map(int, sys.argv[2:]))
    os._exit(0)  # as a worker ends: a collective library's own teardown may wait for ranks that have gone
