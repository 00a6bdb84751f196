"""Who may use the model, and who may control the cluster."""

import hmac
from collections.abc import Mapping
from ipaddress import IPv6Address, ip_address
from urllib.parse import urlsplit

from launcher.frontend.errors import ApiError
from launcher.protocol.keys import Keys, hash_key
from launcher.protocol.tenants import Tenant
from launcher.settings.tenants_file import ADMIN


class Access:
    """Each check takes a request's headers and its peer's address, and raises `ApiError` to refuse it."""

    def __init__(self, keys: Keys, owner_token: str, *, is_first_host: bool) -> None:
        self.scheme = "http"  # of the port
        self._owner_token, self._is_first_host = owner_token.encode(), is_first_host
        self.keys = keys

    @property
    def keys(self) -> Keys:
        return self._keys

    @keys.setter
    def keys(self, keys: Keys) -> None:
        operators = dict.fromkeys((keys.admin, hash_key(keys.salt, self._owner_token)), Tenant(ADMIN, has_rivals=True))
        self._keys, self._tenants = keys, operators | dict(zip(keys.api, keys.tenants, strict=True))

    def check_use(self, headers: Mapping[str, str], peer: str) -> Tenant:
        """The tenant whose key was sent. The hashes have a secret salt, so a look-up's time says nothing of a key."""
        if not self.keys.api:
            return Tenant()
        if tenant := next(filter(None, map(self._tenants.get, self._hashes(headers))), None):
            return tenant
        raise ApiError(401, "Send a valid API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    def check_control(self, headers: Mapping[str, str], peer: str) -> None:
        """The owner's token and loopback count only on the first host, since another host may have another owner."""
        keys = self.keys
        owner = hash_key(keys.salt, self._owner_token) if self._is_first_host else None
        if self._bears(headers, keys.admin, owner):
            return
        if keys.admin:
            status = 403 if self._bears(headers, *keys.api) else 401
            raise ApiError(status, "Send PADDOCK_ADMIN_KEY as 'Authorization: Bearer KEY'.", code="invalid_admin_key")
        if keys.api or not (self._is_first_host and _is_local(headers, peer, self.scheme)):
            advice = (
                "To control the cluster this way, start it with PADDOCK_ADMIN_KEY set to a key of its own, and send "
                "that. The paddock command needs no key on the first host."
            )
            raise ApiError(403, advice, code="admin_key_required")

    def check_update(self, headers: Mapping[str, str], peer: str) -> None:
        """An update makes the cluster read any folder or download any model, so loopback alone is not enough."""
        self.check_control(headers, "")

    def _bears(self, headers: Mapping[str, str], *hashes: bytes | None) -> bool:
        return any(hmac.compare_digest(each, known) for each in self._hashes(headers) for known in hashes if known)

    def _hashes(self, headers: Mapping[str, str]) -> list[bytes]:
        scheme, _, credential = headers.get("authorization", "").partition(" ")
        sent = [credential if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return [hash_key(self.keys.salt, each.strip(" ").encode("latin-1")) for each in sent]  # the headers' own bytes


def _is_local(headers: Mapping[str, str], peer: str, scheme: str) -> bool:
    """Whether the request comes from this host, and not from a foreign web page in a browser here.

    Such a browser is a loopback peer too. The page shows in Origin, or in Host if it rebinds DNS.
    """
    own_origin = f"{scheme}://{headers.get('host', '')}"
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
