"""Who is kept out, on loopback."""

import asyncio
import json
import random
import shutil
import sys
from contextlib import closing

import pytest
import zmq

from ipc.codec import decode, encode
from ipc.curve import secure_client, stretch
from ipc.errors import Refused
from ipc.leases import Report
from ipc.version import VERSION
from launcher.host.links.gate import Gate
from launcher.host.links.uplink import Uplink
from launcher.protocol.hosts import MAX_FRAME_BYTES, Dismiss, HostReport, Join, Leave, Mail, Vitals, Welcome
from launcher.protocol.mail import Envelope
from launcher.settings.config import make_config
from launcher.settings.rules import resolve
from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, TINY, Server, paddock, prompt, wait_for
from tests.hosts.network import TOKEN, Joined, Machine, join_port

HERE = Machine("127.0.0.1", "::1", [])
SECRET = stretch(TOKEN["PADDOCK_CLUSTER_TOKEN"])
OTHER_VERSION = "import ipc.version; ipc.version.VERSION = '9.9'; from launcher.cli.main import main; main()"


@pytest.fixture(scope="module")
def server():
    with Server(env=TOKEN, listen="127.0.0.1:0", runner=HASH_RUNNER, spares=False) as server:
        yield server
        assert len(server.status()["hosts"]) == 1 and server.ask(prompt(5)).token_ids


def refusal(server, **settings):
    with Joined(HERE, server, f"localhost:{join_port(server)}", **settings) as agent:
        assert agent.wait_exit() == 2
        return agent.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"env": {"PADDOCK_CLUSTER_TOKEN": "some other long token"}},
            "did not accept this host's PADDOCK_CLUSTER_TOKEN",
        ),
        ({"command": [sys.executable, "-c", OTHER_VERSION]}, f"It has Paddock 9.9, and the launcher {VERSION}"),
        ({"block_size": 32}, "--block-size is 32, and the cluster's 64"),
        ({"splitwise_role": "decode"}, "offers the decode role, but the cluster has mixed"),
    ],
    ids=["token", "version", "block size", "role"],
)
def test_a_host_that_differs_is_told_how(server, settings, cause):
    assert cause in refusal(server, **settings)


def test_another_checkpoint_is_refused(server, tmp_path):
    copy = shutil.copytree(TINY, tmp_path / "model")
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\x01\x02")
    token_from_a_file = {"PADDOCK_CLUSTER_TOKEN": f"\ufeff{TOKEN['PADDOCK_CLUSTER_TOKEN']}\r\n"}
    assert "Its weights have the digest" in refusal(server, model=copy, env=token_from_a_file)
    (copy / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | {"rms_norm_eps": 1}))
    assert "has rms_norm_eps 1, and the cluster's" in refusal(server, model=copy)


def test_listening_needs_a_token():
    result = paddock("serve", TINY, "--port=0", "--listen=127.0.0.1:0", env={"PADDOCK_CLUSTER_TOKEN": ""})
    assert result.returncode == 2 and "export PADDOCK_CLUSTER_TOKEN=$(" in result.stderr


@pytest.fixture
def socket():
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        secure_client(socket, SECRET)
        yield socket


def test_the_servers_public_key_alone_opens_nothing(server, socket):
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
        socket.connect(f"tcp://127.0.0.1:{join_port(server)}")
        assert monitor.poll(60_000)


def test_bad_frames_are_dropped_and_counted(server, socket):
    socket.connect(f"tcp://127.0.0.1:{join_port(server)}")
    rng = random.Random(0)
    frames = [[b""], [encode(Join(VERSION)), b"more"], [encode([1, 2])], [bytes(MAX_FRAME_BYTES + 1)]]
    ill_typed = HostReport(None, [], [], Vitals()), Mail([1]), Mail([Envelope("", "a", "b", "text")]), Report([None])
    frames += [[encode(each)] for each in ill_typed]
    frames += [[rng.randbytes(rng.randrange(1, 40))] for _ in range(100)]
    for parts in frames:
        socket.send_multipart(parts)
    socket.send(encode(Leave()))  # as if from a session that has ended
    assert isinstance(decode(socket.recv()), Dismiss)
    socket.send(encode(Join(VERSION)))
    welcome = decode(socket.recv())
    assert isinstance(welcome, Welcome) and "api_key" not in welcome.config
    wait_for(lambda: server.status()["dropped_frames"] == len(frames), "every frame to be counted")


def test_mail_that_is_larger_than_a_frame_arrives_whole():
    mail = Mail([Envelope("", "frontend-0", "controller", random.Random(0).randbytes(2 * MAX_FRAME_BYTES + 5))])

    async def carry():
        arrived = asyncio.get_running_loop().create_future()
        gate = Gate("127.0.0.1:0", TOKEN["PADDOCK_CLUSTER_TOKEN"], lambda _, message: arrived.set_result(message))
        with closing(gate), closing(Uplink(gate.ip, gate.port, SECRET, print)) as uplink:
            uplink.send(mail)
            return await asyncio.wait_for(arrived, DEADLINE_S)

    assert asyncio.run(carry()) == mail


@pytest.mark.parametrize(
    ("settings", "advice"), [({}, "add --ray-address"), ({"ray_address": "auto", "port": 8001}, "a port of its own")]
)
def test_rays_hosts_need_ray_and_a_port_of_their_own_to_serve_clients(settings, advice):
    with pytest.raises(Refused, match=advice):
        resolve(make_config({"model": "m", "ray_http_port": 8001} | settings))
