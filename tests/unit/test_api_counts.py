"""Each reply is counted and logged once, however it ends."""

import asyncio
from collections import Counter

import pytest

from launcher.frontend import replies
from launcher.frontend.dialects.completions.formatters import CompletionFormatter
from launcher.frontend.http import connection
from launcher.frontend.replies import REPLIES, Replies, Reply
from launcher.protocol.jobs import QUEUE_FULL, Accepted, Failure
from tests.unit.test_api_requests import COMPLETIONS, answer_at_once, client, request, serving, until

NAMED = "X-Request-Id: mine\r\n"
WHOLE, STREAM = (request(COMPLETIONS, {"prompt": "a", "stream": stream}, NAMED) for stream in (False, True))
CHUNKED = f"POST {COMPLETIONS} HTTP/1.1\r\n{NAMED}Transfer-Encoding: chunked\r\n\r\n"


def fail(jobs, deliver):
    deliver(0, Accepted())
    deliver(0, Failure(503, "No replica is left."))
    return [0]


def refuse(jobs, deliver):
    deliver(0, Failure(429, QUEUE_FULL))
    return [0]


def stall(jobs, deliver):
    deliver(0, Accepted())
    return [0]


def exchange(data, submit=None):
    """Sends `data`, and leaves once the reply has begun. Gives its head, and the counts that grew."""

    async def run():
        async with serving(submit or answer_at_once) as server, client(server) as (reader, writer):
            writer.write(data)
            return await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 60)

    before = REPLIES.counts.copy()
    return asyncio.run(run()).decode(), REPLIES.counts - before


@pytest.mark.parametrize(
    ("data", "submit", "sent", "route", "status"),
    [
        (WHOLE, None, 200, COMPLETIONS, 200),
        (STREAM, None, 200, COMPLETIONS, 200),
        (WHOLE, fail, 503, COMPLETIONS, 503),
        (STREAM, fail, 200, COMPLETIONS, 503),
        (STREAM, refuse, 429, COMPLETIONS, 429),
        (request(COMPLETIONS, {"prompt": "a", "tool_choice": "PRIVATE"}, NAMED), None, 400, COMPLETIONS, 400),
        (f"GET /v1/models/a/b HTTP/1.1\r\n{NAMED}\r\n".encode(), None, 404, "/v1/models/{name}", 404),
        (f"GET /%1b%0a?key=PRIVATE HTTP/1.1\r\n{NAMED}\r\n".encode(), None, 404, "other", 404),
        (f"GET / HTTP/1.1\r\n{NAMED}A: b\r\nC: ".encode() + b"d" * connection.MAX_HEAD_BYTES, None, 400, "other", 400),
        (f"{CHUNKED}no length\r\n".encode(), None, 400, "other", 400),
    ],
    ids=range(10),
)
def test_a_reply_counts_once_by_how_it_ended(caplog, data, submit, sent, route, status):
    caplog.set_level("DEBUG", replies.log.name)
    head, counted = exchange(data, submit)
    assert head.startswith(f"HTTP/1.1 {sent} ") and "x-request-id: mine\r\n" in head
    assert counted == {(route, status): 1}
    [line] = [each for each in caplog.records if each.name == replies.log.name]
    assert (line.request, line.message[:4]) == ("mine", f"{status} ")
    assert line.message.isprintable() and "PRIVATE" not in line.message


def test_a_trailer_without_end_is_refused():
    async def run():
        async with serving(answer_at_once) as server, client(server) as (reader, writer):
            writer.write(f"{CHUNKED}1\r\n{{\r\n0\r\n".encode())
            await until(lambda: server._state.tasks)
            writer.write(b"A: b\r\n" * (connection.MAX_HEAD_BYTES // 6 + 1))
            return await asyncio.wait_for(reader.readuntil(b"too large."), 30)

    assert asyncio.run(run()).startswith(b"HTTP/1.1 400 ")


def test_a_client_that_leaves_is_no_failure_of_the_server():
    async def run():
        async with serving(stall) as server:
            async with client(server) as (reader, writer):
                writer.write(STREAM)
                await reader.readuntil(b"\r\n\r\n")
            await asyncio.wait(server._state.tasks, timeout=60)

    before = REPLIES.counts.copy()
    asyncio.run(run())
    assert REPLIES.counts - before == {(COMPLETIONS, 499): 1}


def test_a_stream_that_the_server_breaks_is_a_500(monkeypatch):
    monkeypatch.setattr(CompletionFormatter, "events", None)
    head, counted = exchange(STREAM)
    assert head.startswith("HTTP/1.1 200 ") and counted == {(COMPLETIONS, 500): 1}


def test_polls_are_all_counted_and_their_errors_logged_once_a_minute(caplog, monkeypatch):
    caplog.set_level("DEBUG", replies.log.name)
    book = Replies()
    for status in [200, 503] * 50:
        book.end(Reply("id", "GET /health", "/health"), status)
    assert +book.counts == Counter({("/health", 200): 50, ("/health", 503): 50}) and len(caplog.messages) == 1
    monkeypatch.setattr(replies, "_POLL_LINE_INTERVAL_S", 0)
    book.end(Reply("id", "GET /health", "/health"), 503)
    assert "49 more" in caplog.messages[1]
