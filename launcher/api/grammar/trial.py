"""The process that tries grammars out: a line of JSON in, a line of JSON out.

A small schema can overflow llguidance's stack or keep it busy for minutes, and neither can be caught in a process that
must live on. Here the limits are tighter than a worker's, and passing one ends the process.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

MAX_CPU_S = 1.0
_MAX_WALL_S = 30.0
_MAX_DATA_BYTES = 1 << 30
_STACK_BYTES = 1 << 20


def _find_fault(serialized: str, schemas: list[tuple[str, str]]) -> tuple[str, str] | None:
    """The field at fault, and llguidance's complaint."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer  # The launcher imports this file without it.

    limits = LLParserLimits(verbose_errors=False)
    for field, schema in schemas:
        matcher = LLMatcher(LLTokenizer("byte"), f"start: %json {schema}", log_level=0, limits=limits)
        matcher.compute_bitmask()  # Only this shows a schema that nothing satisfies.
        if matcher.is_error():
            return field, matcher.get_error()
    failed, complaints = LLMatcher.validate_grammar_with_warnings(serialized, limits=limits)
    return (schemas[-1][0], complaints[0]) if failed else None


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            signal.setitimer(signal.ITIMER_REAL, _MAX_WALL_S)
            fault = small_stack.submit(_find_fault, *json.loads(line)).result()
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    main()
