"""Who may use the model, and who may control the cluster."""

import hmac
import secrets
from collections.abc import Mapping, Sequence
from ipaddress import IPv6Address, ip_address
from urllib.parse import urlsplit

from launcher.frontend.errors import ApiError


class Access:
    """Each check takes a request's headers and its peer's address, and raises `ApiError` to refuse it."""

    def __init__(self, api_keys: Sequence[str], admin_key: str | None) -> None:
        self.owner_token = secrets.token_urlsafe(32)
        self._api_keys = list(api_keys)
        self._admin_key = None if admin_key in self._api_keys else admin_key  # a chat client's key never gives control

    def check_use(self, headers: Mapping[str, str], peer: str) -> None:
        if self._api_keys and not _bears(headers, *self._api_keys, self._admin_key, self.owner_token):
            raise ApiError(401, "Send a valid API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    def check_control(self, headers: Mapping[str, str], peer: str) -> None:
        if _bears(headers, self._admin_key, self.owner_token):
            return
        if self._admin_key:
            status = 403 if _bears(headers, *self._api_keys) else 401
            raise ApiError(status, "Send PADDOCK_ADMIN_KEY as 'Authorization: Bearer KEY'.", code="invalid_admin_key")
        if self._api_keys or not _is_local(headers, peer):
            advice = (
                "To control the cluster this way, start it with PADDOCK_ADMIN_KEY set to a key of its own, and send "
                "that. The paddock command needs no key on the launcher's host."
            )
            raise ApiError(403, advice, code="admin_key_required")


def _bears(headers: Mapping[str, str], *keys: str | None) -> bool:
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    sent = [credential if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    given = [each.strip(" ").encode("latin-1") for each in sent]  # the headers' own bytes
    return any(hmac.compare_digest(each, key.encode(errors="surrogateescape")) for each in given for key in keys if key)


def _is_local(headers: Mapping[str, str], peer: str) -> bool:
    """A browser on this host is a loopback peer too. A foreign page shows in Origin, or in Host if it rebinds DNS."""
    own_origin = f"http://{headers.get('host', '')}"
    try:
        host = urlsplit(own_origin).hostname or ""
        addressed_to_loopback = host == "localhost" or _is_loopback(host)
        return _is_loopback(peer) and addressed_to_loopback and headers.get("origin", own_origin) == own_origin
    except ValueError:
        return False


def _is_loopback(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback
