"""`paddock join`: offers this host's devices to a launcher, again and again until it is told to stop."""

import asyncio
import logging
import secrets
import signal
from dataclasses import dataclass, replace
from functools import partial

from ipc.curve import stretch
from ipc.errors import Refused
from launcher.devices.discovery import require
from launcher.devices.inventory import take_inventory
from launcher.host.hangup import Hangups
from launcher.host.host import Host, Listener
from launcher.host.links.addresses import TOKEN_VARIABLE, peer_settings, read_token, split_address
from launcher.host.links.session import WRONG_TOKEN, Session
from launcher.host.links.uplink import find_route
from launcher.model.draft_files import DraftRefused
from launcher.model.files import content_digest, prepare_model
from launcher.planning.plan import HostSpec, count_workers
from launcher.planning.room import NoRoom, check_joining_host
from launcher.protocol import hosts as messages
from launcher.protocol.hosts import Dismiss, Offer, Welcome
from launcher.settings.config import BUILT_IN_RUNNER, Config

log = logging.getLogger(__name__)
_RETRY_S = 0.5
_FAILED_HANDSHAKES = 3  # One alone may be a launcher that was just ending.


@dataclass(frozen=True)
class Joining:
    launcher: str  # HOST:PORT
    name: str
    role: str | None
    own_settings: dict[str, object]  # They take the place of the cluster's on this host.
    draft_model: str | None = None  # likewise


class Agent:
    def __init__(self, joining: Joining) -> None:
        self._joining = joining
        self._launcher, self._port = split_address(joining.launcher, "The launcher's address")
        self._secret = stretch(read_token())
        self._id = secrets.token_hex(16)
        self._session: Session | None = None
        self._has_joined = False
        self._signals = 0

    async def run(self) -> None:
        """Returns after a requested stop. Raises `Refused`."""
        joining = asyncio.create_task(self._keep_joining())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, joining)
        Hangups(partial(self._on_hangup, joining))
        await asyncio.wait([joining])
        if not joining.cancelled():
            joining.result()

    def _on_signal(self, joining: asyncio.Task[None]) -> None:
        self._signals += 1
        if self._session and self._session.host:
            log.info("leaving, once this host's requests have moved away; a second signal leaves at once")
            self._session.leave(at_once=self._signals > 1)
        else:
            joining.cancel()

    def _on_hangup(self, joining: asyncio.Task[None]) -> None:
        if not self._signals:  # It must not hurry a leave that has begun.
            self._on_signal(joining)

    async def _keep_joining(self) -> None:
        last, repeats = None, 0
        while True:
            end = await self._try_once()
            self._has_joined |= bool(self._session and self._session.host)
            if end.then == messages.REFUSED:
                raise Refused(f"The launcher at {self._joining.launcher} refused this host. {end.reason}")
            if end.then == messages.STOP or self._signals:
                log.info("stopped: %s", end.reason)
                return
            repeats = repeats + 1 if end == last and not (self._session and self._session.host) else 1
            if end is WRONG_TOKEN and repeats == _FAILED_HANDSHAKES and not self._has_joined:
                raise Refused(
                    f"{self._joining.launcher} did not accept this host's {TOKEN_VARIABLE}: give it the launcher's."
                )
            if repeats == 1:
                log.warning("not joined to %s (%s); trying again", self._joining.launcher, end.reason)
            last, self._session = end, None
            await asyncio.sleep(_RETRY_S)

    async def _try_once(self) -> Dismiss:
        try:
            own_ip, launcher_ip = await asyncio.to_thread(find_route, self._launcher, self._port)
        except (OSError, UnicodeError) as error:
            return Dismiss(messages.RETRY, str(error))
        self._session = Session(launcher_ip, self._port, self._secret)
        return await self._session.run(partial(self._prepare, own_ip, launcher_ip))

    async def _prepare(self, own_ip: str, launcher_ip: str, welcome: Welcome, listener: Listener) -> tuple[Host, Offer]:
        per_host = {"device_ids": None, "advertise_address": None}
        is_same_model = self._joining.own_settings.get("model") in (None, welcome.config["model"])
        other_model = {} if is_same_model else {"revision": None}
        config = Config.model_validate(welcome.config | per_host | other_model | self._joining.own_settings)
        config, draft_revision = self._with_own_draft_model(config, welcome)
        await asyncio.to_thread(require, config.device, built_in_runner=config.runner == BUILT_IN_RUNNER)
        inventory = await asyncio.to_thread(take_inventory, config.device, config.device_ids, count_workers(config))
        # After an earlier session, memory that looks taken may be that session's weights, which are about to go.
        check_room = None if self._has_joined else partial(check_joining_host, HostSpec(inventory, self._joining.role))
        try:
            any_length = config.model_copy(update={"max_model_len": None})
            files = await asyncio.to_thread(
                prepare_model, any_length, check_room=check_room, draft_revision=draft_revision
            )
        except NoRoom:
            raise
        except DraftRefused as error:
            raise Refused(f"{error} If this host keeps it elsewhere, name it with --draft-model.") from None
        except Refused as error:
            raise Refused(f"{error} If this host keeps the cluster's model elsewhere, name it with --model.") from None
        content = await asyncio.to_thread(content_digest, files)
        protocol, port = config.cache_transfer_protocol, config.cache_transfer_port
        peers = peer_settings(protocol, own_ip, config.advertise_address, port, self._secret)
        host = Host(config, inventory, listener)
        draft, speculation = files.settings.draft, welcome.settings.speculation
        host.settings = replace(
            welcome.settings,
            model_path=str(files.folder),
            fingerprint=files.fingerprint,
            speculation=speculation and replace(speculation, draft=draft),
        )
        # Unless they are named, a CPU's devices are only the most that its cores can be split into.
        workers = inventory.most_workers if config.device_ids or inventory.environment else 0
        return host, Offer(
            agent=self._id,
            name=self._joining.name,
            role=self._joining.role,
            inventory=inventory,
            workers=workers,
            model_config=files.config,
            content=content,
            block_size=config.block_size,
            peers=peers,
            launcher_address=launcher_ip,
            draft_content=draft.content if draft else b"",
        )

    def _with_own_draft_model(self, config: Config, welcome: Welcome) -> tuple[Config, str | None]:
        """Also gives the commit to fetch, which is the launcher's."""
        own, speculation = self._joining.draft_model, welcome.settings.speculation
        if not (config.speculative_config and speculation and speculation.draft):
            if own:
                raise Refused("The cluster has no draft model: drop --draft-model from `join`.")
            return config, None
        if own in (None, config.draft_model):
            return config, speculation.draft.commit
        wanted = config.speculative_config.model_copy(update={"model": own})
        return config.model_copy(update={"speculative_config": wanted}), None
