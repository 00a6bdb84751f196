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
    """None means that the plan chooses."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str = Field(min_length=1)
    host: str = _setting("127.0.0.1", "Address to listen on.", min_length=1)
    port: Int = _setting(8000, "Port to listen on; 0 picks a free one.", ge=0, le=65535)
    api_key: Texts = _setting(None, "Key that clients must send; repeat it for more. PADDOCK_API_KEY stands in for it.")
    tenants: str | None = _setting(
        None, "A YAML file of tenants, with their keys, weights and limits. SIGHUP reads it again.", min_length=1
    )
    max_concurrency: Int | None = _setting(
        None, "Requests that may be open at once, running or waiting; one more gets a 429.", ge=1, lt=2**31
    )
    max_waiting_time: Float = _setting(
        -1.0, "Seconds after which a request that has not begun gets a 429; -1 is no limit.", ge=-1, lt=2**31
    )
    metrics_port: Int | None = _setting(None, "Port that serves /metrics alone, with no key.", ge=1, le=65535)
    ssl_certfile: str | None = _setting(None, "PEM file of the certificates, for TLS on --port.", min_length=1)
    ssl_keyfile: str | None = _setting(None, "PEM file of the key. Default: it is in --ssl-certfile.", min_length=1)
    api_server_count: Int | None = _setting(
        None, "Front ends, the processes that serve HTTP on this host. Default: by the cluster's size.", ge=1, le=256
    )
    served_model_name: Texts = _setting(None, "The model's name in the API; repeat it for aliases. Default: MODEL.")
    revision: str | None = _setting(None, "Branch, tag or commit of a hub model.")
    quantization: Annotated[Literal["wint8", "wint4"] | None, BeforeValidator(_lower_case)] = _setting(
        None, "Round the weights to 8 or 4 bits as they load: wint8 or wint4. Quantized checkpoints need no flag."
    )
    chat_template: str | None = _setting(None, "A Jinja chat template, or a file that holds one.")
    tool_call_parser: Annotated[str | None, BeforeValidator(_lower_case)] = _setting(
        None, "Format of tool calls: qwen, llama3, granite, mistral or smollm2. Default: chosen from the chat template."
    )
    allowed_media_domains: Annotated[list[str], BeforeValidator(_comma_list)] = _setting(
        [], "Hosts from which image URLs may be fetched, separated by commas. Default: none."
    )
    allowed_origins: Annotated[list[str], BeforeValidator(_origins)] = _setting(
        [], "Origins of the web pages that may call the model, separated by commas, or *. Default: none."
    )

    device: Annotated[Literal["auto", "cpu", "gpu", "xpu"], BeforeValidator(_lower_case)] = _setting(
        "auto", "Kind of device: gpu, xpu or cpu. auto takes the first that works."
    )
    device_ids: Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_comma_list)] = _setting(
        None, "Devices that workers may take, such as 0,1; none leaves all work to other hosts."
    )
    data_parallel_size: Int | None = _setting(None, "Replicas in the mixed role. Default: 1.", ge=1, le=MAX_WORKERS)
    tensor_parallel_size: Int = _setting(1, "Workers in each replica.", ge=1, le=MAX_WORKERS)
    prefill: Int | None = _setting(None, "Replicas in the prefill role; needs --decode.", ge=1, le=MAX_WORKERS)
    decode: Int | None = _setting(None, "Replicas in the decode role; needs --prefill.", ge=1, le=MAX_WORKERS)
    prefill_tp: Int | None = _setting(None, "Workers in each prefill replica, if it differs.", ge=1, le=MAX_WORKERS)
    decode_tp: Int | None = _setting(None, "Workers in each decode replica, if it differs.", ge=1, le=MAX_WORKERS)
    min_remote_prefill_tokens: Int = _setting(
        16, "A prompt with fewer uncached tokens goes straight to decode.", ge=0, lt=2**31
    )
    autoscale: bool = _setting(
        False, "Move devices between prefill and decode as the load shifts, and report how many replicas it needs."
    )

    max_num_seqs: Int = _setting(64, "Requests that a replica runs at once.", ge=1, le=MAX_NUM_SEQS)
    max_model_len: Int | None = _setting(None, "Longest prompt plus answer. Default: the model's.", ge=2, lt=2**31)
    max_num_batched_tokens: Int | None = _setting(None, "Tokens that one step computes. Default: 512.", ge=1, le=2**20)
    use_cudagraph: bool | None = _setting(None, "Replay decode steps from captured graphs. Default: on for gpu.")
    speculative_config: Annotated[SpeculativeConfig | None, BeforeValidator(read_speculative_config)] = _setting(
        None,
        "How tokens are drafted, as JSON with method (none, ngram or draft_model), model and num_speculative_tokens. "
        "Default: ngram on cpu.",
    )

    block_size: Int = _setting(64, "Tokens in a KV block.", ge=16, le=4096, multiple_of=16)
    gpu_memory_utilization: Float | None = _setting(
        None, "Share of the free memory that the device pools may take. Default: 0.4.", gt=0, le=1
    )
    num_gpu_blocks_override: Int | None = _setting(None, "Blocks in each device pool, on any device.", ge=1, lt=2**31)
    enable_prefix_caching: bool | None = _setting(None, "Reuse the KV of earlier requests. Default: on, as a rule.")
    swap_space: Float | None = _setting(None, "GiB of each role's host pool. Default: none.", ge=0, le=2**20)
    num_cpu_blocks: Int | None = _setting(None, "The host pool's size in blocks instead.", ge=0, lt=2**31)
    kvcache_storage_backend: Annotated[str | None, BeforeValidator(_lower_case)] = _setting(
        None, "Attention store: file, redis, mooncake, attention_store or module:Class."
    )
    kvcache_storage_url: str = _setting("", "Where the store is; a folder for file.")

    hang_timeout: Float = _setting(10.0, "Seconds without progress after which a process is hung.", ge=1)
    startup_timeout: Float = _setting(600.0, "Seconds that a start or a restart may take.", gt=0)
    drain_timeout: Float = _setting(30.0, "Seconds that open requests get to finish at a stop.", ge=0)
    max_restarts: Int = _setting(5, "Restarts within two minutes, or in a row, before a replica is given up.", ge=0)
    spares: bool = _setting(True, "Keep spare processes, for fast restarts.")

    listen: str | None = _setting(None, "HOST:PORT on which other hosts join. It needs PADDOCK_CLUSTER_TOKEN.")
    nnodes: Int = _setting(1, "Hosts to wait for before starting, this one included.", ge=1, le=MAX_WORKERS)
    advertise_address: str | None = _setting(None, "Address at which other hosts reach this one.", min_length=1)
    host_timeout: Float = _setting(10.0, "Seconds of silence after which a host, or its launcher, is lost.", ge=1)
    cache_transfer_protocol: Annotated[Literal["zmq", "mooncake"], BeforeValidator(_lower_case)] = _setting(
        "zmq", "How KV moves between hosts: zmq or mooncake."
    )
    cache_transfer_port: Int = _setting(
        0, "First of this host's six ports for KV between hosts; 0 picks free ones.", ge=0, le=65530
    )
    ray_address: str | None = _setting(None, "A Ray cluster that places the workers, such as auto.", min_length=1)
    ray_http_port: Int | None = _setting(
        None, "Port on which each host that Ray places serves clients too, at --host.", ge=1, le=65535
    )

    runner: str = _setting(BUILT_IN_RUNNER, "A model runner, as module:Class.")
    log_dir: str | None = _setting(None, "Folder that gets a copy of the log, as paddock.log.")
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower_case)] = _setting(
        "text", "Format of the log's lines: text or json."
    )
    log_prompts: bool = _setting(False, "Write each request's prompt to the log.")
    otlp_traces_endpoint: Annotated[str | None, AfterValidator(_collector_url)] = _setting(
        None, "URL of a collector that gets a trace of each request, as OTLP over HTTP."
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
