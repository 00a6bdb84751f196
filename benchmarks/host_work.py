"""The worker's own CPU time in a step of many sequences, in a real cluster whose runner computes nothing."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from common import Paddock, print_machine
from shapes import write_tokenizer

VOCAB_SIZE = 150_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    args = parser.parse_args()
    os.chdir(Path(__file__).parent)  # A worker looks for its runner in the working folder.
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), args.sequences
        (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE, "max_position_embeddings": 32768}))
        write_tokenizer(folder, VOCAB_SIZE)
        (log := folder / "steps").touch()
        os.environ["STEP_LOG"] = str(log)
        flags = f"--no-spares --runner idle_runner:IdleRunner --max-num-seqs {count} --max-num-batched-tokens 65536"
        with Paddock(f"{flags} --no-enable-prefix-caching", folder) as server:
            sizes = {"prompt_tokens": args.prompt_tokens, "output_tokens": 200}
            server.bench("batch", {"temperature": 0.8, "top_p": 0.9}, concurrency=count, requests=count, **sizes)
        sequences, rows, seconds = np.loadtxt(log).T
    full = 1e3 * seconds[(sequences == count) & (rows == count)]
    low, median, high = np.percentile(full, [10, 50, 90])
    print(f"{len(full)} steps of {count} sequences: median {median:.2f} ms; eight in ten from {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
