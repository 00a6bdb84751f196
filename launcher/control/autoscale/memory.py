"""What the autoscaler has learnt and decided. It is in the record, so a new controller goes on from there."""

from dataclasses import field

from ipc.codec import message


@message
class Move:
    at: float
    before: dict[str, int]  # replicas, by role
    after: dict[str, int]
    devices: int  # that it had to divide. Replicas of unequal sizes may leave some over, which the next move may use.
    reversals: int  # moves in a row, up to this one, that soon took back the one before
    reason: str
    took_s: float | None = None  # None until it has ended

    @property
    def direction(self) -> int:
        return direction(self.before, self.after)


@message
class Learnt:
    move_s: float | None = None  # what a move is expected to take
    last_move: Move | None = None
    shortest_step_s: dict[str, float] = field(default_factory=dict)  # by replica, since it started


def direction(before: dict[str, int], after: dict[str, int]) -> int:
    """1 towards prefill, and -1 towards decode."""
    return 1 if after["prefill"] > before["prefill"] or after["decode"] < before["decode"] else -1
