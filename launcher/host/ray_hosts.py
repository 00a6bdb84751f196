"""Lets Ray place the hosts: a placement group with a bundle for each, and in it an actor that runs `paddock join`.

Ray puts a lost node's bundle on another node and starts its actor again. The actors and the group belong to this
process's Ray job, so they end with the launcher, however it ends.
"""

import logging
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ipc.command import python_command, start
from ipc.errors import Refused
from launcher.devices.discovery import refusal
from launcher.devices.found import Absent
from launcher.devices.inventory import Inventory
from launcher.devices.xpu_claims import claim_xpus
from launcher.host.links.addresses import TOKEN_VARIABLE
from launcher.planning.plan import HostSpec, ReplicaPlan, count_workers, lay_out
from launcher.settings.config import Config

log = logging.getLogger(__name__)
_REFUSED = 2  # the exit status
_actors: list[Any] = []  # An actor ends when its handle is dropped.


class HostActor:
    def run(self, words: list[str], token: str, xpus: int) -> str:
        """Returns why the agent was refused. Ray has made visible the GPUs that it granted, but only counts XPUs."""
        try:
            with claim_xpus(xpus) if xpus else nullcontext():
                return self._run_agent(words, token)
        except Absent as absent:
            return str(refusal("xpu", absent))

    def _run_agent(self, words: list[str], token: str) -> str:
        command = python_command("launcher", "join", *words)
        line = ""
        with start(command, env=os.environ | {TOKEN_VARIABLE: token}, stderr=subprocess.PIPE) as agent:
            for data in agent.stderr or []:
                line = data.decode(errors="backslashreplace")
                print(line, end="", file=sys.stderr)
        if agent.returncode != _REFUSED:
            os._exit(1)  # Ray starts the actor again.
        return line.removeprefix("paddock: ").strip()


class RayHosts:
    """Every call blocks, so it is made in a thread."""

    def __init__(self, config: Config) -> None:
        self._config = config
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(config.ray_address, log_to_driver=False, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise Refused(f"Cannot reach Ray at {config.ray_address} ({cause}): check --ray-address.") from None
        self.own_ip: str = ray.util.get_node_ip_address()
        self._resource = config.device.upper()
        self._free = _free_by_node(self._resource)
        self._plans = self._place()
        self.refusals: list[Future[str]] = []  # for each agent; one ends only if its agent cannot join

    @property
    def count(self) -> int:
        return len(self._plans)

    def start(self, launcher: str, token: str) -> None:
        bundles = [{self._resource: self._granted(node)} for node in self._plans]
        group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        log.info("asked Ray for %d host(s): %s", self.count, bundles)
        for index, plans in enumerate(self._plans.values()):
            workers, roles = sum(len(plan.devices) for plan in plans), {plan.role for plan in plans}
            words = [launcher, f"--name=ray-{index}", f"--device-ids={','.join(map(str, range(workers)))}"]
            words += [f"--splitwise-role={role}" for role in roles if len(roles) == 1]
            wanted = dict(bundles[index])
            actor: Any = ray.remote(HostActor).options(
                num_cpus=wanted.pop("CPU", 0),
                num_gpus=wanted.pop("GPU", 0),
                resources=wanted,
                max_restarts=-1,
                max_task_retries=-1,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            _actors.append(actor.remote())
            self.refusals.append(_actors[-1].run.remote(words, token, wanted.get("XPU", 0)).future())

    def _granted(self, node: str) -> int:
        """CPU workers split their host's cores, so they take all that Ray has free there."""
        workers = sum(len(plan.devices) for plan in self._plans[node])
        return self._free[node] if self._resource == "CPU" else workers

    def _place(self) -> dict[str, list[ReplicaPlan]]:
        kind = self._config.device
        hosts = {
            node: HostSpec(Inventory(kind, [f"{kind}:{index}" for index in range(free)], [0], {}, {}))
            for node, free in self._free.items()
        }
        try:
            plans = lay_out(self._config, hosts)
        except Refused:
            raise Refused(
                f"This layout needs {count_workers(self._config)} of Ray's {self._resource} resource, each replica on "
                f"one node, but the nodes have {list(self._free.values()) or 'none'} free: add nodes, ask for fewer "
                "workers, or name another --device."
            ) from None
        by_node = defaultdict(list)
        for plan in plans:
            by_node[plan.node].append(plan)
        return by_node


def _free_by_node(resource: str) -> dict[str, int]:
    free = ray._private.state.available_resources_per_node()  # Ray's developer API; the public one gives only sums.
    return {node: int(each[resource]) for node, each in free.items() if each.get(resource, 0) >= 1}
