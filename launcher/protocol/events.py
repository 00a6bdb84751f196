"""What every process tells the first launcher, for the log, the status and the metrics."""

import logging
from dataclasses import field
from typing import Any

from ipc.codec import message

Json = dict[str, Any]
Counts = dict[str, dict[str, dict[str, float]]]  # by subject, such as "replica"; then by label; then by name
# The upper ends of a histogram's buckets. Its counts are named by their bucket's index, and "sum".
BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
OUTCOMES = ("finished", "failed", "cancelled")  # of a request
MOST_WAITS = 4096  # The most measured waits of each kind that are kept for percentiles.


def tier_label(role: str, tier: str) -> str:
    return f"{role} {tier}"


@message
class Event:
    """Something that happened to the cluster, and why."""

    kind: str
    subject: str  # a process, a replica, a host, or "cluster"
    text: str
    level: int = logging.INFO
    details: str = ""  # for the log alone


@message
class LogLine:
    text: str
    level: int = logging.INFO
    source: str = ""  # the process that it is about; by default, the one that sent it
    request: str = ""  # its `X-Request-Id`
    reply: str = ""  # the id of a completion


@message
class Stage:
    """Start-up has reached this stage."""

    name: str
    detail: str


@message
class Poll:
    """First launcher to the controller and the front ends, which answer with `Figures`."""

    number: int


@message
class Figures:
    number: int  # the poll's, or 0
    counts: Counts  # since the sender's last answer, so that totals only grow, whoever dies
    view: Json = field(default_factory=dict)  # from the controller: its part of the snapshot
    waits: dict[str, list[float]] = field(default_factory=dict)  # from a front end: its clients' newest, by kind


@message
class Query:
    """Front end to first launcher."""

    id: int
    topic: str  # snapshot, metrics, history, logs or weights
    arguments: Json = field(default_factory=dict)


@message
class Answer:
    """To a `Query`, or to a change that the controller was asked for."""

    id: int
    body: Json = field(default_factory=dict)
    status: int = 200  # as in HTTP
    error: str = ""
