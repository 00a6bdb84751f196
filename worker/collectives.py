"""Sums over a replica's ranks through `paddle.distributed`, which is how ranks on cards reduce."""

import os
import socket
import time

import numpy as np
import paddle
from paddle import Tensor, distributed

from worker.runner import Group

LOOPBACK = "127.0.0.1"  # A replica's ranks are on one host.
_LIBRARIES = {"gpu": "nccl", "xpu": "bkcl", "cpu": "gloo"}
_LISTEN_DEADLINE_S = 60.0


class Collectives:
    def __init__(self, device: str, group: Group) -> None:
        """Every rank of the group calls this, once in its life, after `use_device`."""
        library = _LIBRARIES[device.partition(":")[0]]
        self._on_compute_stream = library != "gloo"  # There it needs no events, and a graph can capture it.
        with socket.socket() as reservation:
            port = _agree_on_port(reservation, group)
            os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", "lo")
            os.environ.update(
                PADDLE_DISTRI_BACKEND=library,
                PADDLE_MASTER=f"{LOOPBACK}:{port}",
                PADDLE_CURRENT_ENDPOINT=f"{LOOPBACK}:{port}",  # It must be set, but nothing connects to it.
                PADDLE_TRAINER_ID=str(group.rank),
                PADDLE_TRAINERS_NUM=str(group.size),
            )
            if group.rank:
                _await_listener(port)
            distributed.init_parallel_env()
        # The first one connects the ranks and allocates the library's buffers, which a capture cannot do.
        ones = paddle.ones([1], "float32")
        self.all_reduce(ones)
        if ones.item() != group.size:
            raise ArithmeticError(f"{library} summed the ones of {group.size} ranks to {ones.item()}")

    def all_reduce(self, values: Tensor) -> None:
        """In place. On a card it is only enqueued."""
        distributed.stream.all_reduce(values, use_calc_stream=self._on_compute_stream)


def _agree_on_port(reservation: socket.socket, group: Group) -> int:
    """Paddle's rendezvous cannot pick its own port, so rank 0 keeps one bound until Paddle listens on it.

    The kernel gives a bound port to nobody who asks for a free one. Paddle can still bind it by number, as both
    sockets have SO_REUSEADDR and this one never listens. Each start of a replica gets a new port.
    """
    port = np.zeros(1, np.float32)
    if group.rank == 0:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))  # on every address, as Paddle will
        port[0] = reservation.getsockname()[1]
    group.all_reduce(port)
    return int(port[0])


def _await_listener(port: int) -> None:
    """Paddle would wait too, but it sleeps for seconds between its tries."""
    deadline = time.monotonic() + _LISTEN_DEADLINE_S
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            probe.settimeout(1)
            if not probe.connect_ex((LOOPBACK, port)):
                return
        time.sleep(0.005)
    raise TimeoutError(f"rank 0 did not open its rendezvous on port {port} within {_LISTEN_DEADLINE_S:.0f} s")
