"""What only a checkpoint's tensors can tell about its model, added to the config as notes. This needs no Paddle."""

import logging
from pathlib import Path

from ipc.errors import Refused
from worker.models.checkpoint import Checkpoint
from worker.models.expert_spec import FOUND_EXPERTS_IN
from worker.models.families import BLOCKS
from worker.models.fields import Config
from worker.models.schemes import FOUND_UNQUANTIZED
from worker.models.spec import FOUND_TIES, LM_HEAD, DecoderSpec, describe

log = logging.getLogger(__name__)

FINDINGS = (FOUND_TIES, FOUND_UNQUANTIZED, FOUND_EXPERTS_IN)


def with_findings(folder: Path, config: Config) -> Config:
    """The config with those notes. So a restarted worker need not open the checkpoint again."""
    spec = describe(config)
    is_published = bool(spec.quantization and spec.quantization.schemes)
    if not (is_published or spec.tied_embeddings or spec.experts):
        return config
    with Checkpoint(folder) as checkpoint:
        if is_published:
            config = config | {FOUND_UNQUANTIZED: checkpoint.float_matrices()}
        return config | _found_ties(checkpoint, spec) | _found_experts(checkpoint, spec)


def _found_experts(checkpoint: Checkpoint, spec: DecoderSpec) -> Config:
    """A note if a tool has renamed the experts. Parts of theirs that the decoder would pass over are refused."""
    if not spec.experts or not spec.experts.layers:
        return {}
    layout, layer = spec.experts.layout, f"{spec.family.prefix}.layers.{min(spec.experts.layers)}"
    if spec.mlp_bias and (bias := f"{layer}.{layout.gate.format(0)}.bias") in checkpoint:
        raise Refused(f"The checkpoint has {bias}, but biases in routed experts are not implemented.")
    if layout.shared and not spec.experts.shared_width and checkpoint.has_module(shared := f"{layer}.{layout.shared}"):
        raise Refused(f"The checkpoint has {shared}: set moe_num_shared_experts in config.json to their number.")
    for block in BLOCKS:
        linears = layout.as_linears(block)
        if linears != layout and checkpoint.has_module(f"{layer}.{linears.gate.format(0)}"):
            return {FOUND_EXPERTS_IN: block}
    return {}


def _found_ties(checkpoint: Checkpoint, spec: DecoderSpec) -> Config:
    """A note if the checkpoint does not keep tied embeddings in the usual way.

    Fine-tuning may train the output layer apart and leave the config as it was. And of two tensors that share their
    memory, some tools save only the output layer. Transformers loads both kinds.
    """
    if not spec.tied_embeddings or not checkpoint.holds_floats(LM_HEAD):  # A quantized copy is passed over.
        return {}
    if spec.embedding_tensor not in checkpoint:
        return {FOUND_TIES: "in lm_head"}
    if checkpoint.are_equal(spec.embedding_tensor, LM_HEAD, (spec.vocab_size, spec.hidden_size)):
        return {}
    log.warning(
        "config.json sets tie_word_embeddings, but the checkpoint's %s differs from its embeddings, so each is used "
        "as it was saved. Set tie_word_embeddings to false to end this warning.",
        LM_HEAD,
    )
    return {FOUND_TIES: "none"}
