"""Graphs without a card: `--runner tests.cluster.replayer:ReplayingRunner` is the real runner, with graphs on.

As a device's graph does, a replay repeats the recorded ops on the recorded buffers and runs none of the model's Python.
Unlike one, it fails if a buffer has moved or changed shape.
"""

import logging
from dataclasses import fields, is_dataclass, replace
from functools import partial

from paddle import Tensor

from worker.backend import open_backend
from worker.ops.upload import overwrite, upload
from worker.paddle_runner import PaddleRunner

log = logging.getLogger(__name__)


class BufferChanged(AssertionError):
    pass


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value) or isinstance(value, list | tuple):
        for part in [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else value:
            yield from tensors_in(part)


def signature(tensor):
    return tensor.data_ptr(), tuple(tensor.shape), tensor.dtype


class StrictRecorder:
    """It also stands in for the op set, to hear the calls."""

    overwrite = staticmethod(overwrite)

    def __init__(self, backend):
        self._ops, self._calls, self._uploads = backend.ops, None, []
        self.backend = replace(backend, ops=self, all_reduce=self._recorded(backend.all_reduce), recorder=self)
        if backend.make_sampler:
            self.backend = replace(self.backend, make_sampler=partial(self._make_sampler, backend.make_sampler))
        self.replayed = []  # each replay's number of rows

    def __getattr__(self, name):
        return self._recorded(getattr(self._ops, name))

    def upload(self, array):
        self._uploads.append(upload(array))
        return self._uploads[-1]

    def capture(self, run):
        calls = self._calls = []
        result = run()
        self._calls = None
        buffers, self._uploads, made = self._uploads, [], set()
        for _, arguments, outcome in calls:  # The rest of what the ops read: the weights and the pool.
            buffers += [tensor for tensor in tensors_in(arguments) if id(tensor) not in made]
            made.add(id(outcome))
        captured = [signature(buffer) for buffer in buffers]

        def replay():
            for buffer, expected in zip(buffers, captured, strict=True):
                if signature(buffer) != expected:
                    raise BufferChanged(f"a buffer that was captured as {expected} is now {signature(buffer)}")
            fresh = {}  # Intermediate results are the graph's own.
            for function, arguments, outcome in calls:
                fresh[id(outcome)] = function(*(fresh.get(id(a), a) if isinstance(a, Tensor) else a for a in arguments))
            if result.shape[0] not in self.replayed:
                log.info("replayed a graph of %d rows", result.shape[0])
            self.replayed.append(result.shape[0])
            return fresh[id(result)]

        return replay

    def _make_sampler(self, make, *sizes):
        sampler = make(*sizes)
        sampler.fill_in, sampler.draw = self._recorded(sampler.fill_in), self._recorded(sampler.draw)
        return sampler

    def _recorded(self, function):
        def call(*arguments, **options):
            calls, self._calls = self._calls, None  # A replay of this call makes the calls within it.
            outcome, self._calls = function(*arguments, **options), calls
            if self._calls is not None:
                assert not options
                self._calls.append((function, arguments, outcome))
            return outcome

        return call


class ReplayingRunner(PaddleRunner):
    def __init__(self, context, open_backend=open_backend):
        def open_recorded(*arguments):
            self.recorder = StrictRecorder(open_backend(*arguments))
            return self.recorder.backend

        super().__init__(replace(context, use_cudagraph=True), open_recorded)
