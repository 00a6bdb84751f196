"""The process that tries schemas: what it refuses, and what becomes of a request when it fails."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download

from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.grammar import helper
from launcher.frontend.prompt.grammar.build import build_grammar
from launcher.frontend.prompt.grammar.checker import GrammarChecker
from launcher.frontend.prompt.tool_fields import Function
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.vocabulary import Vocabulary
from tests.chats import DIGIT, record
from tests.cluster.harness import ROOT, is_alive, wait_for
from tests.unit.test_schemas import VOCABULARY, text
from worker.matcher import Compiler

CHAIN = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(4000)} | {"4000": DIGIT}
BAD_SCHEMAS = [
    ({"type": "foo"}, "Invalid type: foo"),
    ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    (text(pattern="(?=a)" + "b" * 5000), "look-around"),
    (text(format="colour"), "Unknown format: colour. It cannot be enforced: remove it, or set 'strict' to false"),
    ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
    ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
    ({"$ref": "#"}, "no JSON value satisfies it"),
    ({"$defs": CHAIN, "$ref": "#/$defs/0"}, "nested too deeply"),
    ({"patternProperties": {f"^name{i}$": {} for i in range(3000)}}, "over 4 s to compile"),
]


def grammar(answer, parameters=(), vocabulary=VOCABULARY):
    functions = {f"tools[{i}]": Function(name=f"f{i}", parameters=each) for i, each in enumerate(parameters)}
    return build_grammar(vocabulary, answer, functions, ReplyRules(), may_think=False, strict=True)


def helpers(parent=None):
    children = [each for each in psutil.Process(parent).children() if is_alive(each.pid)]
    return [each for each in children if "grammar.trial" in " ".join(each.cmdline())]


def with_checker(test):
    async def run():
        checker = GrammarChecker()
        try:
            return await test(checker)
        finally:
            [process] = helpers()
            checker.close()
            await asyncio.to_thread(wait_for, lambda: not process.is_running(), "the helper's end")

    return asyncio.run(run())


def test_the_checker_names_what_is_wrong_and_outlives_it():
    grammars = [grammar(schema) for schema, _ in BAD_SCHEMAS]
    grammars += [grammar(None, [record(a={"type": "foo"}), record()]), grammar(None, [record(a=DIGIT), record()])]

    async def check_all(checker):
        results = await asyncio.gather(*map(checker.check, grammars), return_exceptions=True)
        [process] = helpers()
        process.suspend()
        await checker.check(grammars[-1])
        assert helpers() == [process], "an accepted grammar is remembered"
        return results

    *errors, tool_error, accepted = with_checker(check_all)
    for error, (_, words) in zip(errors, BAD_SCHEMAS, strict=True):
        assert (error.status, error.param) == (400, "response_format") and words in str(error), str(error)
        assert len(str(error)) < 600 and "%json" not in str(error)
    assert str(tool_error) == "Invalid 'tools[0]': Invalid type: foo."
    assert accepted is None


def test_what_is_within_the_limits_is_accepted():
    described = [record(**{f"a{i}": text(description="d" * 130)}) for i in range(512)]  # 126 KiB
    with_checker(lambda checker: checker.check(grammar(None, described)))
    with pytest.raises(ApiError, match="the limit is 131072"):
        grammar(None, [*described[1:], record(a=text(description="d" * 3000))])


def test_on_a_real_vocabulary_a_costly_pattern_is_followed_or_refused_at_once():
    file = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    vocabulary = Vocabulary(file.read_text(encoding="utf-8"))
    patterns = [r"^(.{1,80}\n?){1,20}$", r"^((.{1,30} ?){1,30}\n?){1,30}$", r"^.*[a-m].{200}$"]
    grammars = [grammar(record(first=text(), then=text(pattern=each)), (), vocabulary) for each in patterns]
    accepted, *refused = with_checker(
        lambda checker: asyncio.gather(*map(checker.check, grammars), return_exceptions=True)
    )
    assert accepted is None and [(each.status, each.code) for each in refused] == [(400, "schema_too_large")] * 2

    matcher = Compiler(vocabulary.tokenizer_json, 49152).compile(grammars[0].serialized)
    answer = '{"first": "", "then": "' + "A line of a poem about a horse.\\n" * 4 + '"}'
    for token in vocabulary.encode(answer, add_special_tokens=False).ids:
        assert matcher.allowed([2])[token]
        matcher.consume(token)
    assert np.flatnonzero(matcher.allowed([2])).tolist() == [2]


def test_a_helper_that_dies_or_hangs_is_replaced_unseen(monkeypatch, caplog):
    monkeypatch.setattr(helper, "_LOOK_S", 0.2)

    async def check_through_faults(checker):
        await checker.check(grammar(DIGIT))
        for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP):
            [process] = helpers()
            process.suspend()  # so that the fault finds it holding a grammar
            wait_for(lambda each=process: each.status() == psutil.STATUS_STOPPED, "the helper to stop")
            checking = asyncio.create_task(checker.check(grammar({"const": int(number)})))
            await asyncio.sleep(0)
            process.send_signal(number)
            if number == signal.SIGSEGV:
                process.resume()
            await checking
            assert not is_alive(process.pid)

    with_checker(check_through_faults)
    assert [record.getMessage().removeprefix("the process that checks schemas ") for record in caplog.records] == [
        "ended with status -9",
        "ended with status -11",
        "hung",
    ]


def test_a_client_that_leaves_neither_ends_the_helper_nor_passes_its_verdict_on():
    async def leave_then_ask(checker):
        await checker.check(grammar(DIGIT))
        [process] = helpers()
        process.suspend()
        leaving = asyncio.create_task(checker.check(grammar({"type": "foo"})))
        await asyncio.sleep(0)
        leaving.cancel()
        process.resume()
        await checker.check(grammar(text()))
        assert helpers() == [process]

    with_checker(leave_then_ask)


def test_a_stopped_helper_does_not_outlive_a_killed_launcher():
    script = """
import asyncio
from tests.unit.test_schema_helper import DIGIT, GrammarChecker, grammar

async def main():
    checker = GrammarChecker()
    await checker.check(grammar(DIGIT))
    print(flush=True)
    input()

asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as launcher:
        launcher.stdout.readline()
        [process] = helpers(launcher.pid)
        process.suspend()
        launcher.kill()
    try:
        wait_for(lambda: not is_alive(process.pid), "the helper's end", 30)
    except AssertionError:
        process.kill()
        raise
