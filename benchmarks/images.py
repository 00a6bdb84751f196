"""What a second question about an image costs, and the worker's peak memory when many images arrive together."""

import asyncio
import base64
import io
import os
import statistics
from pathlib import Path

from common import TIMEOUT_S, TINY_MODELS, make_parser, serve, spread, start
from PIL import Image

from launcher.cli.bench.stream import Stream
from launcher.cli.endpoint import Endpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEW = 4


def fresh_image(size):
    picture = Image.frombytes("RGB", (32, 32), os.urandom(32 * 32 * 3)).resize(size)
    picture.save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


async def ask(server, image, question, max_tokens=1):
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    body = {"model": "peer", "messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}
    stream = Stream()
    await stream.run(Endpoint(server.url, timeout_s=4 * TIMEOUT_S), body)
    if stream.error:
        raise RuntimeError(stream.error)
    return stream


async def second_question(server, size, rounds):
    firsts, seconds = [], []
    for _ in range(rounds):
        image = fresh_image(size)
        firsts.append((await ask(server, image, "What does this page say?")).first_token_s)
        second = await ask(server, image, "Which colours does it have?")
        seconds.append(second.first_token_s)
    print(
        f"first token: {spread(firsts, '.2f', ' s')}, and {spread([1000 * each for each in seconds], '.0f', ' ms')} "
        f"for a second question: {statistics.median(firsts) / statistics.median(seconds):.0f}x "
        f"({second.cached_tokens} of {second.prompt_tokens} tokens cached)",
        flush=True,
    )


async def peak_memory(server, size, requests):
    """In MiB: the worker's peak resident set, and the part of it that is KV, which the cache manager owns."""
    images = [fresh_image(size) for _ in range(requests)]
    await asyncio.gather(*(ask(server, image, "What does this page say?", 16) for image in images))
    (worker,) = server.status()["workers"]
    assert not worker["restarts"]
    process = Path(f"/proc/{worker['pid']}")
    peak = int((process / "status").read_text().partition("VmHWM:")[2].split()[0])
    pools = (process / "smaps").read_text().split("paddock-kv")[1:]
    return peak / 1024, sum(int(pool.partition("Rss:")[2].split()[0]) for pool in pools) / 1024


def compare_peaks(arguments):
    peaks = []
    for requests in (FEW, arguments.many):
        with serve(arguments, "--no-spares") as server:
            peak, kv = asyncio.run(peak_memory(server, arguments.strip, requests))
        print(f"{requests} requests at once: the worker peaks at {peak:.0f} MiB, {kv:.0f} of them KV", flush=True)
        peaks.append((peak, peak - kv))
    whole, own = (many / few for few, many in zip(*peaks, strict=True))
    print(f"{arguments.many} against {FEW}: {whole:.2f}x, and {own:.2f}x without the KV pool")


def main():
    parser = make_parser(__doc__, MODEL)
    parser.add_argument("--only", choices=["question", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--page", type=int, nargs=2, default=[1024, 768], help="size of the image that is asked about")
    parser.add_argument("--strip", type=int, nargs=2, default=[640, 160], help="size of those that come together")
    parser.add_argument("--many", type=int, default=32, help=f"requests that come together, against {FEW}")
    arguments = start(parser, model=TINY_MODELS / "tiny-smolvlm", rounds=1, many=6)
    if arguments.only != "memory":
        with serve(arguments, "--no-spares") as server:
            asyncio.run(second_question(server, arguments.page, arguments.rounds))
    if arguments.only != "question":
        compare_peaks(arguments)


if __name__ == "__main__":
    main()
