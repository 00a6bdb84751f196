"""What becomes of vLLM's and FastDeploy's settings. A field of `Config` needs no row, and wins over one."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from ipc.errors import Refused

Verdict = Literal["the same", "renamed", "safe to drop", "not supported"]


@dataclass(frozen=True)
class Advice:
    verdict: Verdict
    note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # Paddock's, which stand for it


Rule = Advice | Callable[[Any], Advice]  # A function takes the setting's value.


def _drop(reason: str) -> Advice:
    return Advice("safe to drop", reason)


def _lacks(reason: str) -> Advice:
    return Advice("not supported", reason)


def _becomes(note: str = "", /, **settings: Any) -> Advice:
    return Advice("renamed", note, settings)


def _renamed(name: str, note: str = "") -> Rule:
    return lambda value: Advice("renamed", note, {name: value})


def _only(harmless: str, reason: str) -> Rule:
    """These values ask for what Paddock does anyway."""
    return lambda value: (_drop if str(value).lower() in harmless.split() else _lacks)(reason)


def _as_object(value: Any) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _graphs(value: Any) -> Advice:
    options = {name: str(each).lower() for name, each in _as_object(value).items()}
    if options.get("use_cudagraph") in ("false", "0") or options.get("cudagraph_mode") == "none":
        return _becomes(use_cudagraph=False)
    return _drop("graphs are on by default on a GPU, and there is no compiler to tune")


def _executor(value: Any) -> Advice:
    return _becomes(ray_address="auto") if value == "ray" else _drop("Paddock starts its own processes")


def _media_limits(value: Any) -> Advice:
    from launcher.frontend.prompt.media.prompt import MAX_IMAGES  # Every start reads this module, and few get here.

    counts = _as_object(value) or dict(re.findall(r"(\w+)=(\d+)", str(value)))  # as older releases of vLLM have it
    fits = all(
        str(count).isdecimal() and float(count) <= (MAX_IMAGES if kind == "image" else 0)
        for kind, count in counts.items()
    )
    return (_drop if fits else _lacks)(f"a request may have up to {MAX_IMAGES} images, and no video or audio")


def _reasoning(value: Any) -> Advice:
    if value in ("granite", "mistral", "openai_gptoss"):
        return _lacks("only reasoning in <think> tags is parsed")
    return _drop("reasoning in <think> tags is always parsed")


_NGRAM_SIZES = {"prompt_lookup_min", "prompt_lookup_max", "min_ngram_size", "max_ngram_size"}
_ROLES = "one command starts both roles: use --prefill N --decode N"
_HOSTS = "a replica stays on one host; others add replicas with --listen and `paddock join`"
_ROWS: dict[str, Rule] = {
    # The model
    "enforce_eager": _becomes(use_cudagraph=False),
    "compilation_config graph_optimization_config": _graphs,
    "dtype": _only("auto bfloat16 float16 half", "weights are kept in bfloat16 unless they are quantized"),
    "kv_cache_dtype": _only("auto bfloat16", "KV is kept in bfloat16"),
    "trust_remote_code code_revision": _drop("no code of a model's is run"),
    "load_format load_choices": _only("auto safetensors default default_v1", "weights are read from safetensors"),
    "tokenizer_mode config_format model_impl": _only("auto hf vllm", "Hugging Face's formats are read"),
    "tokenizer tokenizer_revision hf_config_path skip_tokenizer_init": _lacks("MODEL's own files are used"),
    "hf_overrides rope_scaling rope_theta disable_sliding_window": _lacks("edit config.json in a copy of the model"),
    "download_dir": _lacks("set HF_HOME instead"),
    "hf_token": _lacks("set HF_TOKEN instead"),
    "task convert": _only("auto generate none", "Paddock only generates text"),
    "pooler_config override_pooler_config enable_prompt_embeds": _lacks("there are no embeddings"),
    "enable_lora lora_modules max_loras max_lora_rank max_cpu_loras lora_dtype fully_sharded_loras": _lacks(
        "there is no LoRA: merge the adapter into the weights"
    ),
    "cpu_offload_gb": _lacks("weights stay on their device: try --quantization"),
    "enable_sleep_mode dynamic_load_weight load_strategy": _lacks("weights cannot be dropped or swapped in place"),
    # Answers
    "seed": _only("0", "a seed belongs to a request"),
    "generation_config": _only("auto", "the model's generation_config.json gives the defaults"),
    "override_generation_config": _lacks("edit generation_config.json in a copy of the model"),
    "default_chat_template_kwargs": _lacks("send chat_template_kwargs in each request"),
    "chat_template_content_format": _drop("it is found from the template"),
    "response_role": _only("assistant", "the role is always assistant"),
    "max_logprobs": _only(" ".join(map(str, range(21))), "a request may ask for up to 20"),
    "logprobs_mode": _only("raw_logprobs", "log-probabilities are the model's own"),
    "logits_processors tool_parser_plugin reasoning_parser_plugin tool_server middleware worker_cls": _lacks(
        "there are no such plugins"
    ),
    "reasoning_parser enable_reasoning": _reasoning,
    "enable_auto_tool_choice enable_logprob enable_mm enable_prompt_tokens_details enable_request_id_headers": _drop(
        "it is always on"
    ),
    "guided_decoding_backend guided_decoding_disable_any_whitespace structured_outputs_config": _drop(
        "structured output is always on, and has one backend"
    ),
    "speculative_model num_speculative_tokens spec_method spec_model spec_tokens": _lacks("use --speculative-config"),
    # Images
    "limit_mm_per_prompt": _media_limits,
    "mm_processor_kwargs": _lacks("send mm_processor_kwargs in each request"),
    "allowed_local_media_path": _lacks("send a file as a data: URL"),
    "mm_processor_cache_gb disable_mm_preprocessor_cache max_encoder_cache max_processor_cache": _drop(
        "the caches for images size themselves"
    ),
    # Scheduling and memory
    "enable_chunked_prefill max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold": _drop(
        "prompts are always computed in chunks of --max-num-batched-tokens"
    ),
    "enable_output_caching": _drop("answers are cached as prompts are, with --enable-prefix-caching"),
    "kv_cache_ratio static_decode_blocks": _drop("prompts and answers share one pool"),
    "device_memory_utilization": _renamed("gpu_memory_utilization"),
    "kv_offloading_size": _renamed("swap_space"),
    "kv_cache_memory_bytes": _lacks("give the pool's size in blocks, with --num-gpu-blocks-override"),
    "scheduling_policy": _drop("requests always run by their `priority`, and then in the order of their arrival"),
    "async_scheduling num_scheduler_steps use_v2_block_manager preemption_mode max_seq_len_to_capture use_warmup "
    "attention_backend optimization_level cuda_graph_sizes cudagraph_capture_sizes max_cudagraph_capture_size "
    "disable_custom_all_reduce enable_custom_all_reduce disable_cascade_attn prefix_caching_hash_algo "
    "max_parallel_loading_workers kv_offloading_backend disable_frontend_multiprocessing stream_interval "
    "use_tqdm_on_load safetensors_load_strategy numa_bind": _drop("it tunes a part that Paddock does its own way"),
    # Processes and hosts
    "workers": _renamed("api_server_count"),
    "distributed_executor_backend data_parallel_backend": _executor,
    "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size": _only(
        "1", "a model is divided only by --tensor-parallel-size"
    ),
    "enable_expert_parallel enable_eplb all2all_backend": _lacks("experts are divided by --tensor-parallel-size"),
    "splitwise_role": _only("mixed", _ROLES),
    "kv_transfer_config innode_prefill_ports router": _lacks(_ROLES),
    "engine_worker_queue_port cache_queue_port pd_comm_port rdma_comm_ports": _drop("one host's processes use no port"),
    "controller_port": _drop("the control routes are on --port"),
    "master_addr master_port node_rank headless ips data_parallel_address data_parallel_rpc_port data_parallel_rank "
    "data_parallel_start_rank data_parallel_size_local": _lacks(_HOSTS),
    "shutdown_timeout timeout_graceful_shutdown": _renamed("drain_timeout", "0 ends open requests at once"),
    "timeout": _drop("a process that hangs is always replaced, after --hang-timeout"),
    # HTTP and logs
    "ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh uds root_path": _lacks("put a proxy in front"),
    "allow_credentials allowed_methods allowed_headers": _lacks("of CORS, only --allowed-origins can be set"),
    "collect_detailed_traces": _drop("a trace always has a span for each stage of its request"),
    "enable_log_requests": _becomes(log_prompts=True),
    "disable_log_requests max_log_len": _drop("prompts are logged only with --log-prompts"),
    "disable_log_stats uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints log_level": _drop(
        "the log has no line for each poll, nor for statistics"
    ),
    "disable_fastapi_docs": _drop("there is only /openapi.json, which needs the API key"),
}
RULES = {name: rule for names, rule in _ROWS.items() for name in names.split()}

SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "cc": "compilation_config",
    "dcp": "decode_context_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "O": "optimization_level",
}
SWITCH = re.compile(r"(no|enable|disable|trust|enforce|skip|async|allow|fully)_|(headless|numa_bind)$")  # by its name

# Settings of the same name, whose meaning differs a little.
NOTES = {
    "gpu_memory_utilization": "here a share of what is free once the weights are loaded, not of the whole card",
    "otlp_traces_endpoint": "here OTLP goes over HTTP, which collectors take on port 4318, and not over gRPC on 4317",
    "nnodes": "hosts add replicas, and need --listen; they do not split one",
}


def advise_on_value(name: str, value: Any) -> Advice | None:
    """For a field of `Config`, if this is a value that only the other servers take."""
    text = str(value).lower()
    if name == "quantization" and re.match("awq|gptq|fp8$|compressed.tensors", text):
        return _drop("a quantized checkpoint names its own format; for any other, use wint8 or wint4")
    if name == "runner" and text in ("auto", "generate", "pooling", "draft"):
        return (_drop if text in ("auto", "generate") else _lacks)("Paddock only generates text")
    if name == "device" and text == "cuda":
        return _becomes(device="gpu")
    if name == "cache_transfer_protocol" and re.search("ipc|rdma", text):
        return _drop("within a host there is no choice; between hosts, mooncake uses RDMA")
    if name == "max_model_len" and text in ("-1", "auto"):
        return _drop("the default is the model's length, or as much of it as fits")
    short = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(value))
    if short and name in ("max_model_len", "max_num_batched_tokens"):
        unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]]
        return _becomes(**{name: round(float(short[1]) * unit)})
    if name == "speculative_config" and _NGRAM_SIZES & (options := _as_object(value)).keys():
        kept = {key: each for key, each in options.items() if key not in _NGRAM_SIZES}
        return _becomes("the sizes of n-grams cannot be set", speculative_config=kept)
    if name == "tool_call_parser":
        from launcher.frontend.reply.formats import choose_format

        try:
            choose_format(text, None)
        except Refused as error:
            return _lacks(str(error))
    return None
