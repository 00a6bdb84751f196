"""Reading config.json, dividing a model among ranks, and refusing checkpoints."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ipc.errors import Refused
from worker.models.checkpoint import check_checkpoint, refuse_paddle_checkpoint
from worker.models.spec import describe, mlp_part

MODELS = Path(__file__).parents[1] / "data" / "models"


def config_of(model, **changes):
    return json.loads((MODELS / model / "config.json").read_text()) | changes


def test_the_launcher_can_use_these_without_paddle():
    script = "import sys, worker.models.spec, worker.models.checkpoint; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_both_spellings_of_rope_mean_the_same(type_key):
    new = config_of("tiny-llama")
    scaling = dict(new["rope_parameters"])
    scaling[type_key] = scaling.pop("rope_type")
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    assert describe(old) == describe(new)
    assert describe(old | {"rope_scaling": None}) != describe(new)


def test_omitted_keys_take_the_familys_defaults():
    omitted = dict.fromkeys(["head_dim", "num_key_value_heads", "tie_word_embeddings"])
    llama = describe(config_of("tiny-llama", hidden_size=256, **omitted))
    ernie = describe(config_of("tiny-ernie4_5", hidden_size=256, **omitted))
    assert (llama.head_dim, llama.kv_heads, llama.tied_embeddings) == (32, 8, False)
    assert (ernie.head_dim, ernie.kv_heads, ernie.tied_embeddings) == (128, 2, True)


def test_a_window_that_is_turned_off_is_accepted():
    assert describe(config_of("tiny-qwen2", sliding_window=32768)) == describe(config_of("tiny-qwen2"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["Qwen2MoeForCausalLM"]}, "Qwen2MoeForCausalLM"),
        ({"architectures": None}, "architectures"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"moe_num_experts": 64}, "moe_num_experts"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"head_dim": 100}, "head_dim"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named):
    with pytest.raises(Refused, match=named):
        describe(config_of("tiny-llama", **changes))


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        ("tiny-ernie4_5_moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ("tiny-ernie4_5_moe", {"moe_group_experts": True}, "moe_group_experts"),
        ("tiny-ernie4_5_moe", {"moe_k": 9}, "moe_k"),
        ("tiny-ernie4_5_moe", {"moe_num_experts": [64, 64]}, "moe_num_experts"),
        ("tiny-ernie4_5_moe", {"moe_layer_interval": 0}, "moe_layer_interval"),
        ("tiny-qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("tiny-qwen3_moe", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("tiny-mixtral", {"num_local_experts": 1025}, "num_local_experts"),
        ("tiny-granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("tiny-granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("tiny-gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("tiny-gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("tiny-gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("tiny-gemma3", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("tiny-mistral", {"sliding_window": [None, 4096]}, "sliding_window"),
    ],
)
def test_so_is_what_experts_and_windows_lack(model, changes, named):
    with pytest.raises(Refused, match=named):
        describe(config_of(model, **changes))


def test_ernie_may_omit_what_its_largest_model_does_not_use():
    omitted = dict.fromkeys(["moe_num_shared_experts", "moe_layer_end_index", "moe_norm_min"])
    of_training = {"moe_capacity": [64, 64, 64], "moe_gate": "topk", "num_nextn_predict_layers": 1}
    experts = describe(config_of("tiny-ernie4_5_moe", **omitted, **of_training)).experts
    assert (experts.shared_width, experts.layers) == (0, {1, 2})


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (8, 1), (14, 2), (5, 5), (32, 8)])
def test_every_split_covers_the_model_once_and_keeps_heads_with_their_kv(query_heads, kv_heads):
    spec = describe(config_of("tiny-llama", num_attention_heads=query_heads, num_key_value_heads=kv_heads))
    for size in range(1, query_heads + 1):
        shards = [spec.shard(rank, size) for rank in range(size)]
        parts = [mlp_part(160, rank, size) for rank in range(size)]
        assert all(parts) and [index for part in parts for index in part] == list(range(160))
        for part, whole in (("query_heads", query_heads), ("vocab", 384)):
            assert [index for shard in shards for index in getattr(shard, part)] == list(range(whole))
        for rank, shard in enumerate(shards):
            group = len(shard.query_heads) // len(shard.kv_heads)
            served_by = [head for head in shard.kv_heads for _ in range(group)]
            assert group >= 1
            assert served_by == [head // (query_heads // kv_heads) for head in shard.query_heads]
            shape = spec.kv_shape(rank, size)
            assert range(shape.first_head, shape.first_head + shape.heads) == shard.kv_heads
            assert shape.whole() == spec.kv_shape(0, 1)
    with pytest.raises(Refused, match=f"{query_heads} attention heads"):
        spec.check_tensor_parallel(query_heads + 1)


@pytest.mark.parametrize("folder", sorted(MODELS.iterdir()), ids=lambda folder: folder.name)
def test_the_tiny_checkpoints_are_accepted(folder):
    config = config_of(folder.name)
    refuse_paddle_checkpoint(str(folder), config)
    check_checkpoint(folder, describe(config))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, "no safetensors weights"),
        ({"gptq_model-4bit-128g.safetensors": ""}, "gptq_model-4bit-128g.safetensors.* rename it"),
        ({"pytorch_model.bin": ""}, "pytorch_model.bin"),
        ({"model-q4.gguf": ""}, "model-q4.gguf"),
        ({"model_state.pdparams": ""}, "model_state.pdparams"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"model.safetensors.index.json": "[]"}, "not a safetensors index"),
    ],
)
def test_a_folder_without_usable_weights_is_refused(tmp_path, files, named):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(Refused, match=named):
        check_checkpoint(tmp_path, describe(config_of("tiny-llama")))


def test_a_missing_shard_is_named(tmp_path):
    folder = shutil.copytree(MODELS / "tiny-qwen2", tmp_path / "model", ignore=shutil.ignore_patterns("*00002-of*"))
    with pytest.raises(Refused, match="model-00002-of-00003"):
        check_checkpoint(folder, describe(config_of("tiny-qwen2")))


def test_an_ernie_paddle_checkpoint_is_sent_to_its_twin():
    config = config_of("tiny-ernie4_5")
    with pytest.raises(Refused, match=r"baidu/ERNIE-4\.5-0\.3B-PT"):
        refuse_paddle_checkpoint("baidu/ERNIE-4.5-0.3B-Paddle", config)
    with pytest.raises(Refused, match="-PT twin"):
        refuse_paddle_checkpoint("./tuned", config | {"paddleformers_version": "0.1"})
    refuse_paddle_checkpoint("baidu/ERNIE-4.5-0.3B-PT", config)
    refuse_paddle_checkpoint("./llama-for-paddle", config_of("tiny-llama"))
