"""Which tensors one rank of the decoder has, and how each is kept. This needs no Paddle."""

from dataclasses import replace

from worker.models import quantizer
from worker.models.expert_spec import ExpertSpec
from worker.models.plan import Matrices, Piece, Plan, Vector, smallest_format
from worker.models.spec import DecoderSpec, mlp_part

Stack = list[list[Piece]]
# Under wint4, the matrices that lose most keep 8 bits: the embeddings, the output layer, and the MLPs' last matrices in
# the first eighth of the layers. Those make the few huge activations that the later layers rely on.
SENSITIVE_BITS = 8


def decoder_plan(spec: DecoderSpec, rank: int, size: int) -> Plan:
    planner = _Planner(spec, rank, size)
    planner.add_vocabulary("embedding", spec.embedding_tensor.removesuffix(".weight"))
    for index in range(spec.layers):
        planner.add_layer(index, f"{spec.family.prefix}.layers.{index}")
    planner.add_norm("final_norm", f"{spec.family.prefix}.norm", spec.logits_scale)
    if not spec.tied_embeddings:
        planner.add_vocabulary("lm_head", "lm_head")
    if spec.lm_head_bias:  # Looking up an embedding adds no bias, so a tied matrix can carry this one.
        planner.add_lm_head_bias("embedding" if spec.tied_embeddings else "lm_head")
    return planner.plan


class _Planner:
    def __init__(self, spec: DecoderSpec, rank: int, size: int) -> None:
        self.plan: Plan = {}
        self._spec, self._rank, self._size, self._shard = spec, rank, size, spec.shard(rank, size)

    def add_vocabulary(self, name: str, module: str) -> None:
        stack = [[self._some_outputs(module, self._spec.vocab_size, self._shard.vocab)]]
        quantization = self._spec.quantization
        if quantization and (quantization.bits or (name == "embedding" and quantization.scheme(module))):
            form = smallest_format(stack[0][0], SENSITIVE_BITS, quantizer.GROUP)
            self.plan[name] = Matrices(stack, form, group=quantizer.GROUP)
        else:
            self._add_matrices({name: stack})

    def add_lm_head_bias(self, name: str) -> None:
        piece = self._some_outputs("lm_head", self._spec.vocab_size, self._shard.vocab)
        self.plan[f"{name}.bias"] = Vector([piece.bias()])

    def add_norm(self, name: str, module: str, scale: float = 1) -> None:
        piece = Piece.whole(f"{module}.weight", self._spec.hidden_size)
        self.plan[name] = Vector([piece], self._spec.family.norm_shift, scale)

    def add_layer(self, index: int, layer: str) -> None:
        spec, experts = self._spec, self._spec.experts
        norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
        if spec.family.post_norms:
            norms |= {
                "attention_post_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "mlp_post_norm": "post_feedforward",
            }
        for name, module in norms.items():
            self.add_norm(f"{index}.{name}", f"{layer}.{module}_layernorm")
        self._add_attention(index, f"{layer}.self_attn")
        dense: str | None = "mlp"
        is_early = 8 * index < spec.layers
        if experts and index in experts.layers:
            self._add_experts(f"{index}.experts", layer, experts, is_early)
            dense = experts.layout.shared
        if width := spec.dense_width(index):
            self._add_dense(f"{index}.dense", f"{layer}.{dense}", width, is_early)

    def _add_attention(self, index: int, module: str) -> None:
        spec, shard, head_dim = self._spec, self._shard, self._spec.head_dim
        query_width, kv_width = spec.query_heads * head_dim, spec.kv_heads * head_dim
        query_part = range(shard.query_heads.start * head_dim, shard.query_heads.stop * head_dim)
        kv_part = range(shard.kv_heads.start * head_dim, shard.kv_heads.stop * head_dim)
        interleaved = head_dim if spec.family.interleaved_rope else 0
        qkv = [
            replace(self._some_outputs(f"{module}.q_proj", query_width, query_part), interleaved_head_dim=interleaved),
            replace(self._some_outputs(f"{module}.k_proj", kv_width, kv_part), interleaved_head_dim=interleaved),
            self._some_outputs(f"{module}.v_proj", kv_width, kv_part),
        ]
        self._add_matrices({f"{index}.qkv": [qkv]}, spec.qkv_bias)
        if spec.family.qk_norm:
            pieces = [Piece.whole(f"{module}.{name}.weight", head_dim) for name in ("q_norm", "k_norm")]
            self.plan[f"{index}.head_norms"] = Vector(pieces, spec.family.norm_shift)
        output = self._some_inputs(f"{module}.o_proj", query_width, query_part)
        # The ranks' outputs of o_proj and down_proj are summed, so only one of them adds the bias.
        self._add_matrices({f"{index}.output": [[output]]}, spec.output_bias and self._rank == 0)

    def _add_dense(self, name: str, module: str, width: int, is_early: bool) -> None:
        part, has_bias = mlp_part(width, self._rank, self._size), self._spec.mlp_bias
        gate, up = (self._some_outputs(f"{module}.{each}_proj", width, part) for each in ("gate", "up"))
        self._add_matrices({f"{name}.gate": [[gate]], f"{name}.up": [[up]]}, has_bias)
        down = self._some_inputs(f"{module}.down_proj", width, part)
        self._add_matrices({f"{name}.down": [[down]]}, has_bias and self._rank == 0, is_sensitive=is_early)

    def _add_experts(self, name: str, layer: str, experts: ExpertSpec, is_early: bool) -> None:
        layout, width = experts.layout, experts.width
        router = Piece.whole(f"{layer}.{layout.router}.weight", experts.count, self._spec.hidden_size)
        self.plan[f"{name}.router"] = Vector([router])
        if layout.choice_bias:
            self.plan[f"{name}.choice_bias"] = Vector([Piece.whole(f"{layer}.{layout.choice_bias}", 1, experts.count)])

        def of_each(piece: Piece) -> Stack:
            if "{}" in piece.name:
                return [[replace(piece, name=piece.name.format(index))] for index in range(experts.count)]
            return [[replace(piece, stacked=(index, experts.count))] for index in range(experts.count)]

        part, before_up = mlp_part(width, self._rank, self._size), width if layout.up == layout.gate else 0
        up_part = range(before_up + part.start, before_up + part.stop)
        gates = of_each(self._some_outputs(f"{layer}.{layout.gate}", before_up + width, part))
        ups = of_each(self._some_outputs(f"{layer}.{layout.up}", before_up + width, up_part))
        self._add_matrices({f"{name}.gate": gates, f"{name}.up": ups})
        downs = of_each(self._some_inputs(f"{layer}.{layout.down}", width, part))
        self._add_matrices({f"{name}.down": downs}, is_sensitive=is_early)

    def _add_matrices(self, stacks: dict[str, Stack], has_bias: bool = False, *, is_sensitive: bool = False) -> None:
        """The stacks take the same inputs, which an op prepares once, so they get one format and one order."""
        quantization, leaders = self._spec.quantization, [pieces[0] for pieces in next(iter(stacks.values()))]
        modules = {piece.module for stack in stacks.values() for pieces in stack for piece in pieces}
        schemes = {quantization.scheme(module) for module in modules} if quantization else {None}
        form, keeps_codes, group = None, False, quantizer.GROUP
        if quantization and quantization.bits:
            form = smallest_format(leaders[0], SENSITIVE_BITS if is_sensitive else quantization.bits, group)
        elif len(schemes) == 1 and (scheme := next(iter(schemes))) and scheme.is_integer:
            form = smallest_format(leaders[0], scheme.bits, scheme.group or leaders[0].shape[1], scheme.reordered)
            keeps_codes = True
        elif any(schemes):  # FP8, or a mixture of formats. Rounding those to 8 bits adds little to their own error.
            group = quantizer.FINE_GROUP
            form = smallest_format(leaders[0], 8, group)
        for name, stack in stacks.items():
            self.plan[name] = matrices = Matrices(stack, form, leaders if keeps_codes else None, group)
            if has_bias:
                self.plan[f"{name}.bias"] = Vector([piece.bias() for piece in matrices.pieces])

    def _some_outputs(self, module: str, outputs: int, kept: range) -> Piece:
        return Piece(f"{module}.weight", (outputs, self._spec.hidden_size), kept, range(self._spec.hidden_size))

    def _some_inputs(self, module: str, inputs: int, kept: range) -> Piece:
        return Piece(f"{module}.weight", (self._spec.hidden_size, inputs), range(self._spec.hidden_size), kept)
