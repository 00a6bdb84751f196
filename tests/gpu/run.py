"""Runs the tests for a GPU and the cards' benchmarks, on a machine that may have neither Paddle nor a network.

    python tests/gpu/run.py --download wheels    # where there is a network, on the same version of Python
    python tests/gpu/run.py --wheels wheels      # on the machine with the card

It needs only pip, and PyTorch or Paddle for GPU. What is missing is installed into a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# PyTorch and Paddle both bring NVRTC, which is the large part of the gpu extra.
REQUIREMENTS = [str(ROOT), "cuda-bindings", "nvidia-ml-py", "pytest", "pytest-timeout", "pytest-xdist", "ml_dtypes"]
STEP_DEADLINE_S = 600
WORKERS = str(max(len(os.sched_getaffinity(0)) // 3, 1))  # Each runs a cluster of several processes.

ON_A_CARD = {
    "tests": ["pytest", "-rs", "-n", WORKERS, "tests/gpu"],
    "copies": ["benchmarks.card_copies"],
    "attention": ["benchmarks.card_attention"],
    "sampling": ["benchmarks.card_sampling"],
    "model": ["benchmarks.card_model"],
    "experts": ["benchmarks.card_model", "--shape=qwen3-30b-a3b", "--layers=8", "--quantization=wint4"],
}
REHEARSAL = {
    "tests": ["pytest", "-rs", "-n", WORKERS, "-m", "", "tests/gpu", "tests/cluster/test_paddle_double.py"],
    "model": ["benchmarks.card_model", "--device", "cpu", "--shape", "toy", "--layers", "1"],
    "experts": ["benchmarks.card_model", "--device=cpu", "--shape=toy-experts", "--layers=1", "--quantization=wint4"],
}


def install_missing(wheels, target):
    """The environment itself is left as it is."""
    source = ["--no-index", "--find-links", wheels] if wheels else []
    report = subprocess.check_output([*PIP, "install", "-q", "--dry-run", "--report", "-", *source, *REQUIREMENTS])
    packages = [each["metadata"] for each in json.loads(report)["install"]]
    if missing := [f"{each['name']}=={each['version']}" for each in packages if each["name"] != "paddock"]:
        print("installing", *missing, flush=True)
        subprocess.check_call([*PIP, "install", "-q", "--no-deps", "--target", target, *source, *missing])


def choose_paddle(environment, rehearse):
    """Adds the double if it is needed. Without a card, it ends the run, in which every test would be skipped."""
    code = f"from tests.gpu.paddles import describe; describe({rehearse})"
    chosen = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE)
    if chosen.returncode:
        sys.exit(chosen.returncode)
    return environment | json.loads(chosen.stdout)


def run_step(words, environment):
    with subprocess.Popen([sys.executable, "-u", "-m", *words], cwd=ROOT, env=environment) as step:
        try:
            return step.wait(STEP_DEADLINE_S) == 0
        except subprocess.TimeoutExpired:
            step.terminate()
            return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--download", metavar="FOLDER", help="fill a folder with wheels, and run nothing")
    parser.add_argument("--wheels", metavar="FOLDER", help="install from this folder, and not from the network")
    parser.add_argument("--rehearse", action="store_true", help="run what can be run without a card, on the double")
    args = parser.parse_args()
    if args.download:
        sys.exit(subprocess.call([*PIP, "download", "-q", "--dest", args.download, "setuptools", *REQUIREMENTS]))

    with tempfile.TemporaryDirectory() as site:
        install_missing(args.wheels, site)
        path = os.pathsep.join(filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")]))
        environment, results = choose_paddle(os.environ | {"PYTHONPATH": path}, args.rehearse), {}
        for name, words in (REHEARSAL if args.rehearse else ON_A_CARD).items():
            print(f"\n== {name}", flush=True)
            began = time.monotonic()
            results[name] = run_step(words, environment), time.monotonic() - began
    for name, (passed, seconds) in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    sys.exit(0 if all(passed for passed, _ in results.values()) else 1)


if __name__ == "__main__":
    main()
