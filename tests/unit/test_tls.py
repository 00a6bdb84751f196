"""The certificate's files, and a front end's connections under TLS."""

import asyncio
import os
import resource
import socket
import ssl

import pytest

from ipc.errors import Refused
from launcher.frontend.http import listener as listening
from launcher.frontend.http import server as http_server
from launcher.frontend.replies import NO_ROUTE, REPLIES
from launcher.host.certificate import Certificate, read_certificate
from launcher.settings.config import Config
from tests.certificates import make_certificate, openssl
from tests.unit.test_api_requests import COMPLETIONS, client, reply, request, serving, until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = make_certificate(folder / "authority", None, subject="authority")
    certfile, keyfile = make_certificate(folder / "own", signer=authority)
    openssl("pkey", "-in", keyfile, "-aes128", "-passout", "pass:secret", "-out", folder / "encrypted.key")
    openssl("genpkey", "-algorithm", "ed25519", "-out", folder / "other-kind.key")
    openssl("x509", "-in", certfile, "-outform", "der", "-out", folder / "binary.crt")
    openssl("x509", "-in", authority[0], "-signkey", authority[1], "-days", 0, "-out", folder / "expired.crt")
    chain, key = certfile.read_text() + authority[0].read_text(), keyfile.read_text()
    (folder / "both.pem").write_text(f"A remark, café\n{chain}{key}".strip(), encoding="utf-8", newline="\r\n")
    (folder / "reversed.crt").write_text(authority[0].read_text() + certfile.read_text())
    (folder / "damaged.crt").write_text(chain[:100] + chain[140:])
    (folder / "cut-chain.crt").write_text(chain[:-100])
    (folder / "damaged.key").write_text(key[:50] + key[80:])
    return folder


@pytest.mark.parametrize(
    ("certfile", "keyfile", "cause"),
    [
        ("missing.crt", "own.key", "Cannot read --ssl-certfile .*missing.crt .No such file"),
        ("own.crt", ".", "Cannot read --ssl-keyfile .*Is a directory"),
        ("own.crt", "-----BEGIN PRIVATE KEY-----", r"Cannot read --ssl-keyfile \(No such"),
        (None, "own.key", "add --ssl-certfile"),
        ("own.crt", None, "name its file with --ssl-keyfile"),
        ("own.key", "own.crt", "holds no certificate"),
        ("binary.crt", "own.key", "PEM format"),
        ("own.crt", "encrypted.key", "is encrypted"),
        ("own.crt", "authority.key", "does not belong"),
        ("own.crt", "other-kind.key", "does not belong"),
        ("reversed.crt", "own.key", "before any other certificate"),
        ("damaged.crt", "own.key", "cannot be used"),
        ("cut-chain.crt", "own.key", "cut short"),
        ("own.crt", "damaged.key", "cannot be used"),
        ("expired.crt", "authority.key", "has expired"),
    ],
)
def test_files_that_cannot_serve_are_refused(folder, certfile, keyfile, cause):
    paths = [name and str(folder / name) for name in (certfile, keyfile)]
    with pytest.raises(Refused, match=cause):
        read_certificate(Config(model="m", ssl_certfile=paths[0], ssl_keyfile=paths[1]))


@pytest.mark.parametrize(
    ("names", "on_loopback", "on_all"),
    [
        ("DNS:localhost,IP:127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("DNS:llm.example,DNS:localhost,IP:::1", "localhost", "localhost"),
        (None, "localhost", "localhost"),
        ("DNS:*.llm.example,DNS:llm.example", "127.0.0.1", "llm.example"),
    ],
)
def test_the_url_has_a_name_of_the_certificate(tmp_path, names, on_loopback, on_all):
    certificate = Certificate(*map(str, make_certificate(tmp_path / "a", names, subject="localhost")))
    assert [certificate.name_for("127.0.0.1", is_public=each) for each in (False, True)] == [on_loopback, on_all]


@pytest.fixture
def run(folder, caplog):
    """Runs a scenario with a server, and with a function that connects to it."""
    trust = ssl.create_default_context(cafile=folder / "authority.crt")

    async def served(scenario, certificate):
        async with serving(certificate=certificate.descriptor) as server:

            async def connect():
                (plain := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                plain.connect(server.address)
                return await asyncio.open_connection(sock=plain, ssl=trust, server_hostname="127.0.0.1", limit=1024)

            await asyncio.wait_for(scenario(server, connect), 120)

    yield lambda scenario: asyncio.run(served(scenario, Certificate(str(folder / "both.pem"), None)))
    assert not [each for each in caplog.get_records("call") if each.name in ("asyncio", "uvicorn.error")]


def test_a_handshake_has_a_deadline(run, monkeypatch):
    monkeypatch.setattr(http_server, "HEAD_DEADLINE_S", 0.05)

    async def scenario(server, connect):
        async with client(server) as (reader, writer):
            writer.write(b"\x16\x03\x01")
            assert await reader.read() == b""

    run(scenario)


def test_unfinished_handshakes_count_against_the_limit(run, monkeypatch):
    async def scenario(server, connect):
        before, most = REPLIES.counts[NO_ROUTE, 503], max(map(int, os.listdir("/proc/self/fd"))) + 8
        monkeypatch.setattr(listening, "_CONNECTIONS_SHARE", most / resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        silent = []
        while REPLIES.counts[NO_ROUTE, 503] == before:
            silent.append(socket.create_connection(server.address))
            await asyncio.sleep(0)
            assert len(silent) < 2 * most
        for each in silent:
            each.close()
        monkeypatch.undo()
        reader, writer = await connect()
        writer.write(request(COMPLETIONS, {"prompt": "a"}))
        assert (await reply(reader))[0] == 200
        writer.transport.abort()

    run(scenario)


@pytest.mark.parametrize("headers", ["", "Connection: close\r\n"])
def test_a_drain_waits_for_a_slow_reader(run, headers):
    async def scenario(server, connect):
        reader, writer = await connect()
        writer.transport._ssl_protocol._transport.pause_reading()
        writer.write(request(COMPLETIONS, {"prompt": "a", "max_tokens": 200, "stream": True}, headers))
        await until(lambda: any(each.cycle and each.cycle.response_complete for each in server._connections()))
        assert server.owes_answers
        writer.transport._ssl_protocol._transport.resume_reading()
        while await reader.readline() != b"data: [DONE]\n":
            assert not reader.at_eof()
        await until(lambda: not server.owes_answers)
        writer.transport.abort()

    run(scenario)
