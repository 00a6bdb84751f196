"""Steady mixed load on one cluster, with no restart to hide a leak. Prints each process's memory as it goes."""

import time

import psutil
from common import ECHO, TINY_MODELS, make_parser, serve, start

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
    parser = make_parser(__doc__, TINY_MODELS / "tiny-llama")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--requests", type=int, default=24, help="of one kind, before the next kind")
    parser.add_argument("--rate", type=float, help="requests a second. Default: as many as it serves")
    arguments = start(parser, model=TINY_MODELS / "tiny-llama", flags=ECHO, minutes=0, requests=2)
    flags = "--prefill 1 --decode 1 --num-gpu-blocks-override 64 --num-cpu-blocks 32 --max-model-len 1024"
    with serve(arguments, flags) as server:
        began, requests, reports = time.monotonic(), 0, 0
        load = {"concurrency": 8, "prompt_tokens": 64, "output_tokens": 32, "rate": arguments.rate}
        while True:
            for kind in KINDS:
                requests += server.bench("batch", requests=arguments.requests, **kind, **load)["completed"]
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
