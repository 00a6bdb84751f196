"""Perplexity at 16, 8 and 4 bits, through a real server, beside llama.cpp's on the same tokens.

As llama-perplexity does, this cuts the text into chunks of 512 tokens and scores the second half of each.
"""

import json
import math
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from ceilings import Model
from common import TINY_MODELS, make_parser, serve, start

from worker.models.tokenizer import load_tokenizer

CHUNK = 512
WEIGHTS = {"16": None, "wint8": "wint8", "wint4": "wint4"}  # each with its --quantization
TOPICS = ["objects", "execmodel", "naming", "import", "calls", "comparisons", "assignment"]


def language_reference():
    """Technical English that comes with Python, with its lines joined."""
    paragraphs = (paragraph for topic in TOPICS for paragraph in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(each.split()) for each in paragraphs if not re.search(r"[=*]{4}|::=", each))


def our_perplexity(server, chunks):
    logprobs = []
    for chunk in chunks:
        body = {"model": "peer", "prompt": chunk, "max_tokens": 1, "echo": True, "logprobs": 0}
        with server.request("/v1/completions", body) as response:
            logprobs += json.load(response)["choices"][0]["logprobs"]["token_logprobs"][CHUNK // 2 + 1 : CHUNK]
    return math.exp(-sum(logprobs) / len(logprobs))


def llama_perplexity(program, gguf, text, chunks):
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        command = [*shlex.split(program), "-m", gguf, "-f", file.name, "-c", str(CHUNK), "--chunks", str(chunks)]
        output = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.search(r"PPL = ([\d.]+)", output.stdout + output.stderr)[1])


def print_rows(rows):
    """The first row is the baseline of the others."""
    baseline = None
    for name, perplexity, size in rows:
        baseline = baseline or perplexity
        print(f"{name:<40}{perplexity:8.3f}{perplexity / baseline - 1:+8.2%}{size / 2**20:8.0f} MiB", flush=True)


def main():
    parser = make_parser(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), help="the baseline first")
    parser.add_argument("--text", type=Path, help="a file; by default, parts of Python's language reference")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--llama", metavar="PROGRAM", help="llama-perplexity")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model for it, the 16-bit file first")
    args = start(parser, model=TINY_MODELS / "tiny-llama", chunks=1, weights=["wint4"])
    folder, text = args.model, args.text.read_text() if args.text else language_reference()
    tokens = load_tokenizer((folder / "tokenizer.json").read_text()).encode(text).ids
    chunks = [tokens[first : first + CHUNK] for first in range(0, len(tokens) - CHUNK + 1, CHUNK)][: args.chunks]

    def ours(quantization):
        with serve(args, f"--no-spares --quantization {quantization}" if quantization else "--no-spares") as server:
            size = sum(Model(folder, quantization).sizes.values())
            return f"Paddock, {quantization or '16 bits'}", our_perplexity(server, chunks), size

    def theirs(gguf):
        return Path(gguf).name, llama_perplexity(args.llama, gguf, text, len(chunks)), Path(gguf).stat().st_size

    print_rows(ours(WEIGHTS[name]) for name in args.weights)
    print_rows(map(theirs, args.gguf))


if __name__ == "__main__":
    main()
