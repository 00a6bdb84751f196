"""KV between hosts, over real sockets."""

import random
import socket
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import zmq

from cache_manager.peers import remote
from cache_manager.peers.frames import NUMBER, PIECE_BYTES, Pieces, Request
from ipc.curve import secure_client, secure_server
from tests.pools.blocks import (
    BLOCK_SIZE,
    BLOCKS,
    PAIRS,
    split,
)
from tests.pools.peers import SECRET, Host, assert_fetches
from tests.stores.servers import free_port, wait_until


@pytest.fixture
def impostor():
    """A server with the right keys, which the test answers for."""
    with zmq.Context.instance().socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 0, 30_000
        secure_server(router, SECRET)
        yield router, f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}/{bytes(8).hex()}"


@pytest.mark.parametrize(("there", "here"), [(1, 1), (2, 1), (1, 4), (4, 2)])
@pytest.mark.parametrize("head_bytes", [8, 30_000], ids=["many blocks to a piece", "two pieces to a block"])
def test_blocks_cross_between_any_splits(there, here, head_bytes):
    assert_fetches(Host(split(there, 3, head_bytes), 1), Host(split(here, 3, head_bytes), 2))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_fixed_port_on_either_kind_of_address(host):
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this machine has no {host}")
    port = free_port()
    there = Host(split(1), 1, bind=host, port=port)
    assert f":{port}/" in there.server.address
    assert_fetches(there, Host(split(1), 2))


def test_what_the_server_lacks_is_a_miss_and_the_next_fetch_works():
    there, here = Host(split(1), 1), Host(split(1), 2)
    here.know(there.server.address)
    here.know(there.server.address, "unknown")
    before = here.heads()
    assert not here.fetch([(BLOCKS + 1, 1)])
    assert not here.fetch([(1, 1)], "unknown")
    assert not here.fetch([(1, 1)], "never announced")
    here.know(there.server.address.rpartition("/")[0] + "/" + bytes(8).hex())  # its predecessor on that port
    assert not here.fetch([(1, 1)])
    assert np.array_equal(here.heads(), before)
    assert_fetches(there, here)


def test_another_secret_gets_nothing(monkeypatch):
    monkeypatch.setattr(remote, "STALL_S", 0.3)
    there, here = Host(split(1), 1), Host(split(1), 2, secret=bytes(64))
    here.know(there.server.address)
    assert not here.fetch(PAIRS)


def test_a_stall_fails_all_that_wait_and_a_late_answer_lands_nowhere(impostor, monkeypatch):
    monkeypatch.setattr(remote, "STALL_S", 1.0)
    monkeypatch.setattr(remote, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    (router, address), here = impostor, Host(split(1), 2)
    here.know(address)
    stalled = [here.start([(1, to)]) for to in range(1, 9)]
    peer, frame = router.recv_multipart()
    assert here.fetch([(20, 21)], "here"), "a local copy overtakes them"
    before = here.heads()
    assert [here.next_ended() for _ in stalled] == [(transfer, False) for transfer in stalled]
    assert not router.poll(0), "those behind the first were not even asked for"

    piece = bytes([7]) * before[:, :, 0].size
    router.send_multipart([peer, NUMBER.pack(here.link.pieces.decode(frame).number), piece])
    clock.monotonic = lambda: 100  # The source's rest is over.
    again = here.start([(1, 12)])
    peer, frame = router.recv_multipart()
    router.send_multipart([peer, NUMBER.pack(here.link.pieces.decode(frame).number), piece])
    assert here.next_ended() == (again, True)
    before[:, :, 12] = 7
    assert np.array_equal(here.heads(), before)


def test_closing_ends_fetches_at_once_and_those_that_queue_see_progress(impostor, monkeypatch):
    monkeypatch.setattr(remote, "STALL_S", 600)
    (router, address), here = impostor, Host(split(1), 2)
    here.know(address)
    first, second, third = (here.start([(1, to)]) for to in (1, 2, 3))
    peer, frame = router.recv_multipart()
    router.send_multipart([peer, NUMBER.pack(here.link.pieces.decode(frame).number), here.heads()[:, :, 0].tobytes()])
    assert here.next_ended() == (first, True)
    assert third.progress > 0
    here.copier.drop_pool("there")
    assert [here.next_ended(), here.next_ended()] == [(second, False), (third, False)]


@pytest.mark.parametrize("answer", [[b"x"], [b"wrong number", b"x"], [None, b"too short"], [None, b"x", b"x"]])
def test_a_malformed_answer_is_a_miss_and_is_counted(impostor, answer):
    (router, address), here = impostor, Host(split(1), 2)
    here.know(address)
    before, transfer = here.heads(), here.start([(1, 1)])
    peer, frame = router.recv_multipart()
    router.send_multipart([peer, *(part or NUMBER.pack(here.link.pieces.decode(frame).number) for part in answer)])
    assert here.next_ended() == (transfer, False)
    assert here.link.dropped_frames == 1
    assert np.array_equal(here.heads(), before)


def test_a_huge_frame_costs_only_its_sender_the_connection():
    there = Host(split(1), 1)
    with (
        zmq.Context.instance().socket(zmq.DEALER) as dealer,
        dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events,
    ):
        dealer.linger = 0
        secure_client(dealer, SECRET)
        dealer.connect(there.server.address.rpartition("/")[0])
        dealer.send(bytes(3 * PIECE_BYTES))
        assert events.poll(30_000)
        dealer.disable_monitor()
    assert_fetches(there, Host(split(1), 2))


def test_the_server_answers_or_counts_every_mangled_request():
    there, rng = Host(split(2), 1), random.Random(0)
    endpoint, _, server = there.server.address.rpartition("/")
    good = Request(bytes.fromhex(server), 5, range(3), [1, 2], "there").encode()
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        secure_client(dealer, SECRET)
        dealer.connect(endpoint)
        dealer.send(bytes(PIECE_BYTES))
        dealer.send_multipart([good, good])
        wait_until(lambda: there.link.dropped_frames == 2)
        last, answered = Request(bytes(8), 2**63, range(1), [1], "there").encode(), 0
        for _ in range(500):
            frame = bytearray(good[: rng.choice([len(good), rng.randrange(len(good))])])
            with suppress(ValueError):
                frame[rng.randrange(len(frame))] = rng.choice([0, 1, 255, rng.randrange(256)])
            dealer.send(frame)
            dealer.send(last)
            while dealer.recv_multipart()[0] != NUMBER.pack(2**63):
                answered += 1
    assert answered > 50 and there.link.dropped_frames > 50
    assert answered + there.link.dropped_frames == 502
    assert_fetches(there, Host(split(1), 2))


@pytest.mark.parametrize(("layers", "head_bytes"), [(1, 1), (30, 2048), (7, 9000), (3, 100_000)])
def test_pieces_are_bounded_and_cover_each_layer_of_each_block_once(layers, head_bytes):
    pieces, blocks = Pieces(split(1, layers, head_bytes)[0], BLOCK_SIZE), list(range(1500))
    covered = np.zeros((layers, len(blocks)), int)
    for part, share in pieces.cut(len(blocks)):
        request = Request(bytes(8), 0, part, blocks[share], "there")
        assert pieces.decode(request.encode()) == request
        assert np.prod(pieces.shape(part, len(request.blocks))) <= max(PIECE_BYTES, 6 * BLOCK_SIZE * head_bytes)
        covered[part.start : part.stop, share] += 1
    assert (covered == 1).all()
