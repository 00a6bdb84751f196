"""What a config.json says of its mixtures of experts."""

from dataclasses import dataclass

from ipc.errors import Refused
from worker.models.families import ExpertLayout
from worker.models.fields import Config, count, is_on, positive, require

FOUND_EXPERTS_IN = "paddock_found_experts_in"  # a note that findings.py adds to the config
_COUNT_KEYS = ("num_experts", "num_local_experts", "moe_num_experts")
_MOST_EXPERTS = 1024  # Kernels keep a score for each on the stack, or in a card's shared memory.


@dataclass(frozen=True)
class ExpertSpec:
    layout: ExpertLayout
    layers: frozenset[int]  # The others are dense.
    count: int
    chosen: int  # for each token
    width: int
    shared_width: int
    least_sum: float | None  # as in `Experts` of worker/ops/interface.py


def read_experts(config: Config, layout: ExpertLayout | None, layers: int) -> ExpertSpec | None:
    if layout is None:
        for key in _COUNT_KEYS:
            require(config, key, 0)
        return None
    for key, implemented in (
        ("moe_gate_act", "softmax"),
        ("moe_group_experts", False),
        ("shared_intermediate_size", 0),
    ):
        require(config, key, implemented)
    count_key = next((key for key in layout.count_keys if key in config), layout.count_keys[0])
    experts, chosen, width = (count(config, key) for key in (count_key, layout.chosen_key, layout.width_key))
    if experts > _MOST_EXPERTS:
        raise Refused(f"config.json sets {count_key} to {experts}, but at most {_MOST_EXPERTS} are implemented.")
    if chosen > experts:
        raise Refused(f"config.json's {layout.chosen_key} ({chosen}) must not pass its {count_key} ({experts}).")
    least_sum = positive(config, "moe_norm_min") if "moe_norm_min" in config else 0.0
    return ExpertSpec(
        layout=layout.as_linears(config[FOUND_EXPERTS_IN]) if FOUND_EXPERTS_IN in config else layout,
        layers=_sparse_layers(config, layout, layers),
        count=experts,
        chosen=chosen,
        width=width,
        shared_width=width * count(config, "moe_num_shared_experts", least=0) if layout.shared else 0,
        least_sum=least_sum if is_on(config, layout.renormalise) else None,
    )


def _sparse_layers(config: Config, layout: ExpertLayout, layers: int) -> frozenset[int]:
    config = {"moe_layer_start_index": 0, "moe_layer_end_index": -1, "mlp_only_layers": []} | config
    first, last = count(config, "moe_layer_start_index", least=0), count(config, "moe_layer_end_index", least=-1)
    interval, dense = count(config, layout.interval_key) if layout.interval_key else 1, config["mlp_only_layers"]
    if not isinstance(dense, list):
        raise Refused(f"config.json's mlp_only_layers must be a list of layers, not {dense!r:.80}.")
    between = range(layers)[first : None if last == -1 else last + 1]
    return frozenset(index for index in between if (index + 1) % interval == 0 and index not in dense)
