"""Whose prompts a step computes, when it cannot compute them all."""

from collections import Counter
from collections.abc import Iterator

from worker.sequence import Chunk


def by_tenant(prompts: list[Chunk]) -> Iterator[tuple[list[Chunk], float]]:
    """Each tenant's prompts, and the fraction that it may use of the tokens that are left when its turn comes.

    The tenants with the least work for their weight come first, so that what they leave goes to the others.
    """
    tenants: dict[str, list[Chunk]] = {}
    for chunk in prompts:
        tenants.setdefault(chunk.sequence.placed.owner.tenant, []).append(chunk)
    groups = sorted(tenants.values(), key=lambda gaps: sum(each.end - each.start for each in gaps) / _weight(gaps))
    weights = list(map(_weight, groups))
    for index, gaps in enumerate(groups):
        yield gaps, weights[index] / sum(weights[index:])


def in_turn(gaps: list[Chunk], tokens: int) -> list[Chunk]:
    """Order one tenant's prompts by priority, and then take one choice of each request in turn.

    Short prompts of the first turn go ahead of long ones, as long as together they need at most half of `tokens`.
    """
    if len(gaps) == 1:
        return gaps
    seen, turns = Counter[int](), {}
    for chunk in gaps:
        owner = chunk.sequence.placed.owner
        turns[chunk] = owner.priority, seen[owner.request]
        seen[owner.request] += 1
    first, room, short, others = min(turns.values()), tokens // 2, list[Chunk](), list[Chunk]()
    for chunk in sorted(gaps, key=turns.__getitem__):
        if turns[chunk] == first and chunk.end - chunk.start <= room:
            room -= chunk.end - chunk.start
            short.append(chunk)
        else:
            others.append(chunk)
    return short + others


def _weight(gaps: list[Chunk]) -> float:
    return gaps[-1].sequence.placed.owner.weight
