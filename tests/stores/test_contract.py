"""What every backend owes a cache manager. To try your own, add it to the `address` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cache_manager.stores.registry import check_store, load_backend
from tests.stores.backends import FRAMED_BACKENDS
from tests.stores.blocks import DAMAGE, FOUR_RANKS, TWO_RANKS, context, entry_of, fill, make_run, read, write
from tests.stores.servers import wait_until

framed = pytest.mark.parametrize("address", FRAMED_BACKENDS, indirect=True)


def test_an_empty_store_misses_and_is_up(connect, address):
    check_store(*address)
    link = connect(*address)
    assert read(link, make_run(3)) == 0
    assert link.state == "up"


def test_leading_blocks_outlive_their_writer(connect, address):
    fill(connect(*address, ranks=TWO_RANKS), make_run(2), make_run(3, first_block=2), make_run(2, first_block=6))
    link = connect(*address, ranks=TWO_RANKS)
    assert read(link, make_run(8)) == 5
    assert read(link, make_run(2, first_block=3)) == 2
    assert read(link, make_run(8, sequence=2)) == 0
    assert read(link, make_run(0)) == 0


def test_a_salt_keeps_equal_tokens_apart(connect, address):
    fill(connect(*address), make_run(2, salt="a"), make_run(2, sequence=2))
    link = connect(*address)
    assert read(link, make_run(2, sequence=2)) == 2
    assert read(link, make_run(2, sequence=2, salt="a")) == 0
    assert read(link, make_run(2)) == 0
    assert read(link, make_run(2, salt="b")) == 0
    assert read(link, make_run(2, salt="a")) == (2 if address.backend in FRAMED_BACKENDS else 0)


def test_four_readers_and_a_writer_share_a_link(connect, address):
    link = connect(*address)

    def work(sequence):
        run, threads = make_run(12, sequence), set()
        write(link, run)
        wait_until(lambda: read(link, run) == 12)
        link.read(run, lambda i, payload: threads.add(threading.get_ident()))
        assert threads == {threading.get_ident()}

    with ThreadPoolExecutor(4) as readers:
        list(readers.map(work, range(1, 13)))
    assert link.state == "up"


@framed
def test_blocks_are_shared_across_tensor_parallel_sizes(connect, address):
    fill(connect(*address, ranks=TWO_RANKS), make_run(3))
    assert read(connect(*address, ranks=FOUR_RANKS), make_run(3)) == 3


@framed
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(connect, address):
    link, run = connect(*address), make_run(4)
    write(link, run)
    with closing(load_backend(address.backend)(context(address.url))) as store:
        for name, damage in DAMAGE.items():
            wait_until(lambda: read(link, run) == 4)
            store.put(run.block(2), damage(entry_of(run.keys[2])))
            assert (read(link, run), link.state) == (2, "up"), name
            write(link, make_run(1, first_block=2))
    wait_until(lambda: read(link, run) == 4)
