"""What a front end and its launchers say to each other."""

from typing import Any

from ipc.codec import message
from launcher.protocol.keys import Keys
from launcher.protocol.models import FIRST_MODEL

STARTING = "The cluster is starting."
AWAITS_HOST = "The cluster is waiting for a host to join."
UPDATING = "An update is under way: try again when it has ended."
DRAINING = "The cluster is draining, and takes no new request."


@message
class Standing:
    """All that a front end knows of the cluster without asking. It is sent whenever it changes."""

    keys: Keys
    logs_prompts: bool = False
    has_served: bool = False
    unready: str | None = STARTING  # why a request that arrives now gets a 503
    is_draining: bool = False
    is_updating: bool = False
    model: int = FIRST_MODEL  # that new requests are for
    max_model_len: int | None = None  # if the pools have lowered it
    workers: int = 0  # of the cluster, for each host that serves clients
    front_ends: int = 1  # on this host, which share its memory


@message
class ModelTexts:
    """The files from which a front end serves a model. They are read once, so all front ends always have the same."""

    names: list[str]
    system_fingerprint: str
    vocab_size: int
    max_model_len: int
    config: dict[str, Any]  # config.json, with the settings for images
    folder: str  # for messages
    tokenizer: str  # tokenizer.json
    generation_config: str  # as JSON, which has no limit on numbers
    configured_tokens: dict[str, str]  # the special tokens by role, as tokenizer_config.json has them,
    named_tokens: dict[str, str]  # and once special_tokens_map.json has overruled it
    templates: dict[str, list[str]]  # each one's origin and text, by its name
    tool_call_parser: str | None
    media_domains: list[str]
    number: int = FIRST_MODEL  # see `ModelSpec`


@message
class Serve:
    """A front end's task. One that replaces another gets the models with it, and accepts no connection before that."""

    name: str
    listener: int  # a descriptor that it has inherited
    metrics_listener: int | None
    certificate: int | None  # likewise, of the port's key and certificates, under TLS
    owner_token: str
    is_first_host: bool
    allowed_origins: list[str]
    traces_endpoint: str | None
    standing: Standing
    models: list[ModelTexts]


@message
class Serving:
    """Front end to launcher: it has loaded the model, and knows that the cluster has been ready."""


@message
class ModelLoaded:
    """Front end to launcher."""

    number: int
    error: str | None = None  # why its files cannot be used


@message
class ForgetModel:
    """Launcher to front end."""

    number: int


@message
class Drained:
    """Front end to launcher, once the cluster drains: it owes no client an answer."""


@message
class Close:
    """Launcher to front end: end each open request with this error, and exit."""

    reason: str


@message
class StopCluster:
    """Front end to first launcher, which gives an `Answer`."""

    id: int
