"""The settings of published quantized checkpoints, and what is refused of them and of their tensors."""

import json
import re
import shutil

import pytest

from ipc.errors import Refused
from tests.unit.runner_harness import DATA, Replica, Sequence, config_as_launched
from tests.unit.tensor_files import ending_in, with_tensor
from worker.models.schemes import Scheme, read_quantization
from worker.models.spec import describe

UP = "model.layers.0.mlp.up_proj"
TENSORS = {
    "models/tiny-gptq": ["qweight", "qzeros", "scales"],
    "models/tiny-awq": ["qweight", "qzeros", "scales"],
    "models/tiny-w4a16": ["weight_packed", "weight_scale", "weight_zero_point", "weight_shape"],
    "models/tiny-w8a8": ["weight", "weight_scale"],
    "models/tiny-fp8": ["weight", "weight_scale"],
    "variants/fp8-partial-blocks": ["weight", "weight_scale_inv"],
    "variants/gptq-desc-act": ["g_idx"],
    "variants/w4a16-actorder": ["weight_g_idx"],
}
OTHER_DTYPES = {"I32": "F32", "F32": "I32", "I64": "F64", "F16": "I16", "BF16": "I16", "I8": "U8", "F8_E4M3": "F8_E5M2"}
NAN = b"\xff" * 4  # in every kind of float


def missing(tensor):
    return None


def half(tensor):
    rows, *others = tensor["shape"]
    return tensor | {"shape": [rows // 2, *others], "data": tensor["data"][: len(tensor["data"]) // rows * (rows // 2)]}


def retyped(tensor):
    return tensor | {"dtype": OTHER_DTYPES[tensor["dtype"]]}


@pytest.mark.parametrize("change", [missing, half, retyped])
@pytest.mark.parametrize(("model", "name"), [(model, name) for model, names in TENSORS.items() for name in names])
def test_a_tensor_that_does_not_fit_is_named(tmp_path, model, name, change):
    with pytest.raises(Refused, match=rf"{re.escape(UP)}\.{name}\b"):
        Replica(with_tensor(DATA / model, tmp_path / "model", f"{UP}.{name}", change))


@pytest.mark.parametrize(
    ("model", "name", "data"),
    [
        ("models/tiny-gptq", "scales", NAN),
        ("models/tiny-awq", "scales", b"\x00\x7c"),  # infinity
        ("models/tiny-w4a16", "weight_scale", NAN),
        ("models/tiny-w8a8", "weight_scale", NAN),
        ("models/tiny-fp8", "weight_scale", NAN),
        ("models/tiny-fp8", "weight", NAN),
        ("variants/fp8-partial-blocks", "weight_scale_inv", NAN),
        ("models/tiny-gptq", "qzeros", b"\x23"),
        ("models/tiny-w4a16", "weight_shape", (129).to_bytes(8, "little")),
        ("models/tiny-gptq", "g_idx", bytes(4)),
        ("variants/gptq-desc-act", "g_idx", b"\xff" * 4),
        ("variants/gptq-desc-act", "g_idx", bytes(4 * 40)),
        ("variants/w4a16-actorder", "weight_g_idx", (1 << 30).to_bytes(4, "little")),
    ],
    ids=lambda value: value[:4].hex() if isinstance(value, bytes) else value,
)
def test_a_tensor_with_impossible_values_is_named(tmp_path, model, name, data):
    with pytest.raises(Refused, match=rf"{re.escape(UP)}\.{name}\b"):
        Replica(with_tensor(DATA / model, tmp_path / "model", f"{UP}.{name}", ending_in(data)))


def test_matrices_that_share_inputs_must_share_their_order(tmp_path):
    def rotated(tensor):
        return tensor | {"data": tensor["data"][4:] + tensor["data"][:4]}

    with pytest.raises(Refused, match=r"up_proj and .*gate_proj .* different orders"):
        Replica(with_tensor(DATA / "variants/gptq-desc-act", tmp_path / "model", f"{UP}.g_idx", rotated))


@pytest.mark.parametrize("kept", [-1, 20_000, 5])
def test_a_cut_file_is_named(tmp_path, kept):
    weights = shutil.copytree(DATA / "models/tiny-awq", tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(Refused, match=r"model\.safetensors is corrupt"):
        Replica(weights.parent)


def test_a_quantized_copy_of_tied_embeddings_is_passed_over(tmp_path):
    source, codes = DATA / "variants/granite", {"dtype": "I8", "shape": [384, 64], "data": bytes(384 * 64)}
    folders = source, with_tensor(source, tmp_path / "model", "lm_head.weight", lambda _: codes)
    without, with_copy = (Replica(folder).step([(Sequence(), [5, 6])]) for folder in folders)
    assert (without == with_copy).all()


def test_biases_of_routed_experts_are_refused(tmp_path):
    name, bias = "model.layers.1.mlp.experts.0.gate_proj.bias", {"dtype": "F32", "shape": [24], "data": bytes(96)}
    with pytest.raises(Refused, match=re.escape(name)):
        config_as_launched(with_tensor(DATA / "variants/ernie-bias-tied", tmp_path / "model", name, lambda _: bias))


def test_shared_experts_that_the_config_omits_are_refused():
    folder = DATA / "models/tiny-ernie4_5_moe"
    config = json.loads((folder / "config.json").read_text()) | {"moe_num_shared_experts": None}
    with pytest.raises(Refused, match=r"shared_experts: set moe_num_shared_experts"):
        config_as_launched(folder, config=config)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8_SCALES = ("weight_scale_inv", "weight_scale")


def compressed(format="pack-quantized", targets=("Linear",), settings=None, **weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | (settings or {})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ | {"model_file_base_name": None, "damp_percent": 0.1}, Scheme("gptq", 4, 128)),
        (GPTQ | {"group_size": -1, "sym": False, "format": "gptq_v2"}, Scheme("gptq_v2", 4, 0, symmetric=False)),
        (GPTQ | {"dynamic": {"-:.*o_proj": {}, "+:.*up_proj": {"bits": 8}, ".*_proj": {}}}, Scheme("gptq", 8, 128)),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, Scheme("gptq", 4, 128)),
        (AWQ | {"version": "GEMM", "modules_to_not_convert": None}, Scheme("awq", 4, 128, symmetric=False)),
        (AWQ | {"zero_point": False}, Scheme("awq", 4, 128, symmetric=False)),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 64}, Scheme("awq", 4, 64, symmetric=False)),
        (FP8 | {"weight_block_size": [128, 64]}, Scheme("float-quantized", 8, 64, 128, scale_names=FP8_SCALES)),
        (FP8 | {"activation_scheme": "static"}, Scheme("float-quantized", 8, 0, 0, scale_names=FP8_SCALES)),
        (compressed(actorder="weight"), Scheme("pack-quantized", 4, 128)),
        (compressed(settings={"sparsity_config": {"format": "dense"}}), Scheme("pack-quantized", 4, 128)),
        (
            compressed("naive-quantized", num_bits=8, type="float", strategy="tensor"),
            Scheme("float-quantized", 8, 0, 0),
        ),
        (compressed(targets=["re:.*self_attn"]), None),
    ],
)
def test_settings_are_read_as_each_tool_writes_them(settings, expected):
    quantization = read_quantization({"quantization_config": settings})
    assert quantization.scheme(UP) == expected
    assert quantization.scheme("lm_head") is quantization.scheme("model.embed_tokens") is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "bits"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "regular expression"),
        (AWQ | {"version": "gemv"}, "version"),
        (AWQ | {"format": "gemv_fast"}, "gemv_fast"),
        (FP8 | {"fmt": "e5m2"}, "fmt"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (compressed("nvfp4-pack-quantized", type="float"), "format"),
        (compressed("marlin-24"), "format"),
        (compressed(strategy="tensor_group"), "strategy"),
        (compressed(settings={"kv_cache_scheme": {"num_bits": 8}}), "kv_cache_scheme"),
        (compressed(settings={"transform_config": {"config_groups": {"u": {}}}}), "transform_config"),
        (compressed(settings={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparsity_config"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(settings, named):
    config = json.loads((DATA / "models/tiny-qwen3/config.json").read_text())
    with pytest.raises(Refused, match=named):
        describe(config | {"quantization_config": settings})
