"""What a front end and its launchers say to each other."""

import hashlib
import os
import secrets
from dataclasses import field
from typing import Any

from ipc.codec import message

STARTING = "The cluster is starting."
AWAITS_HOST = "The cluster is waiting for a host to join."
DRAINING = "The cluster is draining, and takes no new request."


@message
class Keys:
    """The hashes of the cluster's keys. The keys themselves never leave the first launcher."""

    salt: bytes
    api: list[bytes] = field(default_factory=list)
    admin: bytes | None = None


def hash_key(salt: bytes, key: bytes) -> bytes:
    return hashlib.blake2b(key, key=salt, digest_size=32).digest()


def hash_keys(api_keys: list[str], admin_key: str | None) -> Keys:
    salt = secrets.token_bytes(16)
    api = [hash_key(salt, os.fsencode(key)) for key in api_keys]
    is_admin = admin_key and admin_key not in api_keys  # A chat client's key never gives control.
    return Keys(salt, api, hash_key(salt, os.fsencode(admin_key or "")) if is_admin else None)


@message
class Standing:
    """All that a front end knows of the cluster without asking. It is sent whenever it changes."""

    keys: Keys
    logs_prompts: bool = False
    has_served: bool = False
    unready: str | None = STARTING  # why a request that arrives now gets a 503
    is_draining: bool = False
    max_model_len: int | None = None  # if the pools have lowered it
    workers: int = 0  # of the cluster, for each host that serves clients
    front_ends: int = 1  # on this host, which share its memory


@message
class ModelTexts:
    """The files from which a front end serves a model. They are read once, so all front ends always have the same."""

    names: list[str]
    system_fingerprint: str
    vocab_size: int
    max_model_len: int
    config: dict[str, Any]  # config.json, with the settings for images
    folder: str  # for messages
    tokenizer: str  # tokenizer.json
    generation_config: str  # as JSON, which has no limit on numbers
    configured_tokens: dict[str, str]  # the special tokens by role, as tokenizer_config.json has them,
    named_tokens: dict[str, str]  # and once special_tokens_map.json has overruled it
    templates: dict[str, list[str]]  # each one's origin and text, by its name
    tool_call_parser: str | None
    media_domains: list[str]


@message
class Serve:
    """A front end's task. One that replaces another gets the model with it, and accepts no connection before that."""

    name: str
    listener: int  # a descriptor that it has inherited
    metrics_listener: int | None
    certificate: int | None  # likewise, of the port's key and certificates, under TLS
    owner_token: str
    is_first_host: bool
    allowed_origins: list[str]
    traces_endpoint: str | None
    standing: Standing
    model: ModelTexts | None


@message
class Serving:
    """Front end to launcher: it has loaded the model, and knows that the cluster has been ready."""


@message
class Unfit:
    """Front end to launcher: the model's files cannot be used."""

    reason: str


@message
class Drained:
    """Front end to launcher, once the cluster drains: it owes no client an answer."""


@message
class Close:
    """Launcher to front end: end each open request with this error, and exit."""

    reason: str


@message
class StopCluster:
    """Front end to first launcher, which gives an `Answer`."""

    id: int
