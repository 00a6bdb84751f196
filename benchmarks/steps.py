"""What a step costs beside its kernels, what sampling costs, and what a second rank gains, in real clusters."""

import os
import tempfile
import time

import numpy as np
from common import make_parser, serve, spread, start

from launcher.cli.bench.workloads import WORKLOADS

SAMPLED = {"temperature": 0.8, "top_p": 0.9}


def report(name, values, form):
    print(f"{name:48}{spread(values, form)}", flush=True)


def one_worker(options):
    """Outside the kernels is all the time from a workload's first step to its last that no kernel ran: the worker's
    Python, and its waits for blocks and for requests. What other processes take from a running kernel is inside."""
    with tempfile.NamedTemporaryFile() as log:
        os.environ["STEP_LOG"] = log.name
        with serve(options, "--no-spares --runner benchmarks.timed_runner:TimedRunner") as server:

            def run(name, fields=None):
                since = time.monotonic()
                requests = WORKLOADS[name].concurrency  # Many short runs, as a machine's speed drifts.
                rate = server.run_workload(name, fields, requests=requests, output_tokens=options.output_tokens)
                steps = np.loadtxt(log.name)
                began, kernels, sampling = steps[steps[:, 0] > since].T
                outside = np.diff(began) - kernels[:-1]
                elapsed = began[-1] - began[0]
                return rate, outside.sum() / elapsed, 1e3 * np.median(outside), sampling[:-1].sum() / elapsed

            server.run_workload("batch", output_tokens=2)  # touches the pool's pages
            rounds = [(run("single"), run("batch"), run("batch", SAMPLED)) for _ in range(options.rounds)]
    single, batch, sampled = np.transpose(rounds, (1, 2, 0))
    for name, figures in {"single": single, "batch": batch, "sampled batch": sampled}.items():
        rates, shares, milliseconds, sampling = figures
        report(f"{name}: tokens a second", rates, ".1f")
        report(f"{name}: outside the kernels", shares, ".1%")
        report(f"{name}: outside, ms of the median step", milliseconds, ".2f")
        report(f"{name}: sampling", sampling, ".1%")


def two_ranks(options):
    """Each cluster, with its launcher, is confined to its cores."""
    cores = sorted(os.sched_getaffinity(0))

    def cluster(ranks):
        os.sched_setaffinity(0, cores[:ranks])
        return serve(options, f"--no-spares --tensor-parallel-size {ranks} --num-gpu-blocks-override 256")

    def rate(server):
        return server.run_workload("single", requests=2, output_tokens=options.output_tokens)

    with cluster(1) as one, cluster(2) as two:
        for server in (one, two):
            server.run_workload("single", output_tokens=2)
        alone, split = np.transpose([(rate(one), rate(two)) for _ in range(options.rounds)])
    os.sched_setaffinity(0, cores)
    report("single, one worker on one core: tokens/s", alone, ".1f")
    report("single, two ranks on two cores: tokens/s", split, ".1f")
    report("two ranks against one", split / alone, ".2f")


def main():
    parts = {"worker": one_worker, "ranks": two_ranks}
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output-tokens", type=int, default=128)
    options = start(parser, rounds=1, output_tokens=4)
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
