"""A batch's files, and its retries against a server whose every reply the test chooses."""

import asyncio
import gzip
import json
import tracemalloc
from collections import Counter

import pytest

from ipc.errors import Refused
from launcher.cli.batch import sender, session
from launcher.cli.batch.requests import BadLine, InputLine, open_input
from launcher.cli.batch.results import BatchStopped, LineResult, open_output
from launcher.cli.endpoint import Endpoint


def line(name, **changes):
    fields = {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": {"prompt": f"é {name}"}}
    return json.dumps(fields | changes, ensure_ascii=False)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").write_text("".join(f"{line(number)}\n" for number in range(1, 6)), encoding="utf-8")
    return tmp_path / "in", tmp_path / "out"


def answer(files, numbers=()):
    """Writes results for these lines, in this order. Gives the numbers of those that had none before."""
    with open_input(files[0]) as source, open_output(files[1], source) as output:
        lines = {each.number: each for each in output.unanswered()}
        assert output.total == output.done + len(lines)
        for number in numbers:
            output.write(lines[number], LineResult(str(number), {"status_code": 200}, None))
    return list(lines)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode() + b"\x1a",
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\ufeff").encode() + b"\n\n",
        lambda text: text.rstrip().encode(),
    ],
)
def test_the_input_is_the_same_however_it_is_saved(files, save):
    answer(files, [4, 1])
    files[0].write_bytes(save(files[0].read_text(encoding="utf-8")))
    assert answer(files) == [2, 3, 5]
    with open_input(files[0]) as source:
        assert [each.parse().body for each in source] == [{"prompt": f"é {number}"} for number in range(1, 6)]


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (json.dumps([{"custom_id": "a"}]).encode(), "JSON list"),
        (json.dumps([{"custom_id": "a"}], indent=2).encode(), "JSON list"),
        (json.dumps({"custom_id": "a"}, indent=2).encode(), "several lines"),
        (gzip.compress(line(1).encode(), mtime=0), "unpack it"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(files, data, advice):
    files[0].write_bytes(data)
    with pytest.raises(Refused, match=advice):
        answer(files)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (line(1)[:-1], "invalid_json_line"),
        (line(1).encode("cp1252").decode(errors="surrogateescape"), "invalid_json_line"),
        pytest.param("[" * 100_000, "invalid_json_line", id="deep"),
        ("[1]", "invalid_json_line"),
        (line(1, custom_id=None), "invalid_custom_id"),
        (line(1, method="GET"), "invalid_method"),
        (line(1, body="{}"), "invalid_body"),
        *[
            (line(1, url=url), "invalid_url")
            for url in (None, "/v1/cluster/stop", "/v1/%63luster/stop", "/v1/x/../cluster/stop", "/a HTTP/1.1\r\n")
        ],
    ],
)
def test_a_bad_line(text, code):
    with pytest.raises(BadLine) as caught:
        InputLine(1, text).parse()
    assert caught.value.code == code


def test_an_output_that_is_cut_at_any_byte_is_completed(files):
    order = [3, 1, 5, 2, 4]
    answer(files, order)
    whole = files[1].read_bytes()
    for length in range(len(whole)):
        files[1].write_bytes(whole[:length] + b"\0" * (length % 7 == 0))
        left = answer(files)
        assert len(left) <= 5 - whole[:length].count(b"\n")
        answer(files, [number for number in order if number in left])
        assert files[1].read_bytes() == whole


def test_a_deleted_result_and_an_added_request_are_run(files):
    answer(files, [1, 2, 3, 4, 5])
    results = files[1].read_text().splitlines(keepends=True)
    files[1].write_text("".join(reversed(results[1:])))
    files[0].write_bytes(files[0].read_bytes() + line(6).encode())
    assert answer(files) == [1, 6]


@pytest.mark.parametrize(
    ("which", "change", "cause"),
    [
        (0, lambda data: data.replace(b" 3", b" three"), "its line 1 answers the input's line 3"),
        (0, lambda data: data.partition(b"\n")[0], "does not match"),
        (1, lambda data: data + data, "its line 3 answers"),
        (1, lambda data: b"my notes", "Line 1 .* is not a result"),
        (1, lambda data: data[:30] + b"\n" + data, "Line 1 .* is not a result"),
    ],
)
def test_files_that_no_longer_match_are_refused_and_left_alone(files, which, change, cause):
    answer(files, [3, 1])
    files[1].write_bytes(files[1].read_bytes() + b'{"id' * (which == 0))
    files[which].write_bytes(change(files[which].read_bytes()))
    before = files[1].read_bytes()
    with pytest.raises(Refused, match=cause):
        answer(files)
    assert files[1].read_bytes() == before


def test_an_output_has_one_writer_and_is_not_the_input(files):
    with open_input(files[0]) as source, open_output(files[1], source), pytest.raises(Refused, match="Another batch"):
        answer(files)
    with pytest.raises(Refused, match="both the input and the output"):
        answer((files[0], files[0]))


def test_going_on_takes_no_memory_for_each_line(files):
    files[0].write_text(f"{line(0)}\n" * 5000, encoding="utf-8")
    answer(files, range(2, 5001))
    tracemalloc.start()
    try:
        assert answer(files) == [1]
        assert tracemalloc.get_traced_memory()[1] < 150_000  # A set of the numbers alone would take more.
    finally:
        tracemalloc.stop()


def reply(status, body=None, headers=""):
    data = json.dumps(body or {}).encode()
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(data)}\r\n{headers}\r\n".encode() + data


def run(files, respond, concurrency=None, timeout_s=60, retry_timeout_s=60):
    """`respond` takes a request's path and prompt, and gives the bytes to send before closing."""

    async def handle(reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            body = await reader.readexactly(int(head.split("Content-Length: ")[1].split()[0]))
            writer.write(await respond(head.split()[1], json.loads(body or "{}").get("prompt")))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass  # The batch has stopped.
        finally:
            writer.close()

    async def main(output):
        async with await asyncio.start_server(handle, "127.0.0.1", 0, backlog=1024) as server:
            endpoint = Endpoint(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            await session.Batch(output, sender.Sender(endpoint, timeout_s, retry_timeout_s), concurrency).run()

    with open_input(files[0]) as source, open_output(files[1], source) as output:
        asyncio.run(main(output))
    return {each["custom_id"]: each for each in map(json.loads, files[1].read_text().splitlines())}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(session, "_LOOK_S", 0.01)


def test_a_passing_fault_is_retried_and_a_refusal_is_not(files):
    refusal = {"error": {"message": "Too long.", "code": "context_length_exceeded"}}
    first = {"1": reply(429), "2": reply(503), "3": reply(200)[:-1], "4": reply(400, refusal), "5": reply(500)}
    tries = Counter()

    async def respond(path, prompt):
        tries[prompt[-1]] += 1
        return first[prompt[-1]] if tries[prompt[-1]] < 3 else reply(200, {"text": prompt}, "X-Request-Id: r\r\n")

    results = run(files, respond, concurrency=2)
    assert tries == {"1": 3, "2": 3, "3": 3, "4": 1, "5": 1}
    assert results["3"]["response"] == {"status_code": 200, "request_id": "r", "body": {"text": "é 3"}}
    assert results["4"]["error"] == {"code": "context_length_exceeded", "message": "Line 4: Too long."}
    assert [name for name in sorted(results) if results[name]["error"]] == ["4", "5"]


@pytest.mark.parametrize(
    ("fault", "code"), [(reply(503), "http_503"), (b"", "connection_error"), (None, "request_timeout")]
)
def test_a_line_is_blamed_only_while_the_cluster_is_healthy(files, fault, code):
    async def respond(path, prompt):
        if prompt == "é 2":
            return await asyncio.Event().wait() if fault is None else fault
        return reply(health if path == "/health" else 200)

    health = 503
    with pytest.raises(BatchStopped, match="cannot serve"):
        run(files, respond, 1, timeout_s=0.5, retry_timeout_s=0.01)
    assert answer(files) == [2, 3, 4, 5]
    health = 200
    results = run(files, respond, 1, timeout_s=0.5, retry_timeout_s=0.01)
    assert len(results) == 5 and results["2"]["error"]["code"] == code


def test_429s_end_with_the_requests_time_and_a_bad_key_ends_the_run(files):
    async def respond(path, prompt):
        return reply(429, headers="Retry-After: 100\r\n") if prompt == "é 1" else reply(401)

    with pytest.raises(BatchStopped, match="PADDOCK_API_KEY"):
        run(files, respond, 1)
    assert json.loads(files[1].read_text())["response"]["status_code"] == 429


def test_it_opens_more_requests_until_a_large_cluster_is_full(files):
    files[0].write_text("".join(f"{line(number)}\n" for number in range(400)), encoding="utf-8")
    held, most_seen, full = [], [0], asyncio.Event()

    async def respond(path, prompt):
        if path == "/v1/cluster":
            return reply(200, {"requests": {"running": min(len(held), 150)}})
        held.append(prompt)
        most_seen[0] = max(most_seen[0], len(held))
        if len(held) == 300:
            full.set()
        await full.wait()
        held.remove(prompt)
        return reply(200)

    assert len(run(files, respond)) == 400 and most_seen == [300]
