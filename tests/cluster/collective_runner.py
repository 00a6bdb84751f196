"""The real runner as on cards: graphs, and ranks that reduce through `paddle.distributed`, here with gloo."""

from dataclasses import replace
from functools import partial

from tests.cluster.replayer import ReplayingRunner
from tests.cluster.runners import Gated, control
from worker.backend import open_backend
from worker.collectives import Collectives


def open_with_collectives(device, geometry, threads, group):
    backend, collectives = open_backend(device, geometry, threads, group), Collectives(device, group)

    def finish():
        backend.finish()
        if group.rank == 1 and control("device_error").exists():
            control("device_error").unlink()
            raise OSError("(External) CUDA error(700), an illegal memory access was encountered.")

    return replace(backend, all_reduce=lambda x: backend.ops.then(partial(collectives.all_reduce, x)), finish=finish)


class _Runner(ReplayingRunner):
    def __init__(self, context):
        super().__init__(context, open_with_collectives)


class CollectiveRunner(Gated, _Runner):
    pass
