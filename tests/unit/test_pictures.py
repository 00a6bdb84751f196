"""The scheduler's budget for pictures, and what a step tells the runner of them."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from ipc.leases import Grown, Place, Withdraw
from ipc.pictures import Picture, Pixels, WantPixels
from ipc.sampling import Sampling, Token
from worker.batch import grid_positions, pack, unpack
from worker.embedding_cache import EmbeddingCache
from worker.scheduler import MAX_HELD_PICTURES, Scheduler

BLOCK_SIZE = 16


def place(lease, length, spans=(), computed=0, blocks=None, **sampling):
    pictures = [Picture(b"%d %d" % (lease, start), start, end, 1, 1, 0) for start, end in spans]
    blocks = list(range(1, length // BLOCK_SIZE + 2)) if blocks is None else blocks
    return Place(
        lease, [lease] * length, length, length + 3, [], Sampling(**sampling), blocks, computed, False, pictures
    )


def random_place(lease, rng):
    spans, length = [], rng.randrange(3)
    for _ in range(rng.choice([0, 1, 2, 7])):
        spans.append((length, length + rng.randint(1, 40)))
        length = spans[-1][1] + rng.randrange(3)
    length += rng.randint(1, 9)
    return place(lease, length, spans, rng.choice([0, rng.randrange(length)]), list(range(1, length // BLOCK_SIZE + 3)))


@pytest.mark.parametrize("seed", range(40))
def test_each_row_gets_its_embedding_from_one_encoding_within_the_budget(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(BLOCK_SIZE, rng.randint(1, 8), rng.choice([3, 16, 100]))
    places = {lease: random_place(lease, rng) for lease in range(1, 13)}
    arriving, in_flight, encoded, withdrawn = list(places.values()), [], Counter(), set()
    for _ in range(5000):
        if arriving and rng.random() < 0.5:
            scheduler.handle(arriving.pop(0))
        if in_flight and rng.random() < 0.4:
            want = in_flight.pop(0)
            scheduler.handle(Pixels(want.lease, want.picture, b"%d" % want.picture))
        if scheduler.sequences and rng.random() < 0.01:
            withdrawn.add(lease := rng.choice(list(scheduler.sequences)))
            scheduler.handle(Withdraw(lease))
        in_flight += scheduler.ask_for_pixels()
        assert sum(len(sequence.held) for sequence in scheduler.sequences.values()) <= MAX_HELD_PICTURES
        if encoding := scheduler.next_to_encode():
            sequence, held = encoding
            assert held.picture == sequence.placed.pictures[int(held.pixels)]
            encoded[sequence.placed.lease, held.picture.start] += 1
            rows = [[sequence.placed.lease, position] for position in range(held.picture.start, held.picture.end)]
            scheduler.encoded(held, np.array(rows, np.float32))
        if chunks := scheduler.plan():
            batch = unpack(pack(chunks))
            rows = np.stack([batch.tokens, batch.positions], axis=1)
            wanted = [
                i for i, (lease, at) in enumerate(rows) if any(p.start <= at < p.end for p in places[lease].pictures)
            ]
            if wanted:
                assert batch.embedded_rows.tolist() == wanted and (batch.embeddings == rows[wanted]).all()
            else:
                assert batch.embedded_rows is batch.embeddings is None
            for chunk in chunks:
                scheduler.complete(chunk, [Token(chunk.sequence.placed.lease)] * chunk.samples)
        if not (arriving or scheduler.sequences):
            break
    assert not scheduler.sequences, "a deadlock"
    for lease in places.keys() - withdrawn:
        for picture in places[lease].pictures:
            assert encoded[lease, picture.start] == (picture.end > places[lease].computed)


def test_the_oldest_sequence_is_served_first_unless_it_lacks_blocks():
    scheduler, spans = Scheduler(BLOCK_SIZE, 8, 100), [(20, 21), (21, 22), (22, 23)]
    for each in (place(1, 30, spans, blocks=[1]), place(2, 30, spans), place(3, 30, spans)):
        scheduler.handle(each)
    assert scheduler.ask_for_pixels() == [WantPixels(2, 0), WantPixels(2, 1), WantPixels(2, 2), WantPixels(3, 0)]
    scheduler.handle(Grown(1, [2]))
    scheduler.handle(Withdraw(2))
    assert scheduler.ask_for_pixels() == [WantPixels(1, 0), WantPixels(1, 1), WantPixels(1, 2)]


@pytest.mark.parametrize(("computed", "rows"), [(32, range(29, 37)), (35, range(32, 37)), (16, None)])
def test_a_hit_that_ends_in_a_pictures_last_block_needs_no_encoding(computed, rows):
    scheduler, first = Scheduler(BLOCK_SIZE, 8, 100), place(1, 45, [(3, 40)])
    scheduler.handle(first)
    scheduler.ask_for_pixels()
    scheduler.handle(Pixels(1, 0, b"rgb"))
    scheduler.encoded(scheduler.next_to_encode()[1], np.arange(37, dtype=np.float32)[:, None])
    scheduler.handle(Withdraw(1))
    scheduler.handle(replace(first, lease=2, computed=computed))
    if rows:
        assert not scheduler.ask_for_pixels()
        assert unpack(pack(scheduler.plan())).embeddings.ravel().tolist() == list(rows)
    else:
        assert scheduler.ask_for_pixels() == [WantPixels(2, 0)] and not scheduler.plan()


def test_the_tails_that_are_kept_are_the_last_used(monkeypatch):
    monkeypatch.setattr("worker.embedding_cache.MAX_CACHED_EMBEDDING_BYTES", 2 * 4 * 4)
    cache, pictures = EmbeddingCache(BLOCK_SIZE), [Picture(b"%d" % i, 0, 20, 1, 1, 0) for i in range(3)]
    for picture in pictures:
        cache.keep(picture, np.zeros((20, 1), np.float32))
        cache.find(pictures[0], 16)
    assert [cache.find(picture, 16) is not None for picture in pictures] == [True, False, True]


def test_grid_positions_are_the_same_however_the_prompt_is_cut():
    pictures = [Picture(b"", 1, 7, 0, 0, 3), Picture(b"", 8, 10, 0, 0, 0), Picture(b"", 10, 16, 0, 0, 2)]
    wanted = [
        [0, 1, 1, 1, 1, 1, 1, 4, 5, 6, 7, 7, 7, 7, 7, 7, 10, 11],
        [0, 1, 1, 1, 2, 2, 2, 4, 5, 6, 7, 7, 8, 8, 9, 9, 10, 11],
        [0, 1, 2, 3, 1, 2, 3, 4, 5, 6, 7, 8, 7, 8, 7, 8, 10, 11],
    ]
    for start in range(18):
        for end in range(start + 1, 19):
            assert grid_positions(pictures, start, end).tolist() == [axis[start:end] for axis in wanted]


def test_scoring_prompts_asks_for_every_row_but_never_for_more_than_max_num_seqs():
    scheduler, rows = Scheduler(BLOCK_SIZE, 5, 100), {1: [], 2: [], 3: []}
    for each in (place(1, 23, score_prompt=True), place(2, 9), place(3, 7, score_prompt=True)):
        scheduler.handle(each)
    while chunks := scheduler.plan():
        batch = unpack(pack(chunks))
        assert len(batch.logit_rows) <= 5
        for row in batch.logit_rows:
            rows[batch.tokens[row]].append(batch.positions[row])
        for chunk in chunks:
            scheduler.complete(chunk, [Token(chunk.sequence.placed.lease)] * chunk.samples)
    assert rows == {1: list(range(25)), 2: [8, 9, 10], 3: list(range(9))}
