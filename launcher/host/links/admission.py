"""Whether a host that offers itself fits the cluster."""

import itertools
import re
from collections.abc import Container
from dataclasses import replace

from cache_manager.keys import digest
from ipc.codec import encode
from ipc.errors import Refused
from ipc.messages import WorkerSettings
from launcher.model.versions import texts_digest
from launcher.protocol.front_ends import ModelTexts
from launcher.protocol.hosts import Offer
from launcher.settings.config import Config, roles

# A new first launcher may differ from the last in these, and still take over the other hosts' processes.
_FIRST_HOSTS_OWN = {
    *("host", "port", "metrics_port", "api_server_count", "device_ids"),
    *("api_key", "tenants", "ssl_certfile", "ssl_keyfile"),
    *("listen", "advertise_address", "log_dir", "log_format", "log_prompts"),
}


def cluster_digest(config: Config, settings: WorkerSettings, texts: ModelTexts, content: bytes) -> bytes:
    """Of all that other hosts' processes were started with."""
    draft = settings.speculation.draft if settings.speculation else None
    flags = config.model_dump(exclude=_FIRST_HOSTS_OWN)
    return digest(encode(flags), texts_digest(texts), content, draft.content if draft else b"")


def likeness(config: Config, settings: WorkerSettings, texts: ModelTexts, content: bytes) -> bytes:
    """As `cluster_digest`, but the same whether flags or an update brought the model, and whatever it is called."""
    unnamed = dict.fromkeys(("revision", "served_model_name", "chat_template"))
    return cluster_digest(
        config.model_copy(update=unnamed | {"model": ""}), settings, replace(texts, names=[]), content
    )


def check_offer(offer: Offer, config: Config, settings: WorkerSettings, content: bytes) -> None:
    if offer.block_size != config.block_size:
        raise Refused(
            f"Its --block-size is {offer.block_size}, and the cluster's {config.block_size}: drop the flag from `join`."
        )
    theirs, model_config = offer.model_config, settings.config
    if key := next((key for key in sorted(model_config | theirs) if theirs.get(key) != model_config.get(key)), None):
        raise Refused(
            f"Its model's config.json has {key} {theirs.get(key)!r:.60}, and the cluster's "
            f"{model_config.get(key)!r:.60}: give both the same checkpoint."
        )
    if offer.content != content:
        raise Refused(
            f"Its weights have the digest {offer.content.hex()}, and the cluster's {content.hex()}: "
            "give both the same checkpoint."
        )
    draft = settings.speculation.draft if settings.speculation else None
    if draft and offer.draft_content != draft.content:
        raise Refused(
            f"Its draft model has the digest {offer.draft_content.hex()}, and the cluster's {draft.content.hex()}: "
            "give both the same checkpoint."
        )
    if offer.role not in (None, *roles(config)):
        raise Refused(
            f"It offers the {offer.role} role, but the cluster has {' and '.join(roles(config))}: "
            "change or drop --splitwise-role."
        )
    ranks = min(ranks for role, (_, ranks) in roles(config).items() if offer.role in (None, role))
    if len(offer.inventory.devices) < ranks:
        raise Refused(
            f"It offers {len(offer.inventory.devices)} device(s), but a replica needs {ranks} on one host: "
            "give it more --device-ids."
        )


def node_name(wanted: str, taken: Container[str]) -> str:
    """It goes into process names, logs and metrics."""
    stem = re.sub(r"[^A-Za-z0-9._-]", "_", wanted)[:63] or "host"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
