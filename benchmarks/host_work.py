"""The worker's own CPU time in a step of many sequences, in a real cluster whose runner computes nothing."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from common import Paddock, make_parser, start
from shapes import write_tokenizer


def main():
    parser = make_parser(__doc__, model=None)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--output-tokens", type=int, default=200)
    parser.add_argument("--vocab-size", type=int, default=150_000)
    args = start(parser, sequences=4, prompt_tokens=10, output_tokens=30, vocab_size=1000)
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), args.sequences
        (folder / "config.json").write_text(
            json.dumps({"vocab_size": args.vocab_size, "max_position_embeddings": 32768})
        )
        write_tokenizer(folder, args.vocab_size)
        (log := folder / "steps").touch()
        os.environ["STEP_LOG"] = str(log)
        flags = f"--no-spares --runner benchmarks.idle_runner:IdleRunner --max-num-seqs {count}"
        with Paddock(f"{flags} --max-num-batched-tokens 65536 --no-enable-prefix-caching", folder) as server:
            sizes = {"prompt_tokens": args.prompt_tokens, "output_tokens": args.output_tokens}
            server.bench("batch", {"temperature": 0.8, "top_p": 0.9}, concurrency=count, requests=count, **sizes)
        sequences, rows, seconds = np.loadtxt(log).T
    full = 1e3 * seconds[(sequences == count) & (rows == count)]
    low, median, high = np.percentile(full, [10, 50, 90])
    print(f"{len(full)} steps of {count} sequences: median {median:.2f} ms; eight in ten from {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
