"""Gives each cache manager its task, once the workers on its host have reported their KV shape and free memory."""

from collections import Counter

from cache_manager.keys import digest
from ipc.errors import Refused
from ipc.kv import KVShape
from ipc.messages import Loaded, Manage
from launcher.config import Config
from launcher.console import stage
from launcher.hosts.roster import Hosts
from launcher.plan import ReplicaPlan, with_counts
from launcher.rules import reserved_bytes
from launcher.sizing import readable, size_pools


class PoolTasks:
    def __init__(self, config: Config, content: bytes, hosts: Hosts) -> None:
        self._config, self._content, self._hosts = config, content, hosts
        self.model_identity = b""
        self._whole: KVShape | None = None
        self._replica_bytes: dict[tuple[str, str], int] = {}  # by host and role

    def make(self, node: str, replicas: list[tuple[str, list[Loaded]]]) -> dict[str, Manage]:
        """`replicas` has each one's role, and its ranks' reports. The tasks are by role."""
        config, host, first = self._config, self._hosts.by_node[node], replicas[0][1][0]
        if self._whole is None:
            stage("profile", f"{first.description}; steps need up to {readable(first.working_bytes)} on each device")
        elif first.shape.whole() != self._whole:
            raise Refused(f"Its workers keep KV as {first.shape.whole()}, and the cluster's as {self._whole}.")
        shapes = {role: [rank.shape for rank in ranks] for role, ranks in replicas}
        free, cards = host.free_bytes(), []
        for rank in (rank for _, ranks in replicas for rank in ranks):
            if rank.free_bytes is None:
                free -= rank.working_bytes
            else:
                cards.append((rank.shape, rank.free_bytes - rank.working_bytes - reserved_bytes(config)))
        counts = Counter(role for role, _ in replicas)
        sizes = size_pools(with_counts(config, counts), shapes, max(free, 0), cards)
        blocks, size = sizes.device_blocks, config.block_size
        self._replica_bytes |= {(node, role): 0 if cards else sizes.replica_bytes(role, size) for role in shapes}
        if self._whole is None:
            total = sum(sizes.replica_bytes(role, size) for role, _ in replicas)
            tier = f"; {sizes.host_blocks} blocks in each host pool" if sizes.host_blocks else ""
            stage("pool", f"{blocks} blocks of {size} tokens on each device, up to {readable(total)} in all{tier}")
            whole = self._whole = first.shape.whole()
            kv = f"{config.runner} {whole.layout} {whole.layers} {whole.heads} {whole.head_bytes} {size}"
            self.model_identity = digest(self._content, kv.encode())
        store = config.kvcache_storage_backend, config.kvcache_storage_url
        return {
            role: Manage(
                role, size, shapes[role], blocks, sizes.host_blocks, *store, self.model_identity, host.peers(role)
            )
            for role in shapes
        }

    def check_memory(self, old: list[ReplicaPlan], new: list[ReplicaPlan]) -> None:
        """Refuse new pools that their host's memory cannot hold."""
        more: Counter[str] = Counter()
        for plans, sign in ((new, 1), (old, -1)):
            for plan in plans:
                more[plan.node] += sign * self._replica_bytes.get((plan.node, plan.role), 0)
        for node, needed in more.items():
            if needed > (free := self._hosts.by_node[node].free_bytes()):
                raise Refused(
                    f"The new pools need {readable(needed)}, but {readable(free)} of memory is free"
                    f"{f' on {node}' if node else ''}: ask for fewer replicas, or start the cluster with smaller pools."
                )
