"""Gives each cache manager its task, once the workers on its host have reported their KV shape and free memory."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from cache_manager.keys import digest
from ipc.errors import Refused
from ipc.kv import KVShape
from ipc.messages import Loaded, Manage
from ipc.sizes import readable
from launcher.control.capacity import Capacity
from launcher.host.links.roster import Hosts
from launcher.log.console import stage
from launcher.planning.plan import ReplicaPlan, runs_draft_model, with_counts
from launcher.planning.sizing import PoolSizes, draft_blocks, pool_room, size_pools, weight_bytes
from launcher.settings.rules import Resolved

log = logging.getLogger(__name__)


class PoolTasks:
    def __init__(
        self, config: Resolved, content: bytes, hosts: Hosts, capacity: Capacity, on_shorter: Callable[[int], None]
    ) -> None:
        self._config, self._content, self._hosts, self._capacity = config, content, hosts, capacity
        self._on_shorter = on_shorter
        self.model_identity = b""
        self._whole: KVShape | None = None
        self._host_bytes: dict[tuple[str, str], int] = {}  # that one more replica takes, by host and role
        self._card_bytes: dict[tuple[str, str], int] = {}  # likewise, on each of its cards

    def make(self, node: str, replicas: list[tuple[str, list[Loaded]]]) -> dict[str, Manage]:
        """`replicas` has each one's role, and its ranks' reports. The tasks are by role."""
        config, host, first = self._config, self._hosts.by_node[node], replicas[0][1][0]
        if self._whole is None:
            stage("profile", f"{first.description}; steps need up to {readable(first.working_bytes)} on each device")
        elif first.shape.whole() != self._whole:
            raise Refused(f"Its workers keep KV as {first.shape.whole()}, and the cluster's as {self._whole}.")
        for words in dict.fromkeys(filter(None, (ranks[0].speculation for _, ranks in replicas))):
            log.info("speculation%s: %s", f" on host {node}" if node else "", words)
        try:
            sizes = self._size(node, replicas)
        except Refused as error:
            raise Refused(f"On host {node}: {error}" if node else str(error)) from None
        shapes, blocks, size = sizes.shapes, sizes.device_blocks, config.block_size
        if choice := sizes.shortened:
            log.log(choice.level, "chose %s%s", f"for host {node} " if node else "", choice)
            self._config = config.model_copy(update={"max_model_len": choice.value})
            self._on_shorter(choice.value)
        if self._whole is None:
            total = sum(sizes.replica_bytes(role, config) for role, _ in replicas)
            tier = f"; {sizes.host_blocks} blocks in each host pool" if sizes.host_blocks else ""
            tier += f"; {draft_blocks(blocks, size)} blocks in each draft pool" if config.draft else ""
            stage("pool", f"{blocks} blocks of {size} tokens on each device, up to {readable(total)} in all{tier}")
            whole = self._whole = first.shape.whole()
            kv = f"{config.runner} {whole.layout} {whole.layers} {whole.heads} {whole.head_bytes} {size}"
            self.model_identity = digest(self._content, kv.encode())
        store = config.kvcache_storage_backend, config.kvcache_storage_url
        tasks = {
            role: Manage(
                role, size, shapes[role], blocks, sizes.host_blocks, *store, self.model_identity, host.peers(role)
            )
            for role in shapes
        }
        for role in shapes:
            if config.draft and runs_draft_model(role, 0):
                tasks[role] = replace(
                    tasks[role], draft_shape=config.draft.shape, draft_blocks=draft_blocks(blocks, size)
                )
        return tasks

    def _size(self, node: str, replicas: list[tuple[str, list[Loaded]]]) -> PoolSizes:
        config = with_counts(self._config, Counter(role for role, _ in replicas))
        if self._capacity.has_served:  # Clients rely on the limit by now, and any request may move to these pools.
            config = config.model_copy(update={"may_shorten": False})
        free, by_card = self._hosts.by_node[node].free_bytes(), defaultdict(list)
        for rank in (rank for _, ranks in replicas for rank in ranks):
            if rank.free_bytes is None:
                free -= rank.working_bytes
            else:
                by_card[rank.device].append(rank)
        site, pools = self._capacity.sites.get(node), self._capacity.count_pools(node)  # A leaving host has no site.
        cards = [
            (rank.shape, pool_room(config, ranks, site.inventory.slots(card) if site else len(ranks), pools[card]))
            for card, ranks in by_card.items()
            for rank in ranks
        ]
        shapes = {role: [rank.shape for rank in ranks] for role, ranks in replicas}
        sizes = size_pools(config, shapes, max(free, 0), cards)
        for role, ranks in replicas:
            taken = sizes.replica_bytes(role, config) + sum(rank.working_bytes for rank in ranks)
            if by_card:
                self._card_bytes[node, role] = taken // len(ranks) + weight_bytes(by_card[ranks[0].device])
            else:
                self._host_bytes[node, role] = taken  # Its workers map the weights that are there.
        return sizes

    def check_memory(self, old: list[ReplicaPlan], new: list[ReplicaPlan]) -> None:
        """Refuse new replicas that their host's or their cards' memory cannot hold."""
        on_hosts: Counter[str] = Counter()
        for plans, sign in ((new, 1), (old, -1)):
            for plan in plans:
                on_hosts[plan.node] += sign * self._host_bytes.get((plan.node, plan.role), 0)
        for node, needed in on_hosts.items():
            if needed > (free := self._hosts.by_node[node].free_bytes()):
                raise _too_little(needed, free, node)
        on_cards = self._on_cards(new) - self._on_cards(self._capacity.lately_placed)
        for node, host in self._hosts.by_node.items():
            for card in host.report().cards:
                if card.total_bytes is None or card.used_bytes is None:
                    continue  # Then a pool that does not fit fails its own replica.
                if (needed := on_cards[node, card.device]) > (free := card.total_bytes - card.used_bytes):
                    raise _too_little(needed, free, f"{card.device} of {node}" if node else card.device)

    def _on_cards(self, plans: list[ReplicaPlan]) -> Counter[tuple[str, str]]:
        """The bytes that they take, by host and card."""
        taken: Counter[tuple[str, str]] = Counter()
        for plan in plans:
            for card in plan.devices:
                taken[plan.node, card] += self._card_bytes.get((plan.node, plan.role), 0)
        return taken


def _too_little(needed: int, free: int, place: str) -> Refused:
    return Refused(
        f"The new replicas need {readable(needed)}, but {readable(free)} of memory is free{place and f' on {place}'}: "
        "free some, ask for fewer replicas, or start the cluster with smaller pools."
    )
