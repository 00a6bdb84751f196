"""Copies blocks between pools, on any devices and however each side divides the heads among its ranks."""

from collections.abc import Iterable, Iterator

from cache_manager.pools.interface import Pool, Span, backend_of


def copy_blocks(sources: list[Pool], targets: list[Pool], pairs: Iterable[tuple[int, int]]) -> None:
    """Copy each (from, to) pair of blocks, in the layers that both sides have. No pair may depend on another."""
    pairs = sorted(pairs)
    spans = [span for target in targets for share in _shares(sources, target) for span in _spans(*share, target, pairs)]
    card = next((pool.device for pool in (*targets, *sources) if pool.device != "cpu"), "cpu")
    backend_of(card).copy(spans)


def _shares(sources: list[Pool], target: Pool) -> Iterator[tuple[Pool, range]]:
    """Which source gives the target which heads. Ranks may overlap."""
    head, end = target.first_head, target.first_head + target.array.shape[3]
    for source in sources:
        stop = min(end, source.first_head + source.array.shape[3])
        if source.first_head <= head < stop:
            yield source, range(head, stop)
            head = stop
    if head != end:
        raise ValueError(f"no rank of the source holds KV head {head}")


def _spans(source: Pool, heads: range, target: Pool, pairs: list[tuple[int, int]]) -> list[Span]:
    first_layer = max(pool.first_layer for pool in (source, target))
    rows = 2 * (min(pool.first_layer + pool.array.shape[0] for pool in (source, target)) - first_layer)
    width = len(heads) * source.array.shape[4]
    from_offsets = _offsets(source, first_layer, heads.start, [block for block, _ in pairs])
    to_offsets = _offsets(target, first_layer, heads.start, [block for _, block in pairs])
    spans: list[Span] = []
    for start, to in zip(from_offsets, to_offsets, strict=True):
        last = spans[-1] if spans else None
        if last and start == last.source_offset + last.width and to == last.target_offset + last.width:
            spans[-1] = last._replace(width=last.width + width)  # The block follows the last one in both pools.
        else:
            spans.append(Span(source, start, target, to, width, rows))
    return spans


def _offsets(pool: Pool, layer: int, head: int, blocks: list[int]) -> list[int]:
    _, _, count, heads, tile_bytes = pool.array.shape
    if not all(0 <= block < count for block in blocks):
        raise IndexError(f"a pool of {count} blocks lacks one of {blocks}")
    start = 2 * (layer - pool.first_layer) * pool.pitch + (head - pool.first_head) * tile_bytes
    return [start + block * heads * tile_bytes for block in blocks]
