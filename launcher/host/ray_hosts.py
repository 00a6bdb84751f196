"""Lets Ray place the hosts: a placement group with a bundle for each, and in it an actor that runs `paddock join`.

Ray puts a lost node's bundle on another node, where it gets a new actor. The group and the actors are detached, so
they outlive this process. The group is named `paddock-MODEL-FLAGS-RANDOM`, with digests for the first two. By these a
new first launcher finds it, and by the heartbeats that its actors get it tells whether another still leads them.
"""

import logging
import os
import secrets
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cache_manager.keys import digest
from ipc.errors import Refused
from launcher.devices.inventory import Inventory
from launcher.host.ray_actor import EXIT_S, Charter, HostActor, Presence, Reply, Term
from launcher.planning.plan import HostSpec, ReplicaPlan, count_workers, lay_out
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_LOOK_S = 0.5
_ABANDONED_S = 3.0  # without a heartbeat
_ANSWER_S = 5.0
_ERRORS_S = 10.0  # for the agents to give up first, and tell their clients why


class RayHosts:
    """Every call blocks, so it is made in a thread."""

    def __init__(self, config: Config, cluster: bytes) -> None:
        """`cluster` is the digest of the model and the flags."""
        self._config = config
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(config.ray_address, namespace="paddock", log_to_driver=False, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise Refused(f"Cannot reach Ray at {config.ray_address} ({cause}): check --ray-address.") from None
        self.own_ip: str = ray.util.get_node_ip_address()
        self._resource = config.device.upper()
        self._serving = _serving_words(config)
        self._model_prefix = f"paddock-{digest(config.model_names[0].encode()).hex()[:8]}-"
        self._prefix = f"{self._model_prefix}{digest(cluster, *map(str.encode, self._serving)).hex()[:16]}-"
        self._term = Term(0, secrets.token_hex(16))
        self._group: Any = None
        self._charter: Charter | None = None
        self._actors: dict[int, Any] = {}  # by bundle
        self._heartbeats: dict[int, Any] = {}  # those that are not answered yet

    def acquire(self, token: str | None) -> Charter:
        """Take over the actors of an earlier launcher, or ask for new ones."""
        groups = [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]
        names = [each["name"] for each in groups if each["name"].startswith(self._model_prefix)]
        outdated = []
        for name in sorted(names, key=lambda each: not each.startswith(self._prefix)):
            with suppress(ValueError):  # It has been removed meanwhile.
                group = ray.util.get_placement_group(name)
                actors = _find_actors(name, group.bundle_count)
                if not actors:  # All have died, and no launcher has replaced them.
                    outdated.append((group, actors))
                elif found := _find_abandoned(actors):
                    self._term = self._term._replace(number=max(self._term.number, found.term.number + 1))
                    if name.startswith(self._prefix) and token in (None, found.charter.token):
                        log.info("taking over %d host(s) that Ray has kept", len(actors))
                        return self._lead(group, found.charter)
                    outdated.append((group, actors))
        for group, actors in outdated:
            log.warning("ending %d host(s) that an earlier cluster of this model has left on Ray", len(actors))
            self._remove(group, actors)
        return self._create(token or secrets.token_hex(32), patience_s=_ANSWER_S if outdated else 0)

    def heartbeat(self, address: str) -> list[Reply]:
        """Tell the actors where this launcher is, and replace the dead. Returns the replies since the last call."""
        replies = []
        for bundle in self._actors:
            if bundle in self._heartbeats and ray.wait([self._heartbeats[bundle]], timeout=0)[0]:
                replies += (answered := _results([self._heartbeats.pop(bundle)]))
                if not answered:
                    self._actors[bundle] = self._get_actor(bundle)
            if bundle not in self._heartbeats:
                self._heartbeats[bundle] = self._actors[bundle].heartbeat.remote(self._term, address)
        return replies

    def remove(self) -> None:
        try:
            if self._group:
                self._remove(self._group, list(self._actors.values()))
        except RayError as error:
            log.warning("Ray's hosts could not be removed, and end by themselves after --startup-timeout: %s", error)

    def _remove(self, group: Any, actors: list[Any]) -> None:
        """Unless a later launcher has taken them over. An actor that has no node is not waited for."""
        is_placed = ray.util.placement_group_table(group)["state"] == "CREATED"
        calls = [actor.release.remote(self._term) for actor in actors]
        answered = _await_all(calls, EXIT_S if is_placed else _ABANDONED_S)
        if not any(reply.is_replaced for reply in answered):
            ray.util.remove_placement_group(group)

    def _create(self, token: str, patience_s: float) -> Charter:
        config, name = self._config, self._prefix + secrets.token_hex(4)
        free, by_node = self._await_room(patience_s)
        bundles, words = [], []
        for index, (node, plans) in enumerate(by_node.items()):
            workers, roles = sum(len(plan.devices) for plan in plans), {plan.role for plan in plans}
            # CPU workers split their host's cores, so they take all that Ray has free there.
            bundles.append({self._resource: free[node] if self._resource == "CPU" else workers})
            words.append([f"--name=ray-{index}", f"--device-ids={','.join(map(str, range(workers)))}", *self._serving])
            words[-1] += [f"--splitwise-role={role}" for role in roles if len(roles) == 1]
        group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD", name=name, lifetime="detached")
        log.info("asked Ray for %d host(s): %s", len(bundles), bundles)
        return self._lead(group, Charter(name, token, words, config.host_timeout + config.startup_timeout + _ERRORS_S))

    def _lead(self, group: Any, charter: Charter) -> Charter:
        self._group, self._charter = group, charter
        self._actors = {bundle: self._get_actor(bundle) for bundle in range(len(charter.words))}
        return charter

    def _get_actor(self, bundle: int) -> Any:
        """Ray's own restarts are not used: it would go on trying after the group has been removed."""
        assert self._charter
        if ray.util.placement_group_table(self._group)["state"] == "REMOVED":
            raise Refused("their placement group has been removed.")
        wanted = dict(self._group.bundle_specs[bundle])
        actor: Any = ray.remote(HostActor).options(
            name=f"{self._charter.group}-{bundle}",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=wanted.pop("CPU", 0),
            num_gpus=wanted.pop("GPU", 0),
            resources=wanted,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
        )
        return actor.remote(self._charter, self._term, bundle, int(wanted.get("XPU", 0)))

    def _await_room(self, patience_s: float) -> tuple[dict[str, int], dict[str, list[ReplicaPlan]]]:
        """Ray takes a moment to count a removed group's resources as free."""
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            with suppress(Refused):
                return (free := _free_by_node(self._resource)), self._place(free)
            time.sleep(_LOOK_S)
        return (free := _free_by_node(self._resource)), self._place(free)

    def _place(self, free: dict[str, int]) -> dict[str, list[ReplicaPlan]]:
        kind = self._config.device
        hosts = {
            node: HostSpec(Inventory(kind, [f"{kind}:{index}" for index in range(count)], [0], {}, {}))
            for node, count in free.items()
        }
        try:
            plans = lay_out(self._config, hosts)
        except Refused:
            raise Refused(
                f"This layout needs {count_workers(self._config)} of Ray's {self._resource} resource, each replica on "
                f"one node, but the nodes have {list(free.values()) or 'none'} free: add nodes, ask for fewer "
                "workers, or name another --device."
            ) from None
        by_node = defaultdict(list)
        for plan in plans:
            by_node[plan.node].append(plan)
        return by_node


def _serving_words(config: Config) -> list[str]:
    """A cluster that has TLS has it on every port, so each node needs the same files."""
    if not config.ray_http_port:
        return []
    files = {"--ssl-certfile": config.ssl_certfile, "--ssl-keyfile": config.ssl_keyfile}
    tls = [f"{flag}={os.path.abspath(os.path.expanduser(path))}" for flag, path in files.items() if path]
    return [f"--host={config.host}", f"--port={config.ray_http_port}", *tls]


def _free_by_node(resource: str) -> dict[str, int]:
    free = ray._private.state.available_resources_per_node()  # Ray's developer API; the public one gives only sums.
    return {node: int(each[resource]) for node, each in free.items() if each.get(resource, 0) >= 1}


def _find_actors(group: str, bundles: int) -> list[Any]:
    actors = []
    for bundle in range(bundles):
        with suppress(ValueError):  # It has died.
            actors.append(ray.get_actor(f"{group}-{bundle}"))
    return actors


def _find_abandoned(actors: list[Any]) -> Presence | None:
    """None if another launcher leads these actors, or none of them runs."""
    expected_s = 0.0
    while True:
        calls = [actor.describe.remote() for actor in actors]
        ray.wait(calls, timeout=_ANSWER_S)
        presences: list[Presence] = _await_all(calls, _LOOK_S)
        if not presences or (silent_s := min(each.silent_s for each in presences)) < expected_s:
            return None
        if silent_s > _ABANDONED_S:
            return max(presences, key=lambda each: each.term)
        expected_s = silent_s + _LOOK_S
        time.sleep(_LOOK_S)


def _await_all(calls: list[Any], timeout_s: float) -> list[Any]:
    return _results(ray.wait(calls, num_returns=len(calls), timeout=timeout_s)[0]) if calls else []


def _results(calls: list[Any]) -> list[Any]:
    """Of calls that have ended. One that was lost with its node has none."""
    results = []
    for call in calls:
        with suppress(RayError):
            results.append(ray.get(call))
    return results
