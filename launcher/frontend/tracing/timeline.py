"""Cuts a request's time into stages, by when this front end hears of each. So no other process's clock is read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.frontend.reply.choice import Usage
from launcher.protocol.jobs import Job, Output, Waypoint

MAX_CHOICES = 16  # Spans are made on the event loop, between other clients' tokens.
MAX_STAGES = 32  # of a choice. The last one runs on to its end.
_INTERRUPTIONS = {
    "lost its worker": "crash",
    "lost its controller": "crash",
    "asked to move": "move",
    "preempted": "preemption",
}


@dataclass
class Stage:
    name: str
    waypoint: Waypoint | None = None  # that began it
    began: float = field(default_factory=time.monotonic)


class Course:
    """One choice's stages. Each lasts until the next begins."""

    def __init__(self) -> None:
        self.stages = [Stage("queue")]
        self.omitted = 0  # stages beyond the limit
        self.ended: float | None = None
        self._has_output = False

    def hear(self, event: object) -> None:
        last = self.stages[-1]
        match event:
            case Output() if not self._has_output:
                self._has_output = True
                if last.name == "prefill" and not event.finish_reason:
                    self.begin("decode", last.waypoint)
            case Waypoint("placed" | "resumed"):
                self.begin("decode" if self._has_output else "prefill", event)
            case Waypoint("handed off") if last.name == "decode" and not self.omitted:
                # A hand-off is reported once it is over. It began at the first token, so it replaces that stage.
                last.name, last.waypoint = "hand-off", event
            case Waypoint("handed off"):
                self.begin("hand-off", event)
            case Waypoint():
                self.begin(_INTERRUPTIONS[event.kind], event)

    def begin(self, name: str, waypoint: Waypoint | None) -> None:
        if len(self.stages) < MAX_STAGES:
            self.stages.append(Stage(name, waypoint))
        else:
            self.omitted += 1


class Timeline:
    """What a request's spans are made from. It stays empty for a request that is refused."""

    def __init__(self) -> None:
        self.model = ""
        self.job: Job | None = None  # the first
        self.choices = 0
        self.courses: list[Course] = []
        self.finish_reasons: dict[int, str] = {}  # by choice
        self.usage: Usage | None = None

    def begin(self, jobs: Sequence[Job]) -> None:
        """It comes again if an update has the request prepared for another model."""
        self.job, self.choices = jobs[0], len(jobs)
        for course in self.courses:
            course.begin("queue", None)
        self.courses = self.courses or [Course() for _ in jobs[:MAX_CHOICES]]

    def hear(self, index: int, event: object) -> None:
        if index < MAX_CHOICES:
            self.courses[index].hear(event)

    def finish(self, index: int, reason: str) -> None:
        if index < MAX_CHOICES:
            self.finish_reasons[index], self.courses[index].ended = reason, time.monotonic()
