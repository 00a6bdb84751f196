"""The cluster's API keys, in the hashed form in which front ends get them."""

import hashlib
import os
import secrets
from collections.abc import Sequence
from dataclasses import field, replace

from ipc.codec import message
from launcher.protocol.tenants import Tenant
from launcher.settings.tenants_file import NamedTenant


@message
class Keys:
    """The hashes of the cluster's keys. The keys themselves never leave the first launcher."""

    salt: bytes
    api: list[bytes] = field(default_factory=list)
    admin: bytes | None = None
    tenants: list[Tenant] = field(default_factory=list)  # of each in `api`


def hash_key(salt: bytes, key: bytes) -> bytes:
    return hashlib.blake2b(key, key=salt, digest_size=32).digest()


def hash_keys(api_keys: list[str], admin_key: str | None, named: Sequence[NamedTenant] = ()) -> Keys:
    """Each of `api_keys` is a tenant of its own, unless a named one has it too."""
    salt = secrets.token_bytes(16)
    tenants = {os.fsencode(key): Tenant(f"key-{number}") for number, key in enumerate(api_keys, 1)}
    for each in named:
        tenant = Tenant(each.name, each.weight, each.max_concurrency, each.share_cache)
        tenants |= dict.fromkeys(map(str.encode, each.keys), tenant)
    has_rivals = len({tenant.name for tenant in tenants.values()}) > 1
    admin = os.fsencode(admin_key or "")
    is_admin = admin and admin not in tenants  # A chat client's key never gives control.
    return Keys(
        salt,
        [hash_key(salt, key) for key in tenants],
        hash_key(salt, admin) if is_admin else None,
        [replace(tenant, has_rivals=has_rivals) for tenant in tenants.values()],
    )
