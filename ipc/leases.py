"""Messages that place a request on a replica. A placement and its lease share one id, which is never reused.

    controller --Open--> manager --Filled--> controller --Place--> worker --Report--> controller --End--> manager

Each message is caused by the one before it, so none can overtake another: a message about an unknown lease is
stale, never early. Only `Advance` makes blocks findable, so the cache never knows more than the controller was told.
"""

import math
from dataclasses import field

from ipc.codec import message
from ipc.pictures import Picture
from ipc.sampling import Sampling, Token

LOOKAHEAD_TOKENS = 8


def blocks_wanted(num_tokens: int, max_len: int, block_size: int) -> int:
    """Blocks to hold now, a little ahead of need. The last token of all is never computed, so it needs no room."""
    return math.ceil(min(num_tokens + LOOKAHEAD_TOKENS, max_len - 1) / block_size)


@message
class Source:
    """The first `count` tokens of another lease. The controller keeps that lease until the copy is answered."""

    lease: int
    replica: str
    blocks: list[int]
    count: int


@message
class Owner:
    """Who a lease belongs to. Cache managers share out blocks by this, and workers share out a step's tokens."""

    tenant: str = ""
    weight: float = 1.0
    request: int = 0  # the same for all its choices
    priority: int = 0  # among its tenant's, lower first


@message
class Open:
    """Controller to cache manager. A source on the same replica is taken over whole, and must have no writer."""

    lease: int
    replica: str
    arrival: int  # Among equals, lower is served first and preempted last.
    root: bytes
    salted: bool
    tokens: list[int]
    max_len: int
    source: Source | None
    pictures: list[Picture] = field(default_factory=list)
    private: bool = False  # No other request has its root, so the store is not involved.
    lends: bool = False  # It only holds what its pool has of the prefix, as another lease's source. It never waits.
    urgent: bool = False  # If the pool is full, another lease is preempted for it.
    job: int = 0  # by which a later controller finds the lease again
    owner: Owner = field(default_factory=Owner)
    blocks_owed: int = 0  # Until it has so many full blocks, it gives way to no lease that waits.


@message
class Feed:
    """Controller to cache manager: copy more into a lease that no worker has yet."""

    lease: int
    source: Source


@message
class Filled:
    """Cache manager to controller, in answer to `Open` or `Feed`: the KV of `count` tokens is in these blocks."""

    lease: int
    blocks: list[int]
    count: int
    found: dict[str, int] = field(default_factory=dict)  # tokens beyond the source's, in each tier that `Open` searched


@message
class Place:
    """Controller to a replica's rank 0."""

    lease: int
    tokens: list[int]
    prompt_len: int
    max_len: int  # Let go once there are this many tokens.
    end_tokens: list[int]
    sampling: Sampling
    blocks: list[int]
    computed: int
    suspect: bool  # It may be what killed a worker: it runs in steps of its own until it has a token.
    pictures: list[Picture] = field(default_factory=list)  # in the prompt's order
    owner: Owner = field(default_factory=Owner)


@message
class Withdraw:
    """Controller to a replica's rank 0: let go of a lease."""

    lease: int


@message
class Progress:
    """What a step has done for one lease, or that the worker has let go of it."""

    lease: int
    computed: int
    new_blocks: list[int]
    token: Token | None  # the one at position `computed`
    let_go: bool
    error: str | None = None
    # Under `score_prompt`: the prompt's tokens that this step predicted, from just after its first position.
    scores: list[Token] = field(default_factory=list)
    bad_logits: bool = False  # The error is the model's, so the KV and the replica are both in doubt.
    bad_request: bool = False  # The error is in what the request asked for.


@message
class Report:
    """Rank 0 to controller, when every rank has finished a step."""

    progress: list[Progress]
    step_s: float = 0.0  # 0 if it follows no step
    # A lease, its `computed` and a token's id, in turn, for each lease that has nothing else to tell. Most have not,
    # and a `Progress` for each would be most of the host's work in a step.
    plain: list[int] = field(default_factory=list)
    drafted: int = 0  # tokens that were guessed for this step,
    drafts_kept: int = 0  # and how many of those were right
    wants_ack: bool = False

    def all_progress(self) -> list[Progress]:
        """A lease that got several tokens has an entry for each, in order."""
        columns = zip(self.plain[::3], self.plain[1::3], self.plain[2::3], strict=True)
        return [*self.progress, *(Progress(lease, computed, [], Token(id_), False) for lease, computed, id_ in columns)]


@message
class Ack:
    """Controller to rank 0, in answer to `wants_ack`: the tokens so far are on their way to their journals."""


@message
class Survey:
    """A controller's first question to a cache manager or a rank 0. What they sent before the answer is out of date."""

    epoch: int


@message
class Released:
    """Rank 0's answer to `Survey`: it has let go of every lease. These are how far it got with the latest ones."""

    epoch: int
    leases: list[int]
    computed: list[int]


@message
class HeldLease:
    """In a cache manager's answer to `Survey`: a lease that an earlier controller opened."""

    lease: int
    job: int
    replica: str
    root: bytes
    private: bool
    blocks: list[int]
    count: int  # tokens whose KV that controller had declared final
    findable: int  # tokens up to the end of its last findable block, which must never be written again
    is_filling: bool  # A copy into it has yet to end.


@message
class Grow:
    """Rank 0 to cache manager: each of these leases wants this many blocks in all."""

    leases: list[int]
    totals: list[int]


@message
class Grown:
    """Cache manager to rank 0."""

    lease: int
    new_blocks: list[int]


@message
class Preempt:
    """Cache manager to controller: this lease must end, so that others can go on."""

    lease: int


@message
class Advance:
    """Controller to cache manager: the KV of `count` tokens is final."""

    lease: int
    count: int
    new_tokens: list[int]
    is_last: bool = False  # The job is giving way, so its partly filled block is final too.


@message
class End:
    """Controller to cache manager, once no worker can write to the lease."""

    lease: int
    keep: bool  # whether its blocks stay findable
    blocks_read: int = 0  # These leading ones stay in any case, since other requests computed them.


@message
class KeyChanges:
    """Cache manager to controller: a hint for routing."""

    replica: str
    gained: list[bytes]
    lost: list[bytes]
