"""The HTTP server on real sockets, in this process, before a cluster that answers at once or never."""

import asyncio
import gc
import json
import socket
import time
import tracemalloc
from contextlib import asynccontextmanager
from functools import partial

import pytest

from ipc.sampling import Token
from launcher.frontend import memory
from launcher.frontend.http import connection, preparation
from launcher.frontend.http.access import Access
from launcher.frontend.http.listener import SharedListener
from launcher.frontend.http.server import ApiServer
from launcher.frontend.memory import MEMORY
from launcher.frontend.service import Service
from launcher.protocol.front_ends import Standing
from launcher.protocol.jobs import Accepted, Output
from launcher.protocol.keys import hash_keys
from tests.cluster.harness import DATA
from tests.pictures import noise, question, saved
from tests.served import served_model

FOLDER = DATA / "models/tiny-paddleocr_vl"
CONFIG = json.loads((FOLDER / "config.json").read_text())
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
MIB = 1 << 20


def answer_at_once(jobs, deliver):
    deliver(0, Accepted())
    for index, job in enumerate(jobs):
        for left in reversed(range(job.max_tokens)):
            deliver(index, Output(Token(94), None if left else "length", 0))
    return list(range(len(jobs)))


@asynccontextmanager
async def serving(submit=answer_at_once, **options):
    service = Service(Standing(hash_keys([], None), has_served=True, unready=None), send=lambda *_: None)
    soon = asyncio.get_running_loop().call_soon
    service.journals.submit = lambda jobs, deliver, was_accepted: submit(jobs, partial(soon, deliver))
    listener = SharedListener(fileno=socket.create_server(("127.0.0.1", 0)).detach())
    server = ApiServer(service, Access(service.standing.keys, "owner", is_first_host=True), listener, **options)
    service.model = server.model = served_model(FOLDER, max_model_len=4096, config=CONFIG)
    server.address = listener.getsockname()
    await server.start()
    try:
        yield server
    finally:
        await server.close("The cluster stopped.")


def request(path, fields, headers=""):
    body = json.dumps({"max_tokens": 2} | fields).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode() + body


async def reply(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    body = await reader.readexactly(int(head.partition("content-length: ")[2].split()[0]))
    return int(head.split()[1]), json.loads(body)


@asynccontextmanager
async def client(server):
    reader, writer = await asyncio.open_connection(*server.address)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def ask(server, data):
    async with client(server) as (reader, writer):
        writer.write(data)
        return await reply(reader)


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


def run(scenario):
    async def served():
        async with serving() as server:
            await asyncio.wait_for(scenario(server), 120)
            await until(lambda: not MEMORY.taken)

    asyncio.run(served())


@pytest.mark.parametrize("cut", [0, 60, -20, -5])
def test_an_offer_of_h2c_is_declined_and_its_request_served(cut):
    plain = request(COMPLETIONS, {"prompt": "a"}, H2C)
    head, _, body = plain.partition(b"\r\n\r\n")
    chunked = head.replace(b"Content-Length: %d" % len(body), b"Transfer-Encoding: chunked")
    chunked += b"\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)

    async def scenario(server):
        async with client(server) as (reader, writer):
            writer.write(plain[:cut])
            await ask(server, plain)  # by when the server has read that part
            writer.write(plain[cut:] + chunked + f"GET /ping HTTP/1.1\r\n{H2C}\r\n".encode())
            replies = [await reply(reader) for _ in range(3)]
        assert [status for status, _ in replies] == [200] * 3
        assert [each["usage"]["completion_tokens"] for _, each in replies[:2]] == [2, 2]

    run(scenario)


@pytest.mark.parametrize("sent_first", [0, 20, -5], ids=["idle", "head", "body"])
def test_a_stall_of_the_front_end_is_not_held_against_a_client(sent_first, monkeypatch):
    data = request(COMPLETIONS, {"prompt": "a"})

    async def scenario(server):
        await ask(server, data)
        monkeypatch.setattr(preparation, "BODY_DEADLINE_S", 0.6)
        monkeypatch.setattr(connection, "HEAD_DEADLINE_S", 0.6)
        async with client(server) as (reader, writer):
            writer.write(data[:sent_first])
            await ask(server, data)
            time.sleep(0.7)  # the stall
            await ask(server, data)  # A timer that had expired has now run.
            writer.write(data[sent_first:])
            assert (await reply(reader))[0] == 200

    run(scenario)


def test_a_client_that_is_really_late_is_still_cut_off(monkeypatch):
    monkeypatch.setattr(preparation, "BODY_DEADLINE_S", 0.1)

    async def scenario(server):
        assert (await ask(server, request(COMPLETIONS, {"prompt": "a"})[:-5]))[0] == 408
        monkeypatch.setattr(connection, "HEAD_DEADLINE_S", 0.1)
        async with client(server) as (reader, _):
            assert await reader.read() == b""

    run(scenario)


REFUSED = {
    "no image": (CHAT, {"messages": question(bytes(4 * MIB))}),
    "damaged pixels": (CHAT, {"messages": question(saved(noise(1000, 1000), "JPEG", quality=100)[:-999])}),
    "too long": (CHAT, {"messages": question(saved(noise(800, 800))), "max_tokens": 100_000}),
    "no URL": (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a" * MIB}]}]}),
    "logit_bias": (COMPLETIONS, {"prompt": "a", "logit_bias": dict.fromkeys(range(20_000), 1)}),
    "a bad message": (CHAT, {"messages": [{"role": "user", "name": "a" * MIB}]}),
    "no route": ("/v1/embeddings", {"input": "a" * MIB}),
}


@pytest.mark.parametrize("name", [*REFUSED, "served"])
def test_a_request_leaves_nothing_for_the_collector(name):
    data = request(*REFUSED.get(name, (CHAT, {"messages": question("Hi"), "user": "a" * MIB, "max_tokens": 2000})))

    async def scenario(server):
        await ask(server, data)  # What is loaded with its first use is no garbage.
        tracemalloc.start()
        gc.set_threshold(0)
        try:
            for _ in range(3):
                assert ((await ask(server, data))[0] == 200) == (name == "served")
            await until(lambda: not server._state.tasks and not server._state.connections)
            # A thread holds its work until it is scheduled again. With the collector off, no wait can free a cycle.
            await until(lambda: tracemalloc.get_traced_memory()[0] < MIB // 2)
        finally:
            gc.set_threshold(*thresholds)
            tracemalloc.stop()

    thresholds = gc.get_threshold()
    run(scenario)


def test_no_image_is_decoded_for_a_request_that_is_refused_or_whose_client_has_left(monkeypatch):
    photo, decoded = saved(noise(64, 64)), []

    async def scenario(server):
        media = server.model.media
        monkeypatch.setattr(media._preprocessor, "pixels", decoded.append)
        for fields in (
            {"max_tokens": 100_000},
            {"messages": question(*[photo] * 30), "mm_processor_kwargs": {"min_pixels": 150_000}},
            {"logit_bias": {"9999": 1}},
            {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 999},
        ):
            assert (await ask(server, request(CHAT, {"messages": question(photo)} | fields)))[0] == 400
        media._decoding._idle_threads = 0
        async with client(server) as (_, writer):
            writer.write(request(CHAT, {"messages": question(photo + bytes(5 * MIB))}))
            await until(lambda: media._decoding._waiting)
        await until(lambda: not media._decoding._waiting and not server.owes_answers)
        assert not decoded

    run(scenario)


def test_large_requests_are_refused_when_memory_is_short_and_small_ones_still_served(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 8 * MIB)
    upload = request(CHAT, {"messages": question(bytes(4 * MIB))})

    async def scenario(server):
        scored = {"prompt": [7] * 4000, "echo": True, "logprobs": 20, "n": 4}
        assert (await ask(server, request(COMPLETIONS, scored)))[0] == 413
        assert (await ask(server, request(COMPLETIONS, {"prompt": "a", "n": 8, "max_tokens": 4000})))[0] == 413
        async with client(server) as (_, writer):
            writer.write(upload[:-1])
            await until(lambda: MEMORY.taken > 5 * MIB)
            assert (await ask(server, upload))[0] == 429
            assert (await ask(server, request(COMPLETIONS, {"prompt": "a"})))[0] == 200

    run(scenario)


def test_a_request_that_is_being_prepared_when_the_drain_ends_gets_a_503():
    async def scenario(server):
        async with client(server) as (reader, writer):
            writer.write(request(COMPLETIONS, {"prompt": "a"})[:-5])
            await until(lambda: server.owes_answers)
            closing = asyncio.create_task(server.close("The cluster stopped."))
            assert (await reply(reader))[0] == 503
        await closing

    run(scenario)
