"""The owner's token goes only to the launcher's own user, and is believed only from that user."""

import os
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.client.owner import hand_over, listen_for_owner, owner_token

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        yield reserved.getsockname()[1]


def answer_one_caller(listener):
    assert select.select([listener], [], [], 30)[0]
    hand_over(listener, "secret", "127.0.0.1")


def as_another_user(port, code):
    prologue = f"""
import contextlib, os, socket
from launcher.client.owner import _address
address = _address({port})
os.setuid(65534)
end = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
end.settimeout(30)
"""
    return subprocess.Popen([sys.executable, "-c", prologue + code], stdout=subprocess.PIPE, text=True)


def test_the_same_user_gets_the_token_while_the_launcher_listens(port):
    with listen_for_owner(port) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer_one_caller, listener)
        assert owner_token(port) == "secret"
    assert owner_token(port) is None


@needs_root
def test_another_user_gets_nothing(port):
    with (
        listen_for_owner(port) as listener,
        as_another_user(port, "end.connect(address); print(end.recv(99))") as other,
    ):
        answer_one_caller(listener)
        assert other.stdout.read() == "b''\n"


@needs_root
def test_another_users_token_is_not_believed(port):
    code = """
end.bind(address); end.listen(); print("listening", flush=True)
with contextlib.suppress(BrokenPipeError):
    end.accept()[0].send(b"forged")
"""
    with as_another_user(port, code) as other:
        assert other.stdout.readline() == "listening\n"
        assert owner_token(port) is None
