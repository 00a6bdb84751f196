"""The load generator, against a server whose every byte the test chooses."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import pytest

from launcher.cli.bench.load import run_load
from launcher.cli.bench.report import format_summary, summarize
from launcher.cli.bench.stream import Stream
from launcher.cli.bench.workloads import WORKLOADS, Workload
from launcher.cli.endpoint import Endpoint

OK = b"HTTP/1.1 200 OK\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return b"data: %s\r\n\r\n" % json.dumps(chunk).encode()


TOKEN = event(choices=[{"text": "a"}])


@asynccontextmanager
async def serving(answer, **options):
    """`answer` takes a request's head and body, and gives the bytes to send before closing."""

    async def handle(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        body = await reader.readexactly(int(head.split("Content-Length: ")[1].split()[0]))
        writer.write(await answer(head, json.loads(body)))
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield Endpoint(f"127.0.0.1:{server.sockets[0].getsockname()[1]}/proxy/v1/", **options)


def read(reply, fields=None, **options):
    async def answer(head, body):
        seen.extend((head, body))
        return await asyncio.Event().wait() if reply is None else reply

    async def run():
        async with serving(answer, **options) as endpoint:
            await stream.run(endpoint, fields or {"prompt": "hello"})

    stream, seen = Stream(), []
    asyncio.run(run())
    return stream, *seen


def test_a_request_carries_the_key_the_path_and_the_fields():
    _, head, body = read(OK + TOKEN + DONE, {"messages": [], "temperature": 0.5, "ignore_eos": None}, key="secret")
    assert head.startswith("POST /proxy/v1/chat/completions ") and "Authorization: Bearer secret\r\n" in head
    assert body == {"messages": [], "temperature": 0.5, "stream": True, "stream_options": {"include_usage": True}}


def test_only_tokens_count_however_the_bytes_are_cut():
    deltas = [{"role": "assistant", "content": ""}, {"content": "é"}, {"content": ""}, {"tool_calls": [{}]}]
    text = b": waiting\n\n" + b"".join(event(choices=[{"delta": delta}]) for delta in deltas)
    text += event(choices=[{"delta": {}, "finish_reason": "stop"}])
    text += event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 4, "prompt_tokens_details": None})
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in text + DONE)
    stream, *_ = read(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n")
    assert (stream.error, len(stream.arrivals), stream.prompt_tokens, stream.output_tokens) == (None, 3, 7, 4)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (OK + TOKEN, "the stream was cut"),
        (OK + TOKEN + event(error={"message": "it\nbroke"}) + DONE, "it broke"),
        (OK + b"<html>", "the reply holds no stream of tokens"),
        (OK + b"data: [1]\n", "the stream holds a line that is no completion chunk"),
        (b'HTTP/1.1 429 No\r\n\r\n{"error": {"message": "busy"}}', "HTTP 429: busy"),
        (b"HTTP/1.1 502 No\r\nContent-Length: 4\r\n\r\ngone", "HTTP 502: gone"),
        (b"SSH-2.0\r\n", "the reply is not HTTP"),
        (b"", "the connection was closed with no reply"),
    ],
)
def test_a_failure_is_named(reply, error):
    assert read(reply)[0].error == error


def test_a_silent_server_meets_the_deadline():
    assert read(None, timeout_s=0.05)[0].error == "no complete answer within 0.05 s"


def load(workload, hold_until):
    """No request is answered before `hold_until` are open. Gives the streams, and the most that were open."""

    async def run():
        held, counts = [], [0]

        async def answer(head, body):
            counts.append(counts[-1] + 1)
            held.append(release := asyncio.Event())
            if len(held) == hold_until:
                while held:
                    held.pop().set()
            await release.wait()
            counts.append(counts[-1] - 1)
            return OK + TOKEN + DONE

        async with serving(answer, timeout_s=30) as endpoint:
            return await run_load(endpoint, workload, {}, seed=1), max(counts)

    streams, most = asyncio.run(run())
    assert [stream.error for stream in streams] == [None] * workload.requests
    return streams, most


def test_concurrency_is_reached_and_kept():
    assert load(Workload(3, 12, 4, 1), hold_until=3)[1] == 3


def test_a_rate_does_not_wait_for_answers():
    streams, most = load(Workload(1000, 100, 4, 1, rate=1000), hold_until=100)
    sent = [stream.sent for stream in streams]
    assert most == 100 and 0.07 < max(sent) - min(sent) < 0.13  # These are the planned times, so no clock can fail it.


def test_prompts_share_only_their_prefix():
    first, second = (
        [each["prompt"].split() for each in WORKLOADS["shared"].bodies(random.Random(n), False)] for n in (1, 2)
    )
    assert {len(words) for words in first} == {1600} and len({tuple(words[:1536]) for words in first}) == 1
    assert len({tuple(words[1536:]) for words in first}) == 32 and first[0][:16] != second[0][:16]


def test_the_summary():
    streams = [Stream(0, 2, [i / 100, 1, 1.5], prompt_tokens=10, output_tokens=4) for i in range(1, 101)]
    summary = summarize([*streams, Stream(1, 4, [3], output_tokens=99, error="cut")])
    assert summary["first_token_ms"] == {"mean": 505, "p50": 500, "p90": 900, "p99": 990, "max": 1000}
    assert (summary["output_tokens_per_s"], summary["prompt_tokens_per_s"], summary["failed"]) == (100, 250, 1)
    assert format_summary(summary).endswith("1 failed: cut")
