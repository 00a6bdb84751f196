"""KV between hosts through Mooncake's transfer engine, over TCP."""

import importlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from cache_manager.peers import remote
from tests.pools.blocks import PAIRS, split
from tests.pools.peers import Host, assert_fetches
from tests.stores.servers import loopback_only, require

HEAD_BYTES = 30_000
SHAPES = split(1, 3, HEAD_BYTES)


@pytest.fixture(autouse=True)
def private_network():
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        require(False, f'needs: pip install ".[mooncake]", and the libraries in docs/reference/store.md ({error})')
    with loopback_only():
        yield


def test_blocks_cross_from_another_process_on_fixed_ports_and_a_stall_is_a_miss(monkeypatch):
    command = [sys.executable, "-m", "tests.pools.peers", "mooncake", "0.0.0.0", "7300", str(HEAD_BYTES)]
    here, twin = Host(SHAPES, 2, "mooncake"), Host(SHAPES, 1)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as there:
        try:
            address = there.stdout.readline().strip().replace("0.0.0.0", "127.0.0.1")
            sockets = psutil.Process(there.pid).net_connections()
            assert {each.laddr.port for each in sockets if each.status == "LISTEN"} == {7300, 7301, 7302}
            assert_fetches(twin, here, address)

            carrier, collect = here.link.carrier, here.link.carrier.collect

            def stop_then_collect(*arguments):
                there.send_signal(signal.SIGSTOP)
                os.waitpid(there.pid, os.WUNTRACED)
                return collect(*arguments)

            before = here.heads()
            with monkeypatch.context() as patch:
                patch.setattr(carrier, "collect", stop_then_collect)
                patch.setattr(remote, "STALL_S", 0.5)
                patch.setattr(remote, "_FIRST_REST_S", 0)
                assert not here.fetch([(7, 15)])
            there.send_signal(signal.SIGCONT)
            assert here.fetch(PAIRS)
            assert np.array_equal(here.heads(), before), "the read that was given up has landed in the pool"
        finally:
            there.kill()


def test_a_piece_that_changed_on_its_way_is_a_miss(monkeypatch):
    there, here = Host(SHAPES, 1, "mooncake"), Host(SHAPES, 2, "mooncake")
    frame = there.link.carrier.frame

    def spoil(piece):
        note = frame(piece)
        piece[-1] ^= 1
        return note

    assert_fetches(there, here)
    before = here.heads()
    monkeypatch.setattr(there.link.carrier, "frame", spoil)
    assert not here.fetch([(7, 15)])
    assert np.array_equal(here.heads(), before)
