"""The hand-off between hosts, over loopback: against a plain ZMQ CURVE stream, and as a share of a prompt's prefill."""

import math
import multiprocessing
import os
import secrets
import select
import shlex
import socket
import statistics
import subprocess
import time

import zmq
from common import ECHO, PADDOCK, ROOT, fresh_prompt, make_parser, serve, spread, start

from cache_manager.copier import Copier
from cache_manager.peers.frames import PIECE_BYTES
from cache_manager.peers.link import PeerLink
from cache_manager.peers.remote import Remote
from cache_manager.peers.server import PeerServer
from cache_manager.pools import create_pool
from cache_manager.transfer import Location, Transfer
from ipc.curve import secure_client, secure_server
from ipc.kv import KVShape
from ipc.messages import PeerSettings

PROMPT, BLOCK_SIZE = 2000, 64
SHAPE = KVShape(30, 3, 0, 3, 128, "benchmark")  # SmolLM2-135M's
BLOCKS = math.ceil(PROMPT / BLOCK_SIZE)
SIZE = BLOCKS * SHAPE.block_bytes(BLOCK_SIZE)
FRAMES = SIZE // PIECE_BYTES


def make_end(protocol, secret, fill):
    pool = create_pool("cpu:0", "benchmark", SHAPE, BLOCKS, BLOCK_SIZE)
    pool.array[:] = fill
    return PeerLink(PeerSettings(protocol, "127.0.0.1", "127.0.0.1", 0, secret), SHAPE, BLOCK_SIZE), pool


def send(pipe, protocol, secret):
    """The other host. It serves a pool, and streams as many bytes from one buffer whenever it is asked."""
    link, pool = make_end(protocol, secret, 1)
    server = PeerServer(link, {"there": [pool]}, print)
    plain, frame = zmq.Context().socket(zmq.DEALER), os.urandom(PIECE_BYTES)
    secure_server(plain, secret)
    pipe.send_bytes(f"{server.address} tcp://127.0.0.1:{plain.bind_to_random_port('tcp://127.0.0.1')}".encode())
    while plain.recv():
        for _ in range(FRAMES):
            plain.send(frame, copy=False)


def throughput(protocol, rounds):
    """Returns the seconds that one prompt's KV takes. The two kinds of round alternate."""
    spawner, secret = multiprocessing.get_context("spawn"), secrets.token_bytes(64)
    mine, theirs = spawner.Pipe()
    sender = spawner.Process(target=send, args=(theirs, protocol, secret), daemon=True)
    sender.start()
    theirs.close()
    peer_address, plain_address = mine.recv_bytes().decode().split()
    (link, pool), copier = make_end(protocol, secret, 0), Copier(None)
    copier.add_pool("here", [pool])
    copier.add_remote("there", Remote(link, "there", peer_address))
    plain = zmq.Context.instance().socket(zmq.DEALER)
    plain.linger, plain.rcvtimeo = 0, 60_000
    secure_client(plain, secret)
    plain.connect(plain_address)
    hand_offs, streams = [], []
    for _ in range(rounds):
        began = time.perf_counter()
        copier.start(Transfer([(Location("there", 1 + i), Location("here", BLOCKS - i)) for i in range(BLOCKS)]))
        select.select([copier.wakeup_fd], [], [], 60)
        middle = time.perf_counter()
        os.eventfd_read(copier.wakeup_fd)
        plain.send(b"go")
        for _ in range(FRAMES):
            plain.recv(copy=False)
        hand_offs.append(SIZE / (middle - began))
        streams.append(FRAMES * PIECE_BYTES / (time.perf_counter() - middle))
    sender.kill()
    if not all(copied for _, copied, _ in copier.finished()) or not pool.array[:, :, 1:].all():
        raise RuntimeError("the blocks did not arrive")
    hand_off = statistics.median(hand_offs)
    ours, plain_rate = (spread([rate / 1e6 for rate in rates], ".0f", " MB/s") for rates in (hand_offs, streams))
    share = hand_off / statistics.median(streams)
    print(f"{SIZE >> 20} MiB by {protocol}: {ours}, {share:.0%} of a plain CURVE stream's {plain_rate}", flush=True)
    return SIZE / hand_off


def share_of_prefill(options, whole_s):
    """The gap before the second token holds what is left of the hand-off: most of it overlaps the prefill."""
    protocol, prompts = options.protocol, options.prompts
    os.environ["PADDOCK_CLUSTER_TOKEN"] = secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cores = sorted(os.sched_getaffinity(0))
    join = f"{PADDOCK} join {address} --splitwise-role decode --name second --device-ids 0"
    flags = f"--no-spares --prefill 1 --decode 1 --listen {address} --nnodes 2 --cache-transfer-protocol {protocol}"
    os.sched_setaffinity(0, cores[len(cores) // 2 :])
    agent = subprocess.Popen(
        [*shlex.split(join), "--model", options.model], cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.sched_setaffinity(0, cores[: max(len(cores) // 2, 1)])
    try:
        with serve(options, f"{flags} --device-ids 0") as server:
            streams = [server.complete(fresh_prompt(PROMPT), 8) for _ in range(prompts)]
            workers = {worker["role"]: worker for worker in server.status()["workers"]}
    finally:
        agent.kill()
        agent.wait()
    if workers["decode"]["node"] == workers["prefill"]["node"] or workers["decode"]["computed_prompt_tokens"] > prompts:
        raise RuntimeError("the prompts were not handed to the other host")
    prefills_s = [stream.first_token_s for stream in streams]
    added_ms = [1000 * (stream.gaps_s[0] - statistics.median(stream.gaps_s[1:])) for stream in streams]
    prefill_s = statistics.median(prefills_s)
    print(
        f"{PROMPT} tokens, prefilled in {spread(prefills_s, '.2f', ' s')}: the hand-off adds "
        f"{spread(added_ms, '.0f', ' ms')}, or {statistics.median(added_ms) / 1000 / prefill_s:.1%}; "
        f"in one piece it would take {whole_s / prefill_s:.1%}"
    )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--protocol", choices=["zmq", "mooncake"], default="zmq", help="Mooncake listens everywhere.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--prompts", type=int, default=3, help="0 leaves out the cluster.")
    options = start(parser, flags=ECHO, rounds=1, prompts=1)
    whole_s = throughput(options.protocol, options.rounds)
    if options.prompts:
        share_of_prefill(options, whole_s)


if __name__ == "__main__":
    main()
