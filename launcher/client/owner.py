"""A token for the user who runs the launcher, so that their commands on its host need no key.

It is handed over an abstract Unix socket, which leaves nothing on disk. Anyone can bind or reach such a socket, so
each side asks the kernel who the other is.
"""

import os
import socket
import struct

_DEADLINE_S = 2.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def token_for(connection: socket.socket) -> str | None:
    """The token to send over this TCP connection, if it leads to this user's launcher on this host."""
    ip, port = connection.getpeername()[:2]
    return owner_token(port, ip) if ip == connection.getsockname()[0] else None


def owner_token(url_port: int, ip: str = "127.0.0.1") -> str | None:
    """The token of this user's launcher, if that serves this address and port.

    The address is checked because another user's server may have the same port on another address of this host.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_DEADLINE_S)
        try:
            connection.connect(_address(url_port))
            if not _is_same_user(connection):
                return None
            token, bound = connection.recv(256).decode("ascii"), connection.recv(256).decode("ascii")
        except OSError:
            return None
    # Release 0.1 sends no address.
    return (token or None) if bound in ("", ip, "::" if ":" in ip else "0.0.0.0") else None


def listen_for_owner(url_port: int) -> socket.socket:
    """Raises `OSError` if the name is taken."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        listener.bind(_address(url_port))
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def hand_over(listener: socket.socket, token: str, bound_ip: str) -> None:
    """Answer one waiting caller, without blocking."""
    try:
        connection, _ = listener.accept()
        with connection:
            if _is_same_user(connection):
                for text in (token, bound_ip):
                    connection.send(text.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except OSError:
        pass  # the caller has gone


def _address(url_port: int) -> str:
    return f"\0paddock-owner-{os.geteuid()}-{url_port}"


def _is_same_user(connection: socket.socket) -> bool:
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())
