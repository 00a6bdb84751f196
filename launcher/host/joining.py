"""What a host does before it can offer itself to a cluster: it finds its devices and its copy of the model."""

import asyncio
from dataclasses import dataclass
from functools import partial

from ipc.errors import Refused
from ipc.messages import WorkerSettings
from launcher.devices.discovery import require
from launcher.devices.inventory import Inventory, take_inventory
from launcher.model.draft_files import DraftRefused
from launcher.model.files import ModelFiles, content_digest, prepare_model
from launcher.model.versions import with_own_files
from launcher.planning.plan import HostSpec, count_workers
from launcher.planning.room import NoRoom, check_joining_host
from launcher.protocol.hosts import Welcome
from launcher.settings.config import BUILT_IN_RUNNER, Config
from launcher.settings.rules import require_tracing

_PER_HOST = dict.fromkeys(("device_ids", "advertise_address", "api_server_count", "ssl_certfile", "ssl_keyfile"))


@dataclass(frozen=True)
class Joining:
    """The arguments of `paddock join`."""

    launcher: str  # HOST:PORT
    name: str
    role: str | None
    own_settings: dict[str, object]  # They take the place of the cluster's on this host.
    draft_model: str | None = None  # likewise


@dataclass(frozen=True)
class Prepared:
    config: Config
    inventory: Inventory
    files: ModelFiles
    content: bytes  # the digest of its weights
    settings: WorkerSettings


async def prepare(joining: Joining, welcome: Welcome, *, checks_room: bool) -> Prepared:
    """Raises `Refused`."""
    is_same_model = joining.own_settings.get("model") in (None, welcome.config["model"])
    other_model = {} if is_same_model else {"revision": None}
    config = Config.model_validate(welcome.config | _PER_HOST | other_model | joining.own_settings)
    if "port" in joining.own_settings:
        require_tracing(config)
    config, draft_revision = _with_own_draft_model(config, joining.draft_model, welcome)
    await asyncio.to_thread(require, config.device, built_in_runner=config.runner == BUILT_IN_RUNNER)
    inventory = await asyncio.to_thread(take_inventory, config.device, config.device_ids, count_workers(config))
    check_room = partial(check_joining_host, HostSpec(inventory, joining.role)) if checks_room else None
    try:
        any_length = config.model_copy(update={"max_model_len": None})
        files = await asyncio.to_thread(prepare_model, any_length, check_room=check_room, draft_revision=draft_revision)
    except NoRoom:
        raise
    except DraftRefused as error:
        raise Refused(f"{error} If this host keeps it elsewhere, name it with --draft-model.") from None
    except Refused as error:
        raise Refused(f"{error} If this host keeps the cluster's model elsewhere, name it with --model.") from None
    settings = with_own_files(welcome.settings, files)
    return Prepared(config, inventory, files, await asyncio.to_thread(content_digest, files), settings)


def _with_own_draft_model(config: Config, own: str | None, welcome: Welcome) -> tuple[Config, str | None]:
    """Also gives the commit to fetch, which is the first host's."""
    speculation = welcome.settings.speculation
    if not (config.speculative_config and speculation and speculation.draft):
        if own:
            raise Refused("The cluster has no draft model: drop --draft-model from `join`.")
        return config, None
    if own in (None, config.draft_model):
        return config, speculation.draft.commit
    wanted = config.speculative_config.model_copy(update={"model": own})
    return config.model_copy(update={"speculative_config": wanted}), None
