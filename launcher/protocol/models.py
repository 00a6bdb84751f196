"""The models that a cluster serves. It has one, and a second while `paddock update` replaces the first.

A model here is the weights with all the settings that an update can change. Each has its own cache managers and pools.
"""

from ipc.codec import message
from ipc.messages import WorkerSettings
from launcher.protocol.events import Json

FIRST_MODEL = 0  # the number of the one that the flags of `paddock serve` describe
CHECKING, FETCHING, ROLLING, ROLLING_BACK = "checking", "fetching", "rolling", "rolling_back"
DONE, FAILED = "done", "failed"


@message
class ModelSpec:
    """All that a host needs to get a model, and to know that it has the same as the first host."""

    number: int  # FIRST_MODEL, or a random number for one that an update brings
    serial: int  # One more than its predecessor's. It goes into its cache managers' names.
    given: Json  # the settings that updates have changed, as they were given
    settings: Json  # those that an update can change, with all that was open resolved
    may_shorten: bool  # see `Resolved`
    worker: WorkerSettings  # as on the first host
    vocab_size: int
    content: bytes = b""  # the digest of the weights, if blocks are shared with a store or other hosts
    texts: bytes = b""  # the digest of the tokenizer, the templates and the sampling defaults
    system_fingerprint: str = ""
    weights: str = ""
    quantization: str | None = None


@message
class AskUpdate:
    """Front end to first launcher, which gives an `Answer` once it has begun."""

    id: int
    settings: Json


@message
class BeginUpdate:
    """First launcher to controller, again and again until `Health` shows the update."""

    model: ModelSpec


@message
class UpdateStatus:
    id: int  # the new model's number
    model: str
    state: str  # CHECKING, FETCHING, ROLLING, ROLLING_BACK, DONE or FAILED
    replaced: int = 0  # replicas that serve the new model
    replicas: int = 0
    error: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state in (DONE, FAILED)


@message
class KeepModels:
    """Controller to a host's launcher: get these, and forget any other."""

    models: list[ModelSpec]
    packed: list[int]  # those whose packed weights it is to keep


@message
class ModelFetched:
    """A host's launcher to controller: its workers can start with this model, and its front ends have loaded it."""

    number: int
    error: str | None = None  # or why not
