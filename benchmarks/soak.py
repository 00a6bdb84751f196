"""Steady mixed load on one cluster, with no restart to hide a leak. Prints each process's memory as it goes."""

import argparse
import itertools
import time

import psutil
from common import MODEL, Paddock, print_machine

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 20}}, "required": ["a"]}
KINDS = [
    {"fields": {}},
    {"fields": {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 3}},
    {
        "fields": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
        "chat": True,
    },
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, help="requests a second. Default: as many as it serves")
    arguments = parser.parse_args()
    print_machine()
    flags = "--prefill 1 --decode 1 --num-gpu-blocks-override 64 --num-cpu-blocks 32 --max-model-len 1024"
    with Paddock(flags, arguments.model) as server:
        began, requests, reports = time.monotonic(), 0, 0
        for kind in itertools.cycle(KINDS):
            load = {"concurrency": 8, "requests": 24, "prompt_tokens": 64, "output_tokens": 32, "rate": arguments.rate}
            requests += server.bench("batch", **kind, **load)["completed"]
            minutes = (time.monotonic() - began) / 60
            if minutes >= (reports + 1) * arguments.minutes / 10:
                reports, status = reports + 1, server.status()
                named = [
                    status["launcher"] | {"name": "launcher"},
                    status["controller"],
                    *status["front_ends"],
                    *status["cache_managers"],
                    *status["workers"],
                ]
                assert not any(each.get("restarts") for each in named)
                sizes = (f"{each['name']} {psutil.Process(each['pid']).memory_info().rss / 1e6:.1f}" for each in named)
                print(f"{minutes:5.1f} min, {requests} requests; resident MB: {', '.join(sizes)}", flush=True)
            if minutes >= arguments.minutes:
                return


if __name__ == "__main__":
    main()
