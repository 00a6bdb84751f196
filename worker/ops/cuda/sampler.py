"""The sampler of a GPU. Its launches name only buffers that never move, so a graph captures them."""

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from worker.draws import Drawn, Draws
from worker.ops.cuda import sampling
from worker.ops.cuda.sampling import Buffers, SamplingKernels
from worker.ops.cuda.transfers import Transfers
from worker.stepping import Finish

_NO_REQUEST = np.zeros(sampling.REQUEST_BYTES, np.uint8)


class CudaSampler:
    overlaps = True

    def __init__(self, kernels: SamplingKernels, transfers: Transfers, most_rows: int, vocab_size: int) -> None:
        self._kernels, self._transfers, self._most_rows = kernels, transfers, most_rows
        self.working_bytes = most_rows * vocab_size // 8  # for the masks
        sizes = sampling.buffer_sizes(most_rows, vocab_size)
        self._tensors = {name: paddle.empty([size // 4], "int32") for name, size in sizes._asdict().items()}
        self._at = Buffers(*(tensor.data_ptr() for tensor in self._tensors.values()))
        self._draws: Draws | None = None
        self._joined: Tensor | None = None
        transfers.send(self._at.request, _NO_REQUEST)  # The graphs are captured with that.
        transfers.finish()

    def begin(self, draws: Draws | None) -> None:
        self._draws = draws
        if draws is None:
            self._transfers.send(self._at.request, _NO_REQUEST)
            return
        if len(draws.rows) > self._most_rows:
            raise ValueError(f"a step may sample {self._most_rows} rows, and not {len(draws.rows)}")
        joined = sampling.join_draws(draws)
        # The last step may still run, but whatever reuses its tensor's memory comes later on the same stream.
        self._joined = paddle.empty([len(joined)], "uint8")
        self._transfers.send(self._joined.data_ptr(), joined)
        self._transfers.send(self._at.request, sampling.describe(draws, self._joined.data_ptr()))

    def fill_in(self, tokens: Tensor, first_token: int) -> None:
        self._kernels.fill_in(self._at, tokens.data_ptr(), tokens.shape[0], first_token)

    def draw(self, share: Tensor, join: Callable[[Tensor], Tensor], all_reduce: Callable[[Tensor], None]) -> None:
        logits = join(share.astype("bfloat16"))
        self._kernels.sample(self._at, self._most_rows, logits.data_ptr(), *logits.shape)
        all_reduce(self._tensors["ids"])  # Those of a rank without draws are 0.

    def end(self) -> Finish:
        if (draws := self._draws) is None:
            return self._transfers.end_step()
        ids = self._transfers.fetch(self._at.ids, 4 * len(draws.rows))
        report = self._transfers.fetch(self._at.report, sampling.report_bytes(draws))
        wait = self._transfers.end_step()

        def finish() -> Drawn:
            wait()
            return sampling.read_drawn(draws, ids, report)

        return finish
