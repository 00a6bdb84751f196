"""A joined host's part in one cluster. It outlasts a lost connection, and a change of the first launcher."""

import logging

from launcher.host.host import Host
from launcher.host.joining import Joining, Prepared
from launcher.host.links.addresses import peer_settings
from launcher.host.links.session import Session
from launcher.host.ports import Ports
from launcher.model.versions import LocalModel
from launcher.protocol.control import Record
from launcher.protocol.front_ends import Standing
from launcher.protocol.hosts import BEAT_S, Admitted, Beat, Leave, Mail, Offer, Welcome
from launcher.protocol.mail import Envelope

log = logging.getLogger(__name__)


class Member:
    def __init__(
        self, launcher: str, joining: Joining, prepared: Prepared, welcome: Welcome, ports: Ports | None
    ) -> None:
        """`launcher` is this process's random id. It closes `ports` when it ends."""
        self._launcher, self._joining, self._prepared, self._ports = launcher, joining, prepared, ports
        self.config, self._cluster, self._updated_to = prepared.config, welcome.cluster, b""
        self.host = Host(prepared.config, prepared.inventory, ports, self._post, self._report)
        self.host.models.add(LocalModel(prepared.settings, welcome.model))
        speculation = welcome.settings.speculation
        names = welcome.config["model"], speculation.draft.name if speculation and speculation.draft else ""
        own = joining.own_settings.get("model"), joining.draft_model
        self.host.models.own_copies = {name: str(folder) for name, folder in zip(names, own, strict=True) if folder}
        self.session: Session | None = None  # while it is admitted
        self.away_s = 0.0  # since it last was
        self._record: Record | None = None
        self._is_leaving = self._has_announced = False
        self._report_wait_s = 0.0

    def offer(self, own_ip: str, first_host_ip: str, secret: bytes, *, with_record: bool) -> Offer:
        config, inventory, files = self.config, self._prepared.inventory, self._prepared.files
        protocol, port = config.cache_transfer_protocol, config.cache_transfer_port
        return Offer(
            launcher=self._launcher,
            name=self._joining.name,
            role=self._joining.role,
            inventory=inventory,
            # Unless they are named, a CPU's devices are only the most that its cores can be split into.
            workers=inventory.most_workers if config.device_ids or inventory.environment else 0,
            model_config=files.config,
            content=self._prepared.content,
            block_size=config.block_size,
            peers=peer_settings(protocol, own_ip, config.advertise_address, port, secret),
            first_host_address=first_host_ip,
            draft_content=files.settings.draft.content if files.settings.draft else b"",
            serves_clients=self._ports is not None,
            node=self.host.front_ends.node or None,
            record=self._record if with_record else None,
        )

    def carry_over(self, welcome: Welcome) -> bool:
        """Whether this host's processes are fit for the first launcher that has welcomed it."""
        if self._updated_to and welcome.likeness == self._updated_to:
            self._cluster = welcome.cluster
        return welcome.cluster == self._cluster

    def obey(self, session: Session, message: object) -> None:
        match message:
            case Admitted():
                self._enter(session, message.node)
            case _ if session is not self.session:
                pass
            case Mail():
                for envelope in message.envelopes:
                    self.host.deliver(envelope)
            case Beat():
                self._updated_to = message.updated_to
            case Record():
                self._record = message
            case Standing():
                self.host.front_ends.set_standing(message)

    def leave(self) -> None:
        self._is_leaving = True
        self.host.front_ends.drain()
        if self.session:
            self.session.send(Leave())

    def tick(self, elapsed_s: float) -> None:
        self.host.tick(elapsed_s)
        self.away_s = 0.0 if self.session else self.away_s + elapsed_s
        self._report_wait_s -= elapsed_s
        if self._report_wait_s <= 0:
            self._report()
        if self._ports and self.host.front_ends.serving.is_set() and not self._has_announced:
            self._has_announced = True
            log.info("serving clients at %s", self._ports.url)

    async def close(self, reason: str, *, flush: bool) -> None:
        if self._ports:
            self._ports.close()
        await self.host.close(reason, flush=flush)

    def _enter(self, session: Session, node: str) -> None:
        self.session, self.host.front_ends.node = session, node
        # The controller dropped this host's jobs when it lost the host, so even the same one must recall them.
        self.host.front_ends.recall(None)
        log.info("joined the cluster")
        self._report()
        if self._is_leaving:
            session.send(Leave())

    def _post(self, envelope: Envelope) -> None:
        """Without a session it is dropped, since the controller asks for all that it needs when this host is back."""
        if self.session:
            self.session.outbox.post(envelope)

    def _report(self) -> None:
        self._report_wait_s = BEAT_S
        if self.session:
            self.session.send(self.host.report())
