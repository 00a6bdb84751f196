"""Paddock, llama.cpp and vLLM in turn, each with all the cores and fresh prompts, and the README's chart.

A peer's command must serve the model as `peer` on {port}. The flags that suit each workload are added here.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from chart import Panel, draw_chart
from common import MODEL, Paddock, Server, cpu_name, fresh_prompt, model_folder, spread

from launcher.cli.bench.workloads import WORKLOADS

OURS = "Paddock"
# Slots, tokens of KV, and the workloads that they may suit. One slot finds a shared prefix in its own KV every time,
# whereas eight decode together, so `shared` is tried both ways.
LLAMA_LAYOUTS = [
    (1, 4096, ["single", "prefill", "shared"]),
    (8, 16384, ["shared"]),
    (32, 16384, ["batch"]),
]
VLLM_KV_GIB = 1
MEASURES = {
    "single": ("One stream", "output tokens/s"),
    "batch": ("32 streams", "output tokens/s"),
    "prefill": ("Long prompts", "prompt tokens/s"),
    "shared": ("A shared prefix", "output tokens/s"),
    "start": ("Command to first answer", "seconds"),
    "memory": ("Memory, without KV", "MiB"),
}


@dataclass(eq=False)
class Entry:
    """One way to start a server. A server's figure is that of its best entry."""

    name: str
    command: str  # only the flags, for Paddock
    workloads: list[str]
    kv_bytes: int = 0  # A peer's KV is anonymous memory, of a size that it was told, and all written at its start.


def memory_mib(server, kv_bytes):
    total = -kv_bytes
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            total += sum(each.pss for each in process.memory_maps() if "memfd:paddock-kv-" not in each.path)
    return total / 2**20


def measure(entry, folder, changes):
    """Yields each figure as it comes, so that a server that fails half-way keeps what it showed."""
    with Paddock(entry.command, folder) if entry.name == OURS else Server(entry.command) as server:
        server.complete(fresh_prompt(8), 1)
        yield "start", time.perf_counter() - server.started
        server.complete(fresh_prompt(64), 16)
        if entry.name == OURS:
            server.settle()
        for workload in entry.workloads:
            yield workload, server.run_workload(workload, **changes)
        yield "memory", memory_mib(server, entry.kv_bytes)


def measure_ceilings(folder, quantization):
    """In another process: the libraries that it loads would take a share of Paddock's pages, and lower its PSS."""
    command = [sys.executable, Path(__file__).with_name("ceilings.py"), folder, *filter(None, [quantization])]
    return json.loads(subprocess.check_output(command))


def list_entries(arguments, kv_bytes_per_token):
    chosen = arguments.workloads
    quantization = f" --quantization {arguments.quantization}" if arguments.quantization else ""
    entries = [Entry(OURS, arguments.flags + quantization, chosen)]
    for command in arguments.llama:
        for slots, tokens, suited in LLAMA_LAYOUTS:
            if workloads := [name for name in chosen if name in suited]:
                flags, kv_bytes = f"-np {slots} -c {tokens} --cache-ram 0", tokens * kv_bytes_per_token
                entries.append(Entry("llama.cpp", f"{command} {flags}", workloads, kv_bytes))
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(VLLM_KV_GIB)
    return entries + [Entry("vLLM", command, chosen, VLLM_KV_GIB << 30) for command in arguments.vllm]


def best_samples(samples):
    """{measure: {server: the figures of its entry with the best median}}, from {(measure, entry): figures}."""
    results = {name: {} for name in MEASURES}
    for (name, entry), figures in samples.items():
        better = max if name in WORKLOADS else min
        results[name][entry.name] = better(figures, results[name].get(entry.name, figures), key=median)
    return {name: servers for name, servers in results.items() if OURS in servers}


def describe(figures, ceiling):
    share = f", {median(figures) / ceiling:.0%}" if ceiling else ""
    return spread(figures, ",.1f") + share


def print_table(results, ceilings):
    servers = list(results["start"])
    rates = ", ".join(f"{ceilings[f'operations_{bits}'] / 1e9:.0f} at {bits} bits" for bits in (16, 8, 4))
    print(f"\nCeilings: {ceilings['bytes_per_s'] / 1e9:.1f} GB/s; billions of operations a second: {rates}\n")
    print(f"| Measure | Ceiling | {' | '.join(servers)} | Paddock against |\n{'|---' * (len(servers) + 3)}|")
    for name, figures in results.items():
        ceiling, ours = ceilings.get(name), median(figures[OURS])
        cells = [describe(figures[who], ceiling) if who in figures else "not run" for who in servers]
        ratios = ", ".join(f"{who} {ours / median(figures[who]):.2f}x" for who in figures if who != OURS)
        row = [f"`{name}`, {MEASURES[name][1]}", f"{ceiling:,.0f}" if ceiling else "", *cells, ratios]
        print(f"| {' | '.join(row)} |")


def list_panels(results, ceilings):
    for name, servers in results.items():
        medians = {who: median(figures) for who, figures in servers.items()}
        yield Panel(*MEASURES[name], medians, name in WORKLOADS, ceilings.get(name))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="hub name or folder; the peers' commands must serve the same")
    parser.add_argument("--flags", default="", help="for `paddock serve`")
    parser.add_argument("--quantization", choices=["wint8", "wint4"], help="Paddock's; the peers' is in their commands")
    parser.add_argument("--requests", type=int, help="in each workload, for a model that is slow")
    for peer in ("--llama", "--vllm"):
        parser.add_argument(peer, action="append", default=[], metavar="COMMAND", help="repeat it to try other flags")
    parser.add_argument("--workloads", nargs="*", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    folder, quantization = model_folder(arguments.model), arguments.quantization
    changes = {"requests": arguments.requests} if arguments.requests else {}
    print(cpu_name(), flush=True)
    probes, samples, failed = [measure_ceilings(folder, quantization)], defaultdict(list), False
    entries = list_entries(arguments, probes[0]["kv_bytes_per_token"])
    for turn in range(arguments.rounds):
        for entry in entries:
            try:
                for name, figure in measure(entry, folder, changes):
                    samples[name, entry].append(figure)
                    print(f"round {turn + 1}  {entry.name:10} {name:8} {figure:9.1f} {MEASURES[name][1]}", flush=True)
            except (RuntimeError, OSError) as error:
                failed = True
                print(f"{entry.name} failed: {error!r}", file=sys.stderr, flush=True)
        probes.append(measure_ceilings(folder, quantization))
    if not (results := best_samples(samples)):
        sys.exit("Paddock gave no figure.")
    ceilings = {name: max(probe[name] for probe in probes) for name in probes[0]}
    print_table(results, ceilings)
    if arguments.chart:
        caption = f"{Path(arguments.model).name}, {quantization or '16-bit'} weights · {cpu_name()}"
        arguments.chart.write_text(draw_chart(list(list_panels(results, ceilings)), caption))
    sys.exit(failed)


if __name__ == "__main__":
    main()
