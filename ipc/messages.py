"""Messages that start and stop processes. Those about requests are in `ipc.leases`."""

from dataclasses import field
from typing import Any

from ipc.codec import message
from ipc.kv import KVShape
from ipc.leases import HeldLease
from ipc.memory import Handle, PoolHandle

TIERS = ("device", "host", "peer", "store")  # nearest first; a peer is another cache manager
DRAFT = "draft"  # in place of a tier, for a draft model's pool: no request is ever filled from it


@message
class Hello:
    """Child to launcher: the imports are done."""


@message
class DraftSettings:
    """A draft model, as one host has it."""

    name: str
    model_path: str
    commit: str | None  # of a hub model
    config: dict[str, Any]
    fingerprint: dict[str, list[int]]
    shape: KVShape
    vocab_size: int
    positions: int
    content: bytes = b""  # the digest of its weights, in a cluster of several hosts


@message
class SpeculationSettings:
    method: str  # ngram or draft_model
    most_tokens: int  # in one draft
    is_optional: bool = False  # It was only the default, so a worker where it could change an answer does without.
    draft: DraftSettings | None = None


@message
class WorkerSettings:
    model_path: str
    config: dict[str, Any]
    fingerprint: dict[str, list[int]]  # of the checkpoint's files when the cluster started
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    use_cudagraph: bool = False
    graphs_optional: bool = False  # They were only the default, so a host that cannot capture them does without.
    speculation: SpeculationSettings | None = None


@message
class Assign:
    """Launcher to a spare: become this worker."""

    name: str
    replica: str
    rank: int
    ranks: int
    device: str
    cores: list[int]
    weights: Handle
    group: Handle
    settings: WorkerSettings
    threads: int
    has_card_alone: bool = False  # Nothing else of the cluster is on its device yet, or can be.
    draft_weights: Handle | None = None  # if this worker runs the draft model


@message
class Loaded:
    """Worker to controller."""

    shape: KVShape
    working_bytes: int
    description: str
    free_bytes: int | None = None  # on its card, once the weights are there; None if its device is the host's memory
    free_before_bytes: int | None = None  # likewise, before it loaded them
    device: str = ""
    speculation: str = ""  # a few words for the start-up log, from a worker that decides on drafts


@message
class PeerSettings:
    """How a cache manager serves those of other hosts."""

    protocol: str  # zmq or mooncake
    bind: str  # the IP address to listen on
    host: str  # where they reach it. If that is not known, it is `bind`, a wildcard: see `Sharing`.
    port: int  # It may take this port and the next two; 0 picks free ones.
    secret: bytes  # see `ipc.curve`


@message
class Manage:
    """Controller to a cache manager, once the workers' KV shape is known. A later controller's repeats the first."""

    role: str
    block_size: int
    shapes: list[KVShape]  # one for each rank
    device_blocks: int  # that can be leased, in each pool
    host_blocks: int
    store_backend: str | None
    store_url: str
    model_identity: bytes
    peers: PeerSettings | None = None  # None in a cluster of one host
    draft_shape: KVShape | None = None  # Then each replica has one more pool, on its first device.
    draft_blocks: int = 0


@message
class Listening:
    """Cache manager to controller, in answer to `Survey`."""

    epoch: int
    address: str
    peer_address: str = ""  # for `RemotePools`; it holds `ipc.curve.tcp_address(host, port)`
    replicas: list[str] = field(default_factory=list)  # whose pools it has made
    leases: list[HeldLease] = field(default_factory=list)


@message
class OpenPools:
    """Controller to cache manager: create a replica's pools unless they exist, and grant them to its workers."""

    replica: str
    devices: list[str]
    # It names one start of the replica: with a new one, the pools' last holders have been reaped. It comes back in the
    # answer, which may arrive after the replica has restarted again.
    attempt: int


@message
class Pools:
    """Cache manager to controller, in answer. That passes it to other roles' managers, which map the pools."""

    replica: str
    shapes: list[KVShape]
    handles: list[PoolHandle]
    attempt: int = 0


@message
class NoPools:
    """Cache manager to controller, in place of `Pools`: they cannot be made."""

    replica: str
    reason: str
    attempt: int


@message
class RemotePools:
    """Controller to cache manager: a replica on another host, whose blocks a `Source` may name."""

    replica: str
    peer_address: str


@message
class ClosePools:
    """Controller to cache manager: drop a replica's pools, or the mapping of a peer's."""

    replica: str


@message
class PoolsClosed:
    """Cache manager to controller, in answer, once it has let go of the memory."""

    replica: str


@message
class Attach:
    """Controller to worker: claim your pool there, unless you have."""

    address: str


@message
class PoolClaim:
    """Worker to cache manager."""

    replica: str
    rank: int


@message
class Grant:
    """Cache manager to worker."""

    handle: PoolHandle
    draft: PoolHandle | None = None  # for rank 0


@message
class ClaimRefused:
    reason: str


@message
class Ready:
    """Worker to controller."""


@message
class PoolUsage:
    tier: str
    device: str
    blocks: int
    bytes: int
    used_blocks: int
    cached_blocks: int
    replica: str | None = None  # None for the host pool


@message
class TierUsage:
    """Totals since the cache manager started."""

    tier: str
    read_bytes: int  # copied out of it
    written_bytes: int


@message
class Usage:
    """Cache manager to controller, whenever it changes."""

    pools: list[PoolUsage]
    store_state: str | None  # None without a store, and while it first opens
    tiers: list[TierUsage] = field(default_factory=list)
    dropped_frames: int = 0  # malformed, from other hosts
    blocked_links: list[str] = field(default_factory=list)  # replicas on other hosts whose KV does not get through
    stuck_copies: int = 0


@message
class Stop:
    """Launcher to cache manager: flush the store's queue and exit."""
