"""Which checks this machine gets, in which order, and the advice for each."""

import time
from collections.abc import Iterator
from typing import Any

from ipc.errors import Refused
from launcher.cli.check import facts
from launcher.cli.check.findings import Finding
from launcher.cli.check.probe import Probe, run_probes
from launcher.devices.discovery import discover
from launcher.devices.inventory import Inventory, take_inventory
from launcher.settings.config import Config

_PROBES_S = 42.0
_ALL_PROBES_S = 55.0  # The copies are timed, so they run alone, in what the others leave of this.
_SERVING_S = 1800.0  # It may have to download the model.
_MEMORY, _MODEL = "launcher.cli.check.memory_trials", "worker.trials"

_DEVICES_ADVICE = "`nvidia-smi -L` or `xpu-smi` lists the cards within reach. A container must be given its cards."
_POOL_ADVICE = {
    "cpu": "A pool is a memfd that is opened through /proc/PID/fd: a sandbox must allow that, and memfd_create.",
    "gpu": "Two processes must share the card through CUDA IPC. It needs free memory and the default compute mode: "
    "see `nvidia-smi`. cuda-bindings must also suit the driver's CUDA version.",
    "xpu": "Two processes must share the card through Paddle's `_share_xpu`: see that `xpu-smi` shows free memory, "
    "and update Paddle and the driver.",
}
_COPY_ADVICE = "A host pool pins its memory on cards: raise `ulimit -l`, as with Docker's --ulimit memlock=-1."
_REDUCE_ADVICE = {
    "cpu": _POOL_ADVICE["cpu"],
    "gpu": "Tensor parallelism will not work; --data-parallel-size needs no collective. NCCL_DEBUG=WARN says more. "
    "If it hung, try NCCL_P2P_DISABLE=1, as PCI ACS or an IOMMU can block peer access. NCCL does not run on MIG.",
    "xpu": "Tensor parallelism will not work; --data-parallel-size needs no collective. See `xpu-smi topo -m`.",
}
_ATTENTION_ADVICE = "The built-in models will fail or answer wrongly here. If the row names no cure, please report it."
_GRAPH_ADVICE = (
    "Serve with --no-use-cudagraph: Paddock drops graphs by itself when their capture fails, but not when they replay "
    "wrongly. Please report it, with this table."
)
_MATMUL_ADVICE = "The built-in models need bfloat16, and a build of Paddle that suits the card and its driver."
_QUANTIZED_ADVICE = "Serve a 16-bit checkpoint without --quantization. Please report it, with this table."
_MIXTURE_ADVICE = "Models with experts will fail or answer wrongly here. Please report it, with this table."
_FALLBACK_ADVICE = "Paddle runs an op that it lacks for XPU on the CPU, very slowly. Please report it, with this table."
_FUSED_ADVICE = "Workers then use the slower, plain attention. If they crash instead, set PADDOCK_KERNELS=paddle."
_SERVING_ADVICE = "`paddock serve` with the same model and flags shows the whole log."


def survey(config: Config, serving: dict[str, Any] | None) -> Iterator[Finding]:
    """`serving` holds the settings with which to serve `config.model`, if that is wanted."""
    yield facts.host()
    kind: str = config.device
    if kind == "auto":
        found = discover(built_in_runner=True)
        kind, detail = found.kind, f"{found.kind}, as {found.reason}"
        if found.cards_lie_idle and kind == "cpu":
            yield Finding("--device auto", "failed", detail, "Do as the row says, or check only --device cpu.")
        else:
            yield Finding("--device auto", "ok", detail)
    yield (paddle := facts.paddle(kind))
    try:
        inventory = take_inventory(kind, config.device_ids, 1)
    except Refused as refusal:
        yield Finding("devices", "failed", str(refusal), _DEVICES_ADVICE)
        return
    yield from facts.devices(inventory)
    yield facts.shared_memory(inventory)

    has_paddle = paddle.result == "ok"
    probes, end = list(_probes(inventory, has_paddle)), time.monotonic() + _ALL_PROBES_S
    yield from run_probes([each for each in probes if isinstance(each, Probe)], inventory.environment, _PROBES_S)
    yield from (each for each in probes if isinstance(each, Finding))
    copies = Probe("copies", f"{_MEMORY}:copies", inventory.devices[:2], _COPY_ADVICE)
    yield from run_probes([copies], inventory.environment, round(end - time.monotonic()))
    if serving is None or not has_paddle:
        yield Finding("serving", "skipped", "name a model to try it" if serving is None else "needs Paddle")
    else:
        arguments = [config.model, serving | {"device": kind}]
        trial = Probe("serving", "launcher.cli.check.serving_trial:serve_and_kill", arguments, _SERVING_ADVICE)
        yield from run_probes([trial], {}, _SERVING_S)


def _probes(inventory: Inventory, has_paddle: bool) -> Iterator[Probe | Finding]:
    """A probe that cannot run here gives its row at once."""
    kind, first = inventory.kind, inventory.devices[0]

    def with_paddle(probe: Probe) -> Probe | Finding:
        return probe if has_paddle else Finding(probe.name, "skipped", f"needs Paddle for {kind}")

    def on_all_cards(name: str, function: str, advice: str) -> Probe | Finding:
        if len(inventory.devices) < 2:
            return Finding(name, "skipped", "needs two cards")
        return with_paddle(Probe(name, f"{_MODEL}:{function}", [inventory.devices], advice))

    for device in [first] if kind == "cpu" else inventory.devices:
        yield Probe(f"pool on {device}", f"{_MEMORY}:shared_pool", [device], _POOL_ADVICE[kind])
    if kind == "cpu":
        yield Probe("all-reduce", f"{_MEMORY}:cpu_all_reduce", [], _REDUCE_ADVICE[kind])
    else:
        yield on_all_cards("all-reduce", "all_reduce", _REDUCE_ADVICE[kind])
        yield with_paddle(Probe("bfloat16 matmul", f"{_MODEL}:matmul", [first], _MATMUL_ADVICE))
        yield with_paddle(Probe("quantized matmul", f"{_MODEL}:quantized_matmul", [first], _QUANTIZED_ADVICE))
        yield with_paddle(Probe("mixture of experts", f"{_MODEL}:mixture", [first], _MIXTURE_ADVICE))
        yield with_paddle(Probe("sampling", f"{_MODEL}:sampling", [first], _ATTENTION_ADVICE))
    yield with_paddle(Probe("attention", f"{_MODEL}:attention", [first], _ATTENTION_ADVICE))
    if kind == "xpu":
        yield with_paddle(Probe("fused attention", f"{_MODEL}:fused_attention", [first], _FUSED_ADVICE, "warning"))
        yield with_paddle(Probe("ops on the card", f"{_MODEL}:ops_on_the_card", [first], _FALLBACK_ADVICE))
    if kind == "gpu":
        yield with_paddle(Probe("graph replay", f"{_MODEL}:graph_replay", [first], _GRAPH_ADVICE))
        yield on_all_cards("all-reduce in a graph", "all_reduce_in_a_graph", _GRAPH_ADVICE)
    else:
        yield Finding("graph replay", "skipped", "graphs are captured only on GPU")
