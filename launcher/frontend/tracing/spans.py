"""Makes a span of each request for an answer, with one below it for each stage. None holds a prompt or an answer."""

import time
from collections.abc import Callable

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.frontend.http.request_id import reply_of
from launcher.frontend.replies import ANSWERING_ROUTES, CLIENT_LEFT, Reply
from launcher.frontend.tracing.timeline import Course, Timeline
from launcher.protocol.jobs import Waypoint

Attributes = dict[str, str | int | float | list[str]]
_PROPAGATOR = TraceContextTextMapPropagator()


def with_spans(app: ASGIApp, tracer: Tracer) -> ASGIApp:
    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] not in ANSWERING_ROUTES:
            return await app(scope, receive, send)
        reply, clock = reply_of(scope), _wall_clock()
        operation = "text_completion" if scope["path"] == "/v1/completions" else "chat"
        caller = _PROPAGATOR.extract(Headers(scope=scope))
        attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "paddock"}
        span = tracer.start_span(operation, caller, SpanKind.SERVER, attributes, start_time=clock(reply.began))
        if not span.is_recording():  # The caller, or the sampler, wants no trace of it.
            return await app(scope, receive, send)
        reply.timeline = timeline = Timeline()
        try:
            await app(scope, receive, send)
        finally:
            now = time.monotonic()
            for index, course in enumerate(timeline.courses):
                _add_stages(tracer, span, index, course, course.ended or now, clock)
            span.update_name(f"{operation} {timeline.model}".strip())
            span.set_attributes(_of_reply(reply, scope["path"]))
            span.set_attributes(_of_timeline(timeline))
            if reply.status >= 500:
                span.set_status(StatusCode.ERROR, reply.cause)
            span.end(clock(now))

    return traced


def _wall_clock() -> Callable[[float], int]:
    """From `time.monotonic` to nanoseconds since 1970. It is read once, so no step of it falls within a trace."""
    offset = time.time_ns() - time.monotonic_ns()
    return lambda seconds: offset + round(seconds * 1e9)


def _add_stages(
    tracer: Tracer, parent: Span, index: int, course: Course, ended: float, clock: Callable[[float], int]
) -> None:
    context, ends = set_span_in_context(parent), [*(stage.began for stage in course.stages[1:]), ended]
    for stage, end in zip(course.stages, ends, strict=True):
        attributes: Attributes = {"paddock.choice": index}
        if stage.waypoint:
            attributes |= _of_waypoint(stage.waypoint)
        if course.omitted and stage is course.stages[-1]:
            attributes["paddock.omitted_stages"] = course.omitted
        span = tracer.start_span(stage.name, context, attributes=attributes, start_time=clock(stage.began))
        if stage.name == "crash" and stage.waypoint:
            span.set_status(StatusCode.ERROR, f"The request {stage.waypoint.kind}.")
        span.end(clock(end))


def _of_waypoint(waypoint: Waypoint) -> Attributes:
    if not waypoint.replica:
        return {}
    source: Attributes = {"paddock.source_replica": waypoint.source} if waypoint.source else {}
    return source | {"paddock.replica": waypoint.replica, "paddock.kv_tokens": waypoint.kv_tokens}


def _of_reply(reply: Reply, route: str) -> Attributes:
    attributes: Attributes = {
        "http.request.method": "POST",
        "http.route": route,
        "http.response.status_code": reply.status,
        "paddock.request_id": reply.request_id,
    }
    if reply.reply_id:
        attributes["gen_ai.response.id"] = reply.reply_id
    if reply.status >= 400 and reply.status != CLIENT_LEFT:
        attributes["error.type"] = str(reply.status)
    return attributes


def _of_timeline(timeline: Timeline) -> Attributes:
    if not (job := timeline.job):
        return {}
    attributes: Attributes = {
        "gen_ai.request.model": timeline.model,
        "gen_ai.request.choice.count": timeline.choices,
        "gen_ai.request.max_tokens": job.max_tokens,
        "gen_ai.response.model": timeline.model,
        "gen_ai.response.finish_reasons": [reason for _, reason in sorted(timeline.finish_reasons.items())],
    }
    for name in ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"):
        attributes[f"gen_ai.request.{name}"] = float(getattr(job.sampling, name))
    # OTLP's integers have a sign, and a request's seed is taken modulo 2**64.
    attributes["gen_ai.request.seed"] = (job.sampling.seed + 2**63) % 2**64 - 2**63
    if usage := timeline.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.prompt
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached
        attributes["gen_ai.usage.output_tokens"] = usage.generated
    return attributes
