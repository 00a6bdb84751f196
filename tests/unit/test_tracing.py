"""What a trace holds, and what a collector's failure costs."""

import asyncio
import io
import logging
import socket
import subprocess
import sys

import pytest

from ipc.errors import Refused
from ipc.sampling import Token
from launcher.frontend.tracing.timeline import MAX_CHOICES, MAX_STAGES, Course, Timeline
from launcher.protocol.jobs import Accepted, Failure, Output, Waypoint
from launcher.settings import rules
from launcher.settings.config import make_config
from tests.otlp_receiver import ERROR, attributes, receiving, traceparent
from tests.unit.test_api_requests import CHAT, COMPLETIONS, answer_at_once, ask, request, serving, until

TOKEN, LAST = Output(Token(94), None, 0), Output(Token(94), "length", 0)


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "5")
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def log(monkeypatch):
    """What a front end would forward. `caplog` also hears the loggers that keep to themselves."""
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(text := io.StringIO())])
    return text.getvalue


def traced(path, fields, number, flags="01", more=""):
    return request(path, fields, f"traceparent: {traceparent(number, flags)['traceparent']}\r\n{more}")


def ask_all(endpoint, requests, submit=answer_at_once, settled=lambda: True):
    async def served():
        async with serving(submit, traces_endpoint=endpoint) as server:
            replies = [await ask(server, each) for each in requests]
            await until(settled)
            return replies

    return asyncio.run(served())


def stages_after(*events):
    course = Course()
    for event in events:
        course.hear(Waypoint(event) if isinstance(event, str) else event)
    return [stage.name for stage in course.stages[1:]]


def test_a_stage_lasts_until_the_next_turn():
    assert stages_after("placed", LAST) == ["prefill"]
    assert stages_after("placed", TOKEN, TOKEN, "preempted", "placed") == ["prefill", "decode", "preemption", "decode"]
    assert stages_after("placed", "lost its worker", "resumed", TOKEN) == ["prefill", "crash", "prefill", "decode"]
    moved = stages_after("placed", "asked to move", TOKEN, "handed off", "placed", "asked to move", "placed")
    assert moved == ["prefill", "move", "hand-off", "decode", "move", "decode"]
    assert len(stages_after(*["placed", "preempted"] * 100)) == MAX_STAGES - 1


def test_a_request_that_is_prepared_again_keeps_its_earlier_stages():
    timeline = Timeline()
    for job in ("for the old model", "for the new one"):
        timeline.begin([job])
        timeline.hear(0, Waypoint("placed"))
    assert [stage.name for stage in timeline.courses[0].stages] == ["queue", "prefill"] * 2


def test_a_span_has_the_requests_figures_and_none_of_its_text(receiver):
    fields = {"messages": [{"role": "user", "content": "my secret"}], "stop": "secret stop", "user": "secret name"}
    fields |= {"n": MAX_CHOICES + 1, "seed": -7, "temperature": 0.5}
    asked = traced(CHAT, fields, 1, more="tracestate: vendor=1\r\nx-request-id: mine\r\n")
    [(_, body)] = ask_all(receiver.url, [asked], settled=lambda: len(receiver.spans) > MAX_CHOICES)
    span, stages = receiver.trace(1)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.choice.count": MAX_CHOICES + 1,
        "gen_ai.request.seed": -7,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": body["id"],
        "gen_ai.response.finish_reasons": ["length"] * MAX_CHOICES,
        "gen_ai.usage.input_tokens": body["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": body["usage"]["completion_tokens"],
        "http.response.status_code": 200,
        "paddock.request_id": "mine",
    }
    assert {name: attributes(span)[name] for name in expected} == expected
    assert (span.name, span.trace_state, receiver.resource["service.name"]) == ("chat m", "vendor=1", "paddock")
    assert [attributes(each)["paddock.choice"] for each in stages] == list(range(MAX_CHOICES))
    assert b"secret" not in receiver.received


def test_refusals_and_failures_are_traced_unless_the_caller_wants_no_trace(receiver, log):
    wanted = []

    def fail(jobs, deliver):
        wanted.append(jobs[0].is_traced)
        deliver(0, Accepted())
        deliver(0, Failure(503, "No replica."))
        return [0]

    requests = [
        traced(COMPLETIONS, {"prompt": "a"}, 1, flags="00"),
        traced(COMPLETIONS, {"prompt": "a", "temperature": "secret"}, 2),
        traced(COMPLETIONS, {"prompt": "a"}, 3, more="tracestate: !secret\r\n"),
        request(COMPLETIONS, {"prompt": "a"}, "traceparent: nonsense\r\n"),
    ]
    ask_all(f"{receiver.url}/v1/traces", requests, fail, lambda: len(receiver.spans) == 5)
    (refused, no_stages), (failed, [waiting]) = receiver.trace(2), receiver.trace(3)
    assert (attributes(refused)["error.type"], refused.status.code, no_stages) == ("400", 0, [])
    assert (attributes(failed)["error.type"], failed.status.code, waiting.name) == ("503", ERROR, "queue")
    assert wanted == [False, True, True] and not receiver.spans[-1].parent_span_id
    ask_all(None, requests[2:3], fail)
    assert not wanted[-1] and b"secret" not in receiver.received and "secret" not in log()


@pytest.mark.parametrize("fault", ["hangs", "refuses"])
def test_a_failed_collector_holds_nothing_up_and_gets_one_line(receiver, monkeypatch, log, fault):
    for name in ("OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"):
        monkeypatch.setenv(name, "4")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600" if fault == "hangs" else "0.1")
    receiver.is_answering.clear()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = receiver.url if fault == "hangs" else f"http://127.0.0.1:{closed.getsockname()[1]}"
        replies = ask_all(url, [request(COMPLETIONS, {"prompt": "a"})] * 20, settled=lambda: url in log())
    assert {status for status, _ in replies} == {200} and not receiver.spans
    assert len(log().splitlines()) == 1


@pytest.mark.parametrize(
    "url",
    ["grpc://host:4317", "host:4318", "http://", "http://a:b", "http://a b", "http://me:secret@a", "http://a?secret"],
)
def test_an_endpoint_that_is_not_plain_http_is_refused(url):
    with pytest.raises(Refused, match=r"--otlp-traces-endpoint .*(4318|OTEL_EXPORTER_OTLP_HEADERS)") as raised:
        make_config({"model": "m", "otlp_traces_endpoint": url})
    assert "secret" not in str(raised.value)


def test_the_sdk_is_needed_only_with_the_flag(monkeypatch):
    code = "import sys, launcher.frontend.__main__; assert 'opentelemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setattr(rules, "distributions", lambda name: [])
    with pytest.raises(Refused, match="`otlp` extra"):
        rules.resolve(make_config({"model": "m", "device": "cpu", "otlp_traces_endpoint": "http://127.0.0.1:1"}))
