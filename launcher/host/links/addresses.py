"""The cluster's token, and the addresses of its hosts."""

import os
from importlib.util import find_spec
from urllib.parse import urlsplit

from ipc.addresses import bracketed
from ipc.errors import Refused
from ipc.messages import PeerSettings

TOKEN_VARIABLE = "PADDOCK_CLUSTER_TOKEN"
_SHORTEST_TOKEN = 16


def read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip(" \t\r\n\ufeff")  # It may have been read from a file.
    if len(token) < _SHORTEST_TOKEN:
        raise Refused(
            f"Traffic between hosts needs {TOKEN_VARIABLE}, which is {'too short' if token else 'not set'}. "
            f"Make one, and give every host the same: export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
        )
    return token


def split_address(text: str, what: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port is not None and parts.netloc == text:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise Refused(f"{what} cannot be {text!r}: write it as HOST:PORT, or as [IPV6]:PORT.")


def join_address(host: str, port: int) -> str:
    return f"{bracketed(host)}:{port}"


def wildcard(*hosts: str) -> str:
    """The address that stands for every interface. It is IPv6's if any of the hosts is an IPv6 address."""
    return "::" if any(":" in host for host in hosts) else "0.0.0.0"


def peer_settings(protocol: str, own_ip: str, advertised: str | None, port: int, secret: bytes) -> PeerSettings:
    """An advertised address may belong to a NAT, so it is never the one that is bound."""
    if protocol == "mooncake" and not find_spec("mooncake"):
        raise Refused("--cache-transfer-protocol mooncake needs Paddock's `mooncake` extra on every host: install it.")
    if advertised:
        advertised = advertised.strip("[]")
        return PeerSettings(protocol, wildcard(advertised, own_ip), advertised, port, secret)
    return PeerSettings(protocol, own_ip, own_ip, port, secret)
