"""NVIDIA cards, as NVML shows them. NVML creates no context on a card."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from launcher.devices.found import VISIBLE_DEVICES, Absent, Found, Unusable, select_visible
from launcher.devices.paddle_build import Gpu, find_paddle, gpu_extra

ENVIRONMENT: dict[str, str] = {}  # for every child
_MASK_WORDS = 64  # of 64 cores each
_FIRST_DRIVER_WITH_SEVERAL_MIG = 570


@dataclass(frozen=True)
class _Unit:
    """A whole card, or one compute instance of a card under MIG."""

    found: Found
    card_index: int
    card_uuid: str
    gpu_instance: int | None = None
    compute_instance: int | None = None


def find_cards() -> list[Found]:
    """The cards that CUDA_VISIBLE_DEVICES leaves, in its order."""
    nvml, variable = _nvml(), VISIBLE_DEVICES["gpu"]
    # Unlike CUDA, NVML counts cards that a scheduler's control group forbids, or that have fallen off the bus.
    handles = [_optional(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount())]
    try:
        units = [unit for index, card in enumerate(filter(None, handles)) for unit in _units(index, card)]
    except nvml.NVMLError as error:
        raise Unusable(f"an NVIDIA card does not answer ({error}): see what `nvidia-smi` says") from None
    if not units:
        raise Absent("the NVIDIA driver shows no card")
    visible = [unit.found for unit in units]
    if variable in os.environ:
        visible = select_visible(variable, os.environ[variable], lambda entry: _look_up(units, entry))
    by_identity = {unit.found.identity: unit for unit in units}
    return [unit.found for unit in _enumerable([by_identity[card.identity] for card in visible])]


def read_cards(identities: list[str]) -> list[tuple[str, int | None, int | None, int | None]]:
    """Each card's name, used and total bytes, and load in percent. MIG has no load, and a lost card nothing."""
    nvml = _nvml()
    readings = []
    for identity in identities:
        handle = _optional(nvml.nvmlDeviceGetHandleByUUID, identity)
        queries = (nvml.nvmlDeviceGetName, nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlDeviceGetUtilizationRates)
        name, memory, rates = (None if handle is None else _optional(query, handle) for query in queries)
        used, total = (memory.used, memory.total) if memory else (None, None)
        readings.append((name or "", used, total, rates.gpu if rates else None))
    return readings


def describe_driver() -> str:
    major, minor = divmod(_nvml().nvmlSystemGetCudaDriverVersion() // 10, 100)
    return f"NVIDIA {_nvml().nvmlSystemGetDriverVersion()}, for CUDA up to {major}.{minor}"


@cache
def _nvml() -> Any:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # A host without it starts sooner for not importing the bindings.
    except OSError:
        raise Absent("there is no NVIDIA driver") from None
    if not (find_spec("pynvml") and find_spec("cuda") and find_spec("cuda.bindings")):
        extra = gpu_extra()
        raise Unusable(
            f"there is an NVIDIA driver, but Paddock lacks its {extra} extra: run `pip install '.[{extra}]'`"
        )
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Unusable(f"the NVIDIA driver does not start ({error}): see what `nvidia-smi` says") from None
    return pynvml


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    """Many queries are not supported on every card, in a container or under MIG."""
    with suppress(_nvml().NVMLError):
        return query(*arguments)
    return None


def _units(index: int, card: object) -> Iterator[_Unit]:
    nvml = _nvml()
    uuid = nvml.nvmlDeviceGetUUID(card)
    mask = _optional(nvml.nvmlDeviceGetCpuAffinity, card, _MASK_WORDS) or []
    cores = [64 * word + bit for word, bits in enumerate(mask) for bit in range(64) if bits >> bit & 1]
    gpu = Gpu(tuple(nvml.nvmlDeviceGetCudaComputeCapability(card)), nvml.nvmlSystemGetCudaDriverVersion() // 1000)
    found = Found(uuid, cores, list(_faults(card, uuid, gpu)), gpu)
    current_mode, _pending = _optional(nvml.nvmlDeviceGetMigMode, card) or (None, None)
    if current_mode != nvml.NVML_DEVICE_MIG_ENABLE:
        yield _Unit(found, index, uuid)
        return
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        if (part := _optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot)) is not None:
            ids = nvml.nvmlDeviceGetGpuInstanceId(part), nvml.nvmlDeviceGetComputeInstanceId(part)
            yield _Unit(replace(found, identity=nvml.nvmlDeviceGetUUID(part)), index, uuid, *ids)


def _faults(card: object, uuid: str, gpu: Gpu) -> Iterator[str]:
    nvml = _nvml()
    if _optional(nvml.nvmlDeviceGetComputeMode, card) not in (None, nvml.NVML_COMPUTEMODE_DEFAULT):
        yield (
            "its compute mode keeps a worker and a cache manager from sharing it, unless MPS runs: "
            f"run `nvidia-smi -i {uuid} -c DEFAULT`"
        )
    major, minor = gpu.capability
    if major < 8:
        yield f"its compute capability is {major}.{minor}, and the built-in models need 8.0 for bfloat16"
    elif (paddle := find_paddle()) and paddle.kind == "gpu" and (fault := paddle.fault_on(gpu)):
        yield fault


def _look_up(units: list[_Unit], entry: str) -> Found | None:
    """An index as `nvidia-smi` gives it, a UUID or its start, or MIG-GPU-UUID/GI/CI. A split card is its first part."""
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return next((unit.found for unit in units if unit.card_index == int(entry)), None)
    if path := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})", entry):
        entry, ids = path[1], (int(path[2]), int(path[3]))
        units = [unit for unit in units if (unit.gpu_instance, unit.compute_instance) == ids]
    if not re.match("(GPU|MIG)-.", entry):
        return None
    named = {unit.card_uuid if entry.startswith("GPU") else unit.found.identity: unit for unit in reversed(units)}
    matches = [unit.found for name, unit in named.items() if name.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None


def _enumerable(units: list[_Unit]) -> list[_Unit]:
    """Drop what CUDA would not show a process, as that would shift the indices of the rest."""
    parts = [unit for unit in units if unit.gpu_instance is not None]
    if parts and int(_nvml().nvmlSystemGetDriverVersion().partition(".")[0]) < _FIRST_DRIVER_WITH_SEVERAL_MIG:
        return parts[:1]
    first_of_each: dict[tuple[int, int | None], _Unit] = {}
    for unit in units:
        first_of_each.setdefault((unit.card_index, unit.gpu_instance), unit)
    return list(first_of_each.values())
