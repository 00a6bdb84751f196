"""Two ends of a link between hosts, in this process, on loopback."""

import os
import select
import sys

import numpy as np

from cache_manager.copier import Copier
from cache_manager.peers.link import PeerLink
from cache_manager.peers.remote import Remote
from cache_manager.peers.server import PeerServer
from cache_manager.pools import create_pool
from cache_manager.transfer import Location, Transfer
from ipc.messages import PeerSettings
from tests.pools.blocks import BLOCK_SIZE, BLOCKS, PAIRS, copied, split

SECRET = bytes(range(64))


class Host:
    """What a cache manager has for copying: one replica's pools, which start out random, a copier and a server."""

    def __init__(self, shapes, seed, protocol="zmq", bind="127.0.0.1", port=0, secret=SECRET):
        self.link = PeerLink(PeerSettings(protocol, bind, bind, port, secret), shapes[0], BLOCK_SIZE)
        self.pools = [create_pool("cpu:0", "test", shape, BLOCKS, BLOCK_SIZE) for shape in shapes]
        whole = np.random.default_rng(seed).integers(0, 256, shapes[0].whole().pool_shape(BLOCKS + 1, BLOCK_SIZE), "u1")
        for pool, shape in zip(self.pools, shapes, strict=True):
            pool.array[:] = whole[:, :, :, shape.first_head : shape.first_head + shape.heads]
        self.copier = Copier(None)
        self.copier.add_pool("here", self.pools)
        self.server = PeerServer(self.link, {"there": self.pools}, self.copier.fail)

    def know(self, address, replica="there"):
        self.copier.add_remote(replica, Remote(self.link, replica, address))

    def start(self, pairs, source="there"):
        transfer = Transfer([(Location(source, start), Location("here", to)) for start, to in pairs])
        self.copier.start(transfer)
        return transfer

    def next_ended(self):
        while not (ended := next(self.copier.finished(), None)):
            assert select.select([self.copier.wakeup_fd], [], [], 60)[0]
            os.eventfd_read(self.copier.wakeup_fd)
        return ended[:2]

    def fetch(self, pairs, source="there"):
        transfer = self.start(pairs, source)
        ended, copied = self.next_ended()
        assert ended is transfer
        return copied

    def heads(self):
        """A copy of the pools, as one that holds every head."""
        tiles = {pool.first_head + i: pool.array[:, :, :, i] for pool in self.pools for i in range(pool.array.shape[3])}
        return np.stack([tiles[head] for head in sorted(tiles)], 3)


def assert_fetches(there, here, address=None):
    expected = copied(there.heads(), here.heads())
    here.know(address or there.server.address)
    assert here.fetch(PAIRS)
    assert np.array_equal(here.heads(), expected)


if __name__ == "__main__":  # a host that only serves
    protocol, bind, port, head_bytes = sys.argv[1:]
    host = Host(split(2, 3, int(head_bytes)), 1, protocol, bind, int(port))
    print(host.server.address, flush=True)
    sys.stdin.read()
