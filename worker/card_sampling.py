"""What the runner asks of a sampler whose logits stay on a card, and how the ranks' shares of them are joined."""

from collections.abc import Callable
from typing import Protocol

import paddle
from paddle import Tensor

from worker.draws import Draws
from worker.stepping import Finish


class CardSampler(Protocol):
    """In each step, every rank calls these in this order. A graph may replay what `fill_in` and `draw` launch."""

    overlaps: bool  # as `Stepper.overlaps`
    working_bytes: int  # the most that a step needs, beside the logits and what the sampler holds from its start

    def begin(self, draws: Draws | None) -> None:
        """Without draws, nothing is drawn."""

    def fill_in(self, tokens: Tensor, first_token: int) -> None:
        """Put in the last step's tokens where they are awaited. The tensor holds each token less `first_token`."""

    def draw(self, share: Tensor, join: Callable[[Tensor], Tensor], all_reduce: Callable[[Tensor], None]) -> None:
        """Not called if no row wants logits. `join` turns this rank's share of the logits into whole rows.

        `join` keeps the dtype that it is given. Rows past those of the draws are padding.
        """

    def end(self) -> Finish: ...


def join_shares(own: range, vocab_size: int, all_reduce: Callable[[Tensor], None], share: Tensor) -> Tensor:
    """Each rank has zeros for the others' tokens. So the sum is exact, and shares need not be of one width."""
    if len(own) == vocab_size:
        return share
    before, after = (
        [paddle.zeros([share.shape[0], width], share.dtype)] if width else []
        for width in (own.start, vocab_size - own.stop)
    )
    whole: Tensor = paddle.concat([*before, share, *after], 1)
    all_reduce(whole)
    return whole
