"""The settings of `paddock serve`. The flags, the config file's keys and `Cluster`'s keywords are all these fields."""

import difflib
import re
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from ipc.errors import Refused
from launcher.settings.speculation import SpeculativeConfig, read_speculative_config

MAX_NUM_SEQS = 512  # on every device
MAX_WORKERS = 1024
COUNT_SETTINGS = {"mixed": "data_parallel_size", "prefill": "prefill", "decode": "decode"}  # by role
REPEATABLE = ("api_key", "served_model_name")  # They take one text, or several.
BUILT_IN_RUNNER = "worker.paddle_runner:PaddleRunner"
SECRETS = ("api_key", "kvcache_storage_url", "otlp_traces_endpoint")  # No message may show their values.


def _comma_list(value: object) -> object:
    if not isinstance(value, str | int):
        return value
    return [] if str(value).lower() == "none" else [each.strip() for each in str(value).split(",")]


def _origins(value: object) -> object:
    """vLLM's flag takes a JSON list. A browser sends its origin in lower case, and with no path."""
    if isinstance(value, str):
        value = re.sub(r'^\[|\]$|"', "", value.strip()) or "none"
    listed = _comma_list(value)
    if not isinstance(listed, list):
        return listed
    origins = [str(each).lower().removesuffix("/") for each in listed]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", each) for each in origins):
        raise ValueError("each origin must be like https://app.example.com or http://localhost:3000, or be *")
    return origins


def _collector_url(url: str | None) -> str | None:
    if url is None:
        return None
    if "@" in url or "?" in url:  # The URL goes to every host, and into the log.
        raise ValueError("it may hold no password and no query, so put the key in OTEL_EXPORTER_OTLP_HEADERS")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch(r"[!-~]+", url):
            return url
    raise ValueError("Paddock sends OTLP over HTTP, and not over gRPC, so it must be like http://localhost:4318")


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) and ":" not in value else value


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _one_or_more(value: object) -> object:
    if value == []:
        raise ValueError("Input should have at least one value")
    return value if value is None or isinstance(value, list) else [value]


Texts = Annotated[
    list[Annotated[str, Field(min_length=1)]] | None,
    BeforeValidator(_one_or_more),
    PlainSerializer(lambda texts: texts[0] if texts and len(texts) == 1 else texts),  # The plan shows one as it came.
]
Int = Annotated[int, BeforeValidator(_not_a_switch)]
Float = Annotated[float, BeforeValidator(_not_a_switch)]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Config(BaseModel):
    """None means that a setting was not given. `rules.resolve` fills in those that then need a value.

    A description is its flag's help, and `help.py` adds the default to it. It ends with a "Default:" sentence of its
    own only where neither the field nor the device rules have the value.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str = Field(min_length=1)
    host: str = _setting("127.0.0.1", "The address to listen on. Use 0.0.0.0 for clients on other hosts.", min_length=1)
    port: Int = _setting(8000, "The port to listen on. 0 picks a free one.", ge=0, le=65535)
    api_key: Texts = _setting(
        None, "A key that clients must send. Repeat the flag for several keys. Default: PADDOCK_API_KEY, if it is set."
    )
    tenants: str | None = _setting(
        None,
        "A YAML file of tenants: teams with their own keys, weights and limits. SIGHUP reads it again.",
        min_length=1,
    )
    max_concurrency: Int | None = _setting(
        None, "The most requests that may run or wait at once. Any further request gets a 429.", ge=1, lt=2**31
    )
    max_waiting_time: Float = _setting(
        -1.0, "A request that has not begun after this many seconds gets a 429. -1 means no limit.", ge=-1, lt=2**31
    )
    metrics_port: Int | None = _setting(
        None, "A second port, which serves only /metrics and needs no key.", ge=1, le=65535
    )
    ssl_certfile: str | None = _setting(None, "A PEM file of certificates. With it, --port serves TLS.", min_length=1)
    ssl_keyfile: str | None = _setting(
        None, "A PEM file with the private key for TLS. Default: the key in --ssl-certfile.", min_length=1
    )
    api_server_count: Int | None = _setting(
        None, "The number of front ends, the processes that serve HTTP, on this host.", ge=1, le=256
    )
    served_model_name: Texts = _setting(
        None, "The model's name in the API. Repeat the flag to add aliases. Default: MODEL."
    )
    revision: str | None = _setting(None, "The branch, tag or commit of a hub model.")
    quantization: Annotated[Literal["wint8", "wint4"] | None, BeforeValidator(_lower_case)] = _setting(
        None,
        "Round the weights to 8 bits (wint8) or 4 bits (wint4) as they load. A quantized checkpoint needs no flag.",
    )
    chat_template: str | None = _setting(
        None, "A Jinja chat template, or a file that holds one. Default: the model's own."
    )
    tool_call_parser: Annotated[str | None, BeforeValidator(_lower_case)] = _setting(
        None,
        "The format of the model's tool calls: qwen, llama3, granite, mistral or smollm2. "
        "Default: chosen from the chat template.",
    )
    allowed_media_domains: Annotated[list[str], BeforeValidator(_comma_list)] = _setting(
        [], "The hosts from which image URLs may be fetched, separated by commas. Default: none."
    )
    allowed_origins: Annotated[list[str], BeforeValidator(_origins)] = _setting(
        [], "The origins of the web pages that may call the model, separated by commas, or * for all. Default: none."
    )

    device: Annotated[Literal["auto", "cpu", "gpu", "xpu"], BeforeValidator(_lower_case)] = _setting(
        "auto", "The kind of device: gpu, xpu or cpu. auto takes the first of these that works."
    )
    device_ids: Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_comma_list)] = _setting(
        None,
        "The devices that workers may take, such as 0,1. "
        "0,0 lets two workers share a card, and none leaves all work to other hosts. Default: all.",
    )
    data_parallel_size: Int | None = _setting(
        None,
        "The number of mixed replicas, which do both prefill and decode. "
        "Default: 1, or none with --prefill and --decode.",
        ge=1,
        le=MAX_WORKERS,
    )
    tensor_parallel_size: Int = _setting(
        1, "The number of workers in each replica. They divide the model among them.", ge=1, le=MAX_WORKERS
    )
    prefill: Int | None = _setting(
        None, "The number of prefill replicas, which compute prompts. It needs --decode.", ge=1, le=MAX_WORKERS
    )
    decode: Int | None = _setting(
        None, "The number of decode replicas, which write answers. It needs --prefill.", ge=1, le=MAX_WORKERS
    )
    prefill_tp: Int | None = _setting(
        None, "The number of workers in each prefill replica. Default: --tensor-parallel-size.", ge=1, le=MAX_WORKERS
    )
    decode_tp: Int | None = _setting(
        None, "The number of workers in each decode replica. Default: --tensor-parallel-size.", ge=1, le=MAX_WORKERS
    )
    min_remote_prefill_tokens: Int = _setting(
        16, "A prompt with fewer uncached tokens than this goes straight to a decode replica.", ge=0, lt=2**31
    )
    autoscale: bool = _setting(
        False,
        "Move devices between prefill and decode as the load shifts, and report how many replicas the load needs.",
    )

    max_num_seqs: Int = _setting(
        64, f"The most requests that a replica runs at once, up to {MAX_NUM_SEQS}.", ge=1, le=MAX_NUM_SEQS
    )
    max_model_len: Int | None = _setting(
        None,
        "The most tokens in a prompt and its answer together. "
        "Default: the model's own length, or less if a device pool cannot hold that.",
        ge=2,
        lt=2**31,
    )
    max_num_batched_tokens: Int | None = _setting(None, "The most tokens that one step computes.", ge=1, le=2**20)
    use_cudagraph: bool | None = _setting(None, "Replay decode steps from captured CUDA graphs.")
    speculative_config: Annotated[SpeculativeConfig | None, BeforeValidator(read_speculative_config)] = _setting(
        None,
        "How to draft tokens ahead, as JSON with the keys method (none, ngram or draft_model), model and "
        "num_speculative_tokens.",
    )

    block_size: Int = _setting(
        64, "The number of tokens in a block of the KV cache, a multiple of 16.", ge=16, le=4096, multiple_of=16
    )
    gpu_memory_utilization: Float | None = _setting(
        None,
        "The share of memory that the device pools may take, out of what is free once the weights are loaded.",
        gt=0,
        le=1,
    )
    num_gpu_blocks_override: Int | None = _setting(
        None,
        "The number of blocks in each device pool, on any kind of device. "
        "Default: worked out from --gpu-memory-utilization.",
        ge=1,
        lt=2**31,
    )
    enable_prefix_caching: bool | None = _setting(
        None, "Reuse the KV of earlier requests that began with the same tokens."
    )
    swap_space: Float | None = _setting(
        None,
        "The size in GiB of each role's host pool, which keeps blocks that the device pools evict. "
        "Default: no host pool.",
        ge=0,
        le=2**20,
    )
    num_cpu_blocks: Int | None = _setting(
        None, "The size of each role's host pool in blocks, in place of --swap-space.", ge=0, lt=2**31
    )
    kvcache_storage_backend: Annotated[str | None, BeforeValidator(_lower_case)] = _setting(
        None,
        "An attention store, which keeps KV outside the cluster: file, redis, mooncake, attention_store or "
        "module:Class. It turns prefix caching on.",
    )
    kvcache_storage_url: str = _setting("", "The address of the attention store. For the file backend, it is a folder.")

    hang_timeout: Float = _setting(10.0, "Restart a process that makes no progress for this many seconds.", ge=1)
    startup_timeout: Float = _setting(600.0, "The seconds that a start or a restart may take.", gt=0)
    drain_timeout: Float = _setting(30.0, "The seconds that open requests get to finish when the cluster stops.", ge=0)
    max_restarts: Int = _setting(
        5, "Give up a replica that needs more restarts than this, within two minutes or in a row.", ge=0
    )
    spares: bool = _setting(True, "Keep spare processes, which make restarts faster and cost memory.")

    listen: str | None = _setting(None, "The HOST:PORT at which other hosts can join. It needs PADDOCK_CLUSTER_TOKEN.")
    nnodes: Int = _setting(
        1, "The number of hosts to wait for before starting, this one included.", ge=1, le=MAX_WORKERS
    )
    advertise_address: str | None = _setting(
        None, "The address at which other hosts reach this one. Default: worked out from --listen.", min_length=1
    )
    host_timeout: Float = _setting(10.0, "Count a host as lost when it has been silent for this many seconds.", ge=1)
    cache_transfer_protocol: Annotated[Literal["zmq", "mooncake"], BeforeValidator(_lower_case)] = _setting(
        "zmq", "How KV moves between hosts: zmq or mooncake."
    )
    cache_transfer_port: Int = _setting(
        0, "The first of the six ports that this host uses for KV between hosts. 0 picks free ones.", ge=0, le=65530
    )
    ray_address: str | None = _setting(
        None, "The address of a Ray cluster that places the workers, such as auto.", min_length=1
    )
    ray_http_port: Int | None = _setting(
        None, "A port on which each host that Ray places serves clients too, at --host.", ge=1, le=65535
    )

    runner: str = _setting(BUILT_IN_RUNNER, "The class that runs the model, as module:Class.")
    log_dir: str | None = _setting(None, "A folder that gets a copy of the log, as paddock.log.")
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower_case)] = _setting(
        "text", "The format of the log: text or json."
    )
    log_prompts: bool = _setting(False, "Write each request's prompt to the log.")
    otlp_traces_endpoint: Annotated[str | None, AfterValidator(_collector_url)] = _setting(
        None, "The URL of a collector that gets a trace of each request, as OTLP over HTTP."
    )

    @property
    def model_names(self) -> list[str]:
        """The model's name in the API, and then its aliases."""
        return list(dict.fromkeys(self.served_model_name or [self.model]))

    @property
    def draft_model(self) -> str | None:
        return self.speculative_config.model if self.speculative_config else None


def roles(config: Config) -> dict[str, tuple[int, int]]:
    """Each role's number of replicas, and of ranks in each, for resolved settings."""
    every = {
        "mixed": (config.data_parallel_size, config.tensor_parallel_size),
        "prefill": (config.prefill, config.prefill_tp),
        "decode": (config.decode, config.decode_tp),
    }
    return {role: (replicas, ranks) for role, (replicas, ranks) in every.items() if replicas and ranks}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_switch(name: str) -> bool:
    return name in Config.model_fields and Config.model_fields[name].annotation in (bool, bool | None)


def make_config(settings: dict[str, Any]) -> Config:
    for name in settings:
        if name not in Config.model_fields:
            close = difflib.get_close_matches(name, Config.model_fields, n=1)
            advice = f"did you mean {close[0]!r}?" if close else "`paddock serve --help` lists them."
            raise Refused(f"There is no setting {name!r}: {advice}")
    if "model" not in settings:
        raise Refused("Name a model: `paddock serve MODEL` takes a hub name or a folder.")
    try:
        return Config(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        name, rule = str(first["loc"][0]), first["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        if first["type"] == "string_unicode":
            rule = "it is not text in this locale's encoding, so set PYTHONUTF8=1 or a UTF-8 locale"
        if name == "quantization":  # vLLM's flag names the checkpoint's format.
            rule += ". A checkpoint in AWQ, GPTQ, FP8 or compressed-tensors needs no flag, as its config.json says so"
        shown = "that" if name in SECRETS else repr(first["input"])
        raise Refused(f"{'MODEL' if name == 'model' else flag(name)} cannot be {shown}: {rule}.") from None
