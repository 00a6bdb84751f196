import torch


class CUDAGraph:
    def __init__(self, place, mode="thread_local", pool_id=None):
        self._graph, self._mode, self._pool = torch.cuda.CUDAGraph(), mode, pool_id

    def capture_begin(self):
        self._graph.capture_begin(self._pool, capture_error_mode=self._mode)

    def capture_end(self):
        self._graph.capture_end()

    def replay(self):
        self._graph.replay()
