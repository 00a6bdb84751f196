"""The time to the first token of a question about a new image: Paddock and transformers in turn, on the same cores.

Both times run from the image's file to the token, and Paddock's includes HTTP. Each side first answers once untimed.
Without an interpreter for transformers, it times Paddock alone.
"""

import base64
import io
import json
import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common import TINY_MODELS, make_parser, serve, spread, start
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = Path(__file__).parents[1] / "tests" / "data" / "images" / "gate.png"
PEER = Path(__file__).with_name("transformers_peer.py")
QUESTION = "What does the sign say?"


def new_file(path, turn):
    """The image with one pixel changed, so that no cache has seen it, as base64."""
    image, file = Image.open(path).convert("RGB"), io.BytesIO()
    image.putpixel((0, 0), (turn, 0, 0))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def ask_paddock(server, file):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    body = {"model": "peer", "messages": messages, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    started = time.perf_counter()
    with server.request("/v1/chat/completions", body) as response:
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        reply = json.load(response)
    return time.perf_counter() - started, len(reply["prompt_token_ids"]), reply["choices"][0]["token_ids"][0]


def ask_transformers(process, file):
    print(json.dumps([QUESTION, file]), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError("transformers ended without an answer")
    return json.loads(line)


def main():
    parser = make_parser(__doc__, MODEL)
    parser.add_argument("python", nargs="?", help="of an environment with torch, transformers and pillow")
    parser.add_argument("--image", type=Path, default=IMAGE)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="to try transformers in")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = start(parser, model=TINY_MODELS / "tiny-smolvlm", rounds=1)
    with ExitStack() as stack:
        server = stack.enter_context(serve(arguments, "--no-spares"))
        server.settle()
        sides = {"Paddock": partial(ask_paddock, server)}
        for dtype in arguments.dtypes if arguments.python else []:
            # Without -I, transformers would take kernels.py in this folder for a package of its own.
            command = [arguments.python, "-I", PEER, arguments.model, dtype]
            peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            sides[f"transformers, {dtype}"] = partial(ask_transformers, stack.enter_context(peer))
        times = {name: [] for name in sides}
        for turn in range(arguments.rounds + 1):
            for name, ask in sides.items():
                seconds, prompt_tokens, token = ask(new_file(arguments.image, turn))
                print(f"round {turn}  {name:24}{seconds:7.2f} s  {prompt_tokens} tokens, then {token}", flush=True)
                times[name].append(seconds)
    for name, (_, *seconds) in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["Paddock"][1:])
        print(f"{name:24}{spread(seconds, '.2f', ' s')}: {ratio:.2f}x Paddock's time")


if __name__ == "__main__":
    main()
