"""The process that tries grammars out. It reads the tokenizer, and then answers each line of JSON with a line.

A small schema can overflow llguidance's stack or keep it busy for minutes, and a worker could recover from neither.
Here the limits are tighter than a worker's, and passing one ends only this process.
"""

import json
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from worker.matcher import Compiler, GrammarError, Matcher

MAX_CPU_S = 4.0
_MAX_DATA_BYTES = 1 << 30
_STACK_BYTES = 2 << 20
_WALK_TOKENS = 48
_WALKS_CPU_S = 0.5  # after which the rest of a grammar's walks are skipped

Part = tuple[str, str, list[str], bool]  # as in `Grammar.schemas`


def _find_fault(compiler: Compiler, serialized: str, schemas: list[Part]) -> tuple[str, str] | None:
    """The field at fault, and llguidance's complaint."""
    at_fault = all_fields = schemas[-1][0].partition("[")[0]
    try:
        for field, lark, _, _ in schemas:
            at_fault = field
            if len(schemas) > 1:  # Beside others, one that nothing satisfies would not show.
                _compile_lark(compiler, lark)
        whole = compiler.compile(serialized)
        walks_end = time.process_time() + _WALKS_CPU_S
        for schema, field in {each: name for name, _, patterned, _ in schemas for each in patterned}.items():
            at_fault = field
            if time.process_time() < walks_end:
                _walk_pattern(compiler, schema, walks_end)
        at_fault = all_fields
        _walk(whole, walks_end)
    except GrammarError as error:
        return at_fault, str(error)
    return None


def _compile_lark(compiler: Compiler, lark: str) -> Matcher:
    return compiler.compile(json.dumps({"grammars": [{"lark_grammar": lark}]}))


def _walk_pattern(compiler: Compiler, schema: str, end: float) -> None:
    try:
        matcher = _compile_lark(compiler, f"start: %json {schema}")
    except GrammarError:  # The whole compiled, so no answer reaches this one.
        return
    _walk(matcher, end)


def _walk(matcher: Matcher, end: float) -> None:
    """Follows random tokens. llguidance builds its automaton as it goes, so only this shows what a step costs."""
    random = np.random.default_rng(0)
    for _ in range(_WALK_TOKENS):
        if time.process_time() > end or not (allowed := np.flatnonzero(matcher.allowed([]))).size:
            return
        matcher.consume(int(random.choice(allowed)))


def _load_compiler(tokenizer_json: str) -> Compiler:
    saved = json.loads(tokenizer_json)
    vocab = saved["model"]["vocab"]
    ids = vocab.values() if isinstance(vocab, dict) else range(len(vocab))
    vocab_size = 1 + max([*ids, *(token["id"] for token in saved.get("added_tokens", []))])
    del saved, vocab, ids
    return Compiler(tokenizer_json, vocab_size, for_trial=True)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    compiler: Compiler | GrammarError
    try:
        compiler = _load_compiler(json.loads(sys.stdin.buffer.readline()))
    except GrammarError as error:
        compiler = error
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            serialized, schemas = json.loads(line)
            if isinstance(compiler, GrammarError):
                print(json.dumps([schemas[0][0], str(compiler)]), flush=True)
            else:
                print(json.dumps(small_stack.submit(_find_fault, compiler, serialized, schemas).result()), flush=True)


if __name__ == "__main__":
    main()
