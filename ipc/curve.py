"""Encrypts and authenticates the ZMQ sockets that leave a host. Both ends derive their CURVE keys from one secret."""

import hashlib
import threading
from functools import cache

import zmq
from zmq.utils import z85

from ipc.addresses import bracketed


def stretch(token: str) -> bytes:
    """The secret of a cluster. It is slow on purpose: a recorded handshake can test guesses of the token."""
    return hashlib.scrypt(token.encode(errors="surrogateescape"), salt=b"paddock cluster", n=1 << 14, r=8, p=1)


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{bracketed(host)}:{port}"


def secure_server(socket: zmq.Socket[bytes], secret: bytes) -> None:
    """Call it before `bind`."""
    _start_doorkeeper(socket.context)
    socket.curve_server = True
    socket.curve_secretkey = _private_key(secret, b"server")
    socket.zap_domain = zmq.curve_public(_private_key(secret, b"client"))  # It names the one key that may enter.


def secure_client(socket: zmq.Socket[bytes], secret: bytes) -> None:
    """Call it before `connect`."""
    socket.curve_secretkey = private = _private_key(secret, b"client")
    socket.curve_publickey = zmq.curve_public(private)
    socket.curve_serverkey = zmq.curve_public(_private_key(secret, b"server"))


def _private_key(secret: bytes, side: bytes) -> bytes:
    return bytes(z85.encode(hashlib.blake2b(side + secret, digest_size=32).digest()))


@cache
def _start_doorkeeper(context: zmq.Context[zmq.Socket[bytes]]) -> None:
    """Without an answerer of ZAP requests, libzmq lets any client key in."""
    socket = context.socket(zmq.REP)
    socket.bind("inproc://zeromq.zap.01")

    def answer() -> None:
        with socket:
            while True:
                try:
                    version, number, domain, _, _, _, key = socket.recv_multipart()
                except zmq.ContextTerminated:
                    return
                status = b"200" if z85.encode(key) == domain else b"400"
                socket.send_multipart([version, number, status, b"", b"", b""])

    threading.Thread(target=answer, name="zap", daemon=True).start()
