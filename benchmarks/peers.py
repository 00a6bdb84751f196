"""The four workloads on Paddock and on other servers, in turn, each with all the cores and fresh prompts."""

import argparse

from common import Paddock, Server, fresh_prompt, print_machine

from launcher.bench.workloads import WORKLOADS


def measure(name, server, workloads):
    rates = {}
    with server:
        server.complete(fresh_prompt(64), 16)
        if isinstance(server, Paddock):
            server.settle()
        for workload in workloads:
            rates[workload] = server.run_workload(workload)
            print(f"{name:12} {workload:8} {rates[workload]:8.1f} tokens/s", flush=True)
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", default="", help="for `paddock serve`")
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "WORKLOADS", "COMMAND"),
        help="workloads are separated by commas; the command serves the model as `peer` on {port}",
    )
    arguments = parser.parse_args()
    print_machine()
    ours = measure("paddock", Paddock(arguments.flags), WORKLOADS)
    peers = [(name, measure(name, Server(command), names.split(","))) for name, names, command in arguments.peer]
    for workload in WORKLOADS:
        if rates := [(rates[workload], name) for name, rates in peers if workload in rates]:
            best, name = max(rates)
            print(f"{workload}: {ours[workload] / best:.2f}x the better peer, {name}")


if __name__ == "__main__":
    main()
