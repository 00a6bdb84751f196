"""Answers each line of card numbers with what Paddle reports of those XPUs. The launcher runs it for the monitor."""

import json
import os
import sys
from importlib import import_module

from cache_manager.pools.xpuml import management_index


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The card's runtime prints to standard output as it loads.
    core = import_module("paddle.base.core")  # Only an XPU build has these functions.

    for line in sys.stdin:
        readings = [
            (
                f"Kunlunxin {core.get_xpu_device_version(number).name}",
                core.get_xpu_device_used_memory(management_index(number)),
                core.get_xpu_device_total_memory(management_index(number)),
                core.get_xpu_device_utilization_rate(management_index(number)),
            )
            for number in map(int, line.split())
        ]
        print(json.dumps(readings), file=answers, flush=True)


if __name__ == "__main__":
    main()
