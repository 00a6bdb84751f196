"""Makes tiny checkpoints and their answers with other projects' tools. tests/data/README.md says how to run it.

A variant is `NAME.json`, which has a config and its answers, and names the folder of its weights. It imports nothing
of Paddock's, so no answer can share a mistake with the code that it judges.
"""

import argparse
import copy
import json
import os
import shutil
import tempfile
import traceback
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

MODELS = Path(__file__).parent / "data" / "models"
VOCABULARY = 384  # of the tiny models' tokenizer
PROMPT_LENGTHS, ANSWER_LENGTH = (3, 150), 8
ABSENT = object()
os.environ |= {"AR_DISABLE_META_LOAD": "1"}  # Otherwise auto-round does not find Mixtral's experts.
os.environ |= {"GPTQMODEL_CPU_WORKERS": "2"}  # It does not start with fewer.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_model(kind, **settings):
    """Its norms and biases are random too, and its logits are far enough apart to have a clear order."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SHAPE | settings))
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("bias"):
            tensor.normal_(std=0.05 if "correction" in name else 0.3)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5 * (2 if name == "lm_head.weight" else 1))
    for name, tensor in model.named_parameters():
        is_routing = kind == "ernie4_5_moe" and name.endswith(("mlp.gate.weight", "correction_bias"))
        tensor.data = tensor.data if is_routing else tensor.data.bfloat16()
    return model.eval()


def answers(model, prompts):
    cases = []
    for name, prompt in prompts.items():
        tokens, top5 = [], []
        for _ in range(ANSWER_LENGTH):
            best = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].log_softmax(-1).topk(5)
            top5.append([[int(token), round(float(logprob), 4)] for logprob, token in zip(*best, strict=True)])
            tokens.append(top5[-1][0][0])
        cases.append({"name": name, "prompt_token_ids": prompt, "token_ids": tokens, "top5": top5})
    return cases


def random_tokens(count, seed):
    return torch.randint(10, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def calibration():
    rows = [random_tokens(64, seed) for seed in range(8)]
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]


def weight_sums(model):
    """Of the first layer's attention. A zero point that is off by one shows here long before it does in answers."""
    sums = {}
    for name, module in model.named_modules():
        if name.startswith("model.layers.0.self_attn.") and name.endswith("_proj"):
            bias, module.bias = module.bias, None
            weights = module(torch.eye(module.in_features)).T.double()
            module.bias = bias
            sums[name] = {"shape": list(weights.shape), "sum": float(weights.sum()), "abs": float(weights.abs().sum())}
    return sums


def load(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()
    model.config._experts_implementation = "eager"  # The default takes no odd widths.
    return in_float32(model)


def in_float32(model):
    return torch.nn.Module.float(model)  # Transformers' own method refuses quantized models.


# Each maker fills a folder, and returns the model that its tool reads back from there and that tool's name.


def edited(model, folder, **changes):
    """Another config for the weights of a tiny model."""
    shutil.copytree(MODELS / model, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not ABSENT})
    )
    return load(folder), "transformers"


def shaped(kind, folder, **settings):
    random_model(kind, **settings).save_pretrained(folder)
    return load(folder), "transformers"


def unquantized(folder, kind="qwen3", **settings):
    """A tool's input. One row has no negative weight, so an asymmetric format gives it a zero point of 0."""
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
    model, source = random_model(kind, **shape | settings), folder.with_name("source")
    model.model.layers[0].self_attn.v_proj.weight.data[2].abs_()
    model.save_pretrained(source)
    tokenizer = str(MODELS / "tiny-llama" / "tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=tokenizer, eos_token="<|end|>", pad_token="<|pad|>").save_pretrained(source)
    return source


def compressed(recipe, folder, *, gptq=False, loadable=True, **shape):
    from compressed_tensors.compressors import ModelCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    source, recipe = unquantized(folder, **shape), {"ignore": ["lm_head"]} | copy.deepcopy(recipe)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    modifier = (quantization.GPTQModifier if gptq else quantization.QuantizationModifier)(**recipe)
    data = {"dataset": Dataset.from_list(calibration()), "num_calibration_samples": 8}
    needs_data = gptq or recipe.get("scheme") == "FP8"
    oneshot(model=model, recipe=modifier, processor=AutoTokenizer.from_pretrained(source), **data if needs_data else {})
    model.save_pretrained(folder, save_compressed=True)
    if loadable:
        model = load(folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))
    else:  # Transformers fails on these, but saving has left the model compressed as its file is.
        from_config = getattr(ModelCompressor, "from_pretrained", None)
        compressor = from_config(str(folder)) if from_config else ModelCompressor.from_pretrained_model(model)
        compressor.decompress_model(in_float32(model))
    for module in model.modules():
        module.quantization_enabled = False  # The answers are those of the weights, with activations in float32.
    return in_float32(model).eval(), "llmcompressor"


def rounded(export, folder, shape=None, **options):
    from auto_round import AutoRound

    source = unquantized(folder, **shape or {})
    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    rounded_model = copy.deepcopy(tool.quantize()[0])
    tool.save_quantized(str(saved := folder.with_name("saved")), format=export)
    shutil.move(next(saved.rglob("config.json")).parent, folder)
    if export == "fp8":
        return fp8_blocks(folder), "auto-round"
    # AWQ's readers round weights to float16, and no reader finds Granite's experts in the file.
    is_unreadable = export == "auto_awq" or shape == GRANITE_MOE
    return in_float32(rounded_model).eval() if is_unreadable else read_by_gptqmodel(folder), "auto-round"


def read_by_gptqmodel(folder):
    from gptqmodel import BACKEND, GPTQModel

    return in_float32(GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model)


def fp8_blocks(folder):
    """Transformers refuses partial blocks, so its operation is called on each matrix, padded to whole ones."""
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    height, width = config.pop("quantization_config")["weight_block_size"]
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]:
        rows, inputs = tensors[name].shape
        padded = torch.nn.functional.pad(tensors[name].float(), (0, -inputs % width, 0, -rows % height))
        widened = Fp8Dequantize(None)._dequantize_one(padded, tensors.pop(f"{name}_scale_inv"), torch.float32)
        tensors[name] = widened[:rows, :inputs].contiguous()
    (wide := folder.with_name("wide")).mkdir()
    (wide / "config.json").write_text(json.dumps(config))
    save_file(tensors, wide / "model.safetensors")
    return load(wide)


def transformers_fp8(block, folder, **shape):
    """Loading with this quantizer needs a card, so its operation is called on each matrix instead."""
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    shutil.copytree(unquantized(folder, **shape), folder)
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    matrices = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(settings)).convert(matrices)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings.to_dict()}))
    return load(folder), "transformers"


def calibrated(folder, shape=None, side_file=False, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
    tool = GPTQModel.load(str(unquantized(folder, **shape or {})), settings)
    tool.quantize(calibration(), backend=BACKEND.TORCH)
    tool.save(str(folder))
    if side_file:
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]
        (folder / "config.json").write_text(json.dumps(config))
    return read_by_gptqmodel(folder), "gptqmodel"


def group(*targets, **weights):
    return {"targets": list(targets), "weights": weights}


def groups(*each, **recipe):
    return {"config_groups": {f"group_{index}": one for index, one in enumerate(each)}} | recipe


def preset(scheme, *ignored):
    return {"targets": "Linear", "scheme": scheme, "ignore": ["lm_head", *ignored]}


def yarn(**options):
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
    return partial(edited, "tiny-qwen3-yarn", rope_parameters=rope | options, max_position_embeddings=512)


BY_32 = {"num_bits": 4, "strategy": "group", "group_size": 32}
ODD = {"hidden_size": 160, "intermediate_size": 224}
ERNIE = {"moe_intermediate_size": 24, "moe_num_experts": 5, "moe_k": 2, "tie_word_embeddings": False}
ALL_CHOSEN = {"num_experts_per_tok": 3}  # Otherwise, to round activations to 8 bits may flip a close choice.
QWEN_MOE = ALL_CHOSEN | {"kind": "qwen3_moe", "num_experts": 3, "moe_intermediate_size": 64}
ERNIE_MOE = ERNIE | {"kind": "ernie4_5_moe", "moe_intermediate_size": 64, "moe_k": 5, "moe_layer_start_index": 0}
MIXTRAL = ALL_CHOSEN | {"kind": "mixtral", "num_local_experts": 3}
GRANITE_MOE = ALL_CHOSEN | {"kind": "granitemoe", "num_local_experts": 3, "attention_multiplier": 0.2}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
OLDER_GEMMA = {"layer_types": ABSENT, "rope_parameters": ABSENT, "_sliding_window_pattern": ABSENT}

VARIANTS = {
    "granite": partial(
        shaped,
        "granite",
        embedding_multiplier=6.0,
        attention_multiplier=0.4,
        residual_multiplier=0.35,
        logits_scaling=0.6,
        rms_norm_eps=0.05,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    ),
    "qwen3_moe-unnormalised": partial(edited, "tiny-qwen3_moe", norm_topk_prob=False),
    "qwen3_moe-normalised": partial(edited, "tiny-qwen3_moe", norm_topk_prob=True),
    "qwen3_moe-window": partial(edited, "tiny-qwen3_moe", **WINDOW, max_window_layers=1),
    "qwen3_moe-sparse-step": partial(
        shaped,
        "qwen3_moe",
        hidden_size=32,
        head_dim=16,
        intermediate_size=40,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=19,
        attention_bias=True,
    ),
    "ernie-no-shared": partial(
        shaped,
        "ernie4_5_moe",
        **ERNIE,
        hidden_size=32,
        num_attention_heads=4,
        head_dim=16,
        intermediate_size=40,
        num_hidden_layers=6,
        moe_num_shared_experts=0,
        moe_layer_start_index=2,
        moe_layer_end_index=4,
        moe_layer_interval=2,
    ),
    "ernie-bias": partial(shaped, "ernie4_5_moe", **ERNIE, use_bias=True, moe_num_shared_experts=1),
    "ernie-bias-tied": partial(shaped, "ernie4_5_moe", **ERNIE | {"tie_word_embeddings": True}, use_bias=True),
    "ernie-least-sum": partial(edited, "tiny-ernie4_5_moe", moe_norm_min=0.9),
    "mixtral-window": partial(edited, "tiny-mixtral", sliding_window=21),
    "mixtral-all-experts": partial(shaped, "mixtral", num_local_experts=2, intermediate_size=45),
    "mixtral-one-expert": partial(shaped, "mixtral", num_local_experts=1, num_experts_per_tok=1),
    "granitemoe-odd": partial(
        shaped, "granitemoe", num_local_experts=11, intermediate_size=37, attention_bias=True, attention_multiplier=0.3
    ),
    "mistral-null-window": partial(edited, "tiny-mistral", sliding_window=None),
    "mistral-absent-window": partial(edited, "tiny-mistral", sliding_window=ABSENT),
    "mistral-qwens-switch": partial(edited, "tiny-mistral", use_sliding_window=False),
    "qwen2-window": partial(edited, "tiny-qwen2", **WINDOW, max_window_layers=1, layer_types=ABSENT),
    "qwen3-window": partial(edited, "tiny-qwen3", **WINDOW, max_window_layers=0, layer_types=ABSENT),
    "gemma3-older-keys": partial(
        edited,
        "tiny-gemma3",
        **OLDER_GEMMA,
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma3-defaults": partial(edited, "tiny-gemma3", **OLDER_GEMMA, query_pre_attn_scalar=ABSENT),
    "gemma3-untied": partial(
        shaped, "gemma3_text", head_dim=32, sliding_window=9, tie_word_embeddings=False, attention_bias=True
    ),
    "yarn-betas": yarn(beta_fast=4, beta_slow=0.5, truncate=False),
    "yarn-attention-factor": yarn(attention_factor=0.8),
    "yarn-mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
    "yarn-no-factor": yarn(factor=None),
    "yarn-older-keys": partial(
        edited,
        "tiny-qwen3-yarn",
        rope_parameters=ABSENT,
        rope_theta=1000.0,
        rope_scaling={"type": "yarn", "factor": 3.0},
    ),
    "yarn-length-outside": partial(yarn(), original_max_position_embeddings=256),
    "w8a16": partial(compressed, preset("W8A16")),
    "w4a16-symmetric": partial(compressed, preset("W4A16", "re:.*k_proj", "re:.*up_proj")),
    "w8a8-asymmetric": partial(
        compressed, groups(group("Linear", num_bits=8, strategy="channel", symmetric=False)), **ODD
    ),
    "w4a16-actorder": partial(
        compressed, groups(group("Linear", **BY_32, actorder="group")), gptq=True, loadable=False, **ODD
    ),
    "w4a16-actorder-weight": partial(compressed, groups(group("Linear", **BY_32, actorder="weight")), gptq=True),
    "fp8-block": partial(compressed, preset("FP8_BLOCK"), hidden_size=256, intermediate_size=384),
    "fp8-tensor": partial(compressed, preset("FP8"), **ODD),
    "mixed-groups": partial(
        compressed,
        groups(
            group("Linear", **BY_32, symmetric=False),
            group("re:.*down_proj", "lm_head", num_bits=8, strategy="channel"),
            group("model.layers.0.self_attn.q_proj", num_bits=8, type="float", strategy="tensor"),
            ignore=["re:.*o_proj"],
        ),
    ),
    "quantized-embeddings": partial(
        compressed, groups(group("Linear", **BY_32), group("Embedding", num_bits=8, strategy="channel")), loadable=False
    ),
    "tied-quantized-head": partial(compressed, groups(group("Linear", **BY_32), ignore=[]), tie_word_embeddings=True),
    "w4a16-qwen3_moe": partial(compressed, groups(group("Linear", **BY_32), ignore=["lm_head"]), **QWEN_MOE),
    "w4a16-ernie": partial(
        compressed, groups(group("Linear", **BY_32), ignore=["lm_head"]), loadable=False, **ERNIE_MOE
    ),
    "w4a16-mixtral": partial(
        compressed, groups(group("Linear", **BY_32), ignore=["lm_head"]), loadable=False, **MIXTRAL
    ),
    "w4a16-granitemoe": partial(
        compressed, groups(group("Linear", **BY_32), ignore=["lm_head"]), loadable=False, **GRANITE_MOE
    ),
    "fp8-partial-blocks": partial(
        rounded, "fp8", shape={"hidden_size": 160, "intermediate_size": 136}, scheme="FP8_BLOCK"
    ),
    "fp8-transformers": partial(transformers_fp8, (32, 64)),
    "fp8-transformers-tensor": partial(transformers_fp8, None),
    "fp8-qwen3_moe": partial(transformers_fp8, (32, 32), **QWEN_MOE),
    "gptq-8-bits": partial(rounded, "auto_gptq", shape=ODD, bits=8, group_size=-1),
    "gptq-head": partial(calibrated, bits=4, group_size=64, lm_head=True),
    "gptq-mixed-bits": partial(rounded, "auto_gptq", bits=4, group_size=32, layer_config={"down_proj": {"bits": 8}}),
    "gptq-granitemoe": partial(rounded, "auto_gptq", shape=GRANITE_MOE, bits=4, group_size=32),
    "awq-qwen2": partial(rounded, "auto_awq", shape={"kind": "qwen2"} | ODD, bits=4, group_size=32, sym=False),
    "awq-symmetric": partial(rounded, "auto_awq", bits=4, group_size=64, sym=True),
    "awq-mixtral": partial(rounded, "auto_awq", shape=MIXTRAL, bits=4, group_size=32, sym=False),
    "gptq-desc-act": partial(calibrated, side_file=True, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq-desc-act-8-bits": partial(calibrated, shape=ODD, bits=8, group_size=64, sym=False, desc_act=True),
    "gptq-v2": partial(calibrated, bits=4, group_size=-1, sym=False, act_group_aware=False, format="gptq_v2"),
    "gptq-dynamic": partial(
        calibrated, bits=4, group_size=32, dynamic={r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"-:.*o_proj": {}}
    ),
    "gptq-mixtral": partial(calibrated, shape=MIXTRAL, bits=4, group_size=32),
    "gptq-qwen3_moe": partial(calibrated, shape=QWEN_MOE, bits=4, group_size=32, desc_act=True),
}


def make(name, target):
    maker = VARIANTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        model, tool = maker(folder := Path(scratch) / name)
        weights = MODELS / maker.args[0] if maker.func is edited else target / name
        if maker.func is not edited:
            weights.mkdir(exist_ok=True)
            for file in ("config.json", "model.safetensors", "quantize_config.json"):
                if (folder / file).exists():
                    shutil.copy(folder / file, weights)
        variant = {"model": os.path.relpath(weights, target), "tool": f"{tool} {version(tool)}"}
        with torch.no_grad():
            if maker.func is edited:
                variant["config"] = json.loads((folder / "config.json").read_text())
            elif maker.func is not shaped:
                variant["sums"] = weight_sums(model)
            variant["cases"] = answers(model, {f"{n} tokens": random_tokens(n, seed=n) for n in PROMPT_LENGTHS})
    (target / f"{name}.json").write_text(json.dumps(variant, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help="by default, all")
    args, failed = parser.parse_args(), []
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or VARIANTS:
        try:
            make(name, args.folder)
        except Exception:  # No one environment has all the tools.
            traceback.print_exc()
            failed.append(name)
    raise SystemExit(f"Not made: {' '.join(failed)}" if failed else 0)
