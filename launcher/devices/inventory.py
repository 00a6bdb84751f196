"""What this host offers to a cluster."""

from ipc.codec import message
from launcher.machine import allowed_cores


@message
class Inventory:
    kind: str  # cpu, gpu or xpu
    devices: list[str]  # such as "gpu:0", by their index among those that the children see
    cores: list[int]  # that workers may run on
    near_cores: dict[str, list[int]]  # by device. One that is not here is equally near all cores.
    environment: dict[str, str]  # for every child


def take_inventory(kind: str, device_ids: list[int] | None, workers: int) -> Inventory:
    """A CPU device is a share of the cores. There is one for each core, or for each worker if those are more."""
    cores = allowed_cores()
    ids = range(max(len(cores), workers)) if device_ids is None else device_ids
    return Inventory(kind, [f"{kind}:{index}" for index in ids], cores, {}, {})
