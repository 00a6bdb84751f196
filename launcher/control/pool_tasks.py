"""Gives each cache manager its task, once the workers on its host have reported their KV shape and free memory."""

from collections import Counter, defaultdict
from dataclasses import replace

from cache_manager.keys import digest
from ipc.errors import Refused
from ipc.messages import Loaded, Manage, PeerSettings
from ipc.sizes import readable
from launcher.control.effects import Effects
from launcher.control.state import ModelState, State
from launcher.control.units import Manager
from launcher.planning.plan import runs_draft_model, with_counts
from launcher.planning.sizing import PoolSizes, draft_blocks, pool_room, size_pools, weight_bytes
from launcher.protocol.control import HostJoined
from launcher.protocol.events import Stage
from launcher.protocol.names import manager_name


def peers_of(host: HostJoined, role: str, serial: int) -> PeerSettings | None:
    """A model has up to two cache managers on a host, and each takes three ports. The next model's come after them."""
    if not (host.peers and host.peers.port):
        return host.peers
    first_of_model = 0 if serial % 2 else 2  # Successive models alternate between two sets of ports.
    index = first_of_model + 1 if role == "decode" else first_of_model
    return replace(host.peers, port=host.peers.port + 3 * index)


class PoolTasks:
    def __init__(self, state: State, effects: Effects) -> None:
        self._state, self._effects = state, effects

    def make(self, model: ModelState, node: str, replicas: list[tuple[str, list[Loaded]]]) -> dict[str, Manage]:
        """`replicas` has each one's role, and its ranks' reports. The tasks are by role."""
        effects, config, first = self._effects, model.config, replicas[0][1][0]
        if model.sizing.whole is None:
            text = f"{first.description}; steps need up to {readable(first.working_bytes)} on each device"
            self._tell_stage("profile", text)
        elif first.shape.whole() != model.sizing.whole:
            raise Refused(f"Its workers keep KV as {first.shape.whole()}, and the cluster's as {model.sizing.whole}.")
        for words in dict.fromkeys(filter(None, (ranks[0].speculation for _, ranks in replicas))):
            effects.log(f"speculation{node and f' on host {node}'}: {words}")
        try:
            sizes = self._size(model, node, replicas)
        except Refused as error:
            raise Refused(f"On host {node}: {error}" if node else str(error)) from None
        shapes, blocks, size = sizes.shapes, sizes.device_blocks, config.block_size
        if choice := sizes.shortened:
            effects.log(f"chose {node and f'for host {node} '}{choice}", choice.level)
            model.sizing = replace(model.sizing, max_model_len=choice.value)
        if model.sizing.whole is None:
            plans = [plan for plan in self._state.plans if plan.node == node and plan.role in shapes]
            total = sum(sizes.replica_bytes(plan.role, config) for plan in plans)
            tier = f"; {sizes.host_blocks} blocks in each host pool" if sizes.host_blocks else ""
            tier += f"; {draft_blocks(blocks, size)} blocks in each draft pool" if config.draft else ""
            text = f"{blocks} blocks of {size} tokens on each device, up to {readable(total)} in all{tier}"
            self._tell_stage("pool", text)
            whole = first.shape.whole()
            kv = f"{config.runner} {whole.layout} {whole.layers} {whole.heads} {whole.head_bytes} {size}"
            model.sizing = replace(model.sizing, whole=whole, model_identity=digest(model.spec.content, kv.encode()))
        identity = model.sizing.model_identity
        tasks = {
            role: Manage(role, size, shapes[role], blocks, sizes.host_blocks, None, "", identity) for role in shapes
        }
        for role in shapes:
            if config.draft and runs_draft_model(role, 0):
                tasks[role] = replace(
                    tasks[role], draft_shape=config.draft.shape, draft_blocks=draft_blocks(blocks, size)
                )
        return tasks

    def with_secrets(self, task: Manage, manager: Manager) -> Manage:
        """Add the store's URL and the secret of the hosts' links, which the record must not hold."""
        state, config = self._state, self._state.config
        peers = peers_of(state.hosts[manager.node].offer, task.role, state.models[manager.model].spec.serial)
        return replace(
            task, store_backend=config.kvcache_storage_backend, store_url=config.kvcache_storage_url, peers=peers
        )

    def _size(self, model: ModelState, node: str, replicas: list[tuple[str, list[Loaded]]]) -> PoolSizes:
        state, host = self._state, self._state.hosts[node]
        # Once it has served, clients rely on the limit, and any request may move to these pools.
        may_shorten = (
            model.config.may_shorten and not model.sizing.is_final and (state.is_updating or not state.has_served)
        )
        config = with_counts(model.config, Counter(role for role, _ in replicas)).model_copy(
            update={"max_model_len": model.sizing.max_model_len, "may_shorten": may_shorten}
        )
        free, by_card = host.memory.host_bytes, defaultdict(list)
        for rank in (rank for _, ranks in replicas for rank in ranks):
            if rank.free_bytes is None:
                free -= rank.working_bytes
            else:
                by_card[rank.device].append(rank)
        # In an update the replicas load one at a time, and must leave room for the rest.
        workers = sum(len(ranks) for _, ranks in replicas)
        if state.is_updating:
            free = free * workers // max(sum(len(plan.devices) for plan in state.plans if plan.node == node), workers)
        with_pools = (each for each in state.replicas.values() if each.node == node and each.name in each.manager.pools)
        pools = Counter(device for each in with_pools for device in each.plan.devices)
        cards = [
            (rank.shape, pool_room(config, ranks, host.offer.inventory.slots(card), pools[card]))
            for card, ranks in by_card.items()
            for rank in ranks
        ]
        shapes = {role: [rank.shape for rank in ranks] for role, ranks in replicas}
        sizes = size_pools(config, shapes, max(free, 0), cards)
        for role, ranks in replicas:
            taken = sizes.replica_bytes(role, config) + sum(rank.working_bytes for rank in ranks)
            if by_card:
                weights = weight_bytes(by_card[ranks[0].device])
                model.sizing.card_bytes[manager_name(role, node)] = taken // len(ranks) + weights
            else:
                model.sizing.host_bytes[manager_name(role, node)] = taken  # Its workers map the weights that are there.
        return sizes

    def _tell_stage(self, name: str, text: str) -> None:
        if self._state.has_served:
            self._effects.log(f"{name} of the new model: {text}")
        else:
            self._effects.report(Stage(name, text))
