"""Agents, unchanged, with a scripted model. They run in the virtual environment that PADDOCK_TEST_CLIENTS names:

pip install openai-agents openai-codex-cli-bin claude-agent-sdk

Each has an empty home, none of this process's variables, and no network but the cluster's loopback.
"""

import ast
import json
import os
import re
import shutil
import subprocess
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from tests.chats import TAGGED_TEMPLATE
from tests.cluster.conversations import CONVERSING_RUNNER, answering
from tests.cluster.harness import DEADLINE_S, TINY, Server
from tests.cluster.runners import NAN_TOKEN
from tests.hosts.network import can_isolate, loopback_alone

pytestmark = pytest.mark.heavy

HERE = Path(__file__).parent
BLOCK_SIZE, CONTEXT, KEY = 16, 131072, "a-key-of-these-tests"
# With the new lines around a call that a strict function's grammar demands.
TEMPLATE = TAGGED_TEMPLATE.replace("<tool_call>", "<tool_call>\n").replace("</tool_call>", "\n</tool_call>")
THINKING, ANSWER = "<think>I need a tool.</think>", "It is 17 degrees."
TOO_LONG = "~" * 120_000  # with an agent's own prompt
CODEX_SETTINGS = """\
model = "m"
model_provider = "paddock"
model_context_window = 131072
check_for_update_on_startup = false
analytics.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[model_providers.paddock]
name = "Paddock"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "PADDOCK_API_KEY"

[mcp_servers.sky]
command = "{python}"
args = ["{script}"]
required = true
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With room for an agent's prompt, and with no text that makes the tokens on which `Hash` fails."""
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
    bpe = tokenizer["model"]
    bpe["merges"] = [pair for pair in bpe["merges"] if bpe["vocab"]["".join(pair)] < NAN_TOKEN]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def server(programs, model):
    if not can_isolate():
        pytest.skip("no network namespace can be made")
    settings = {"chat_template": TEMPLATE, "block_size": BLOCK_SIZE, "api_key": KEY}
    with loopback_alone(), Server(model, runner=CONVERSING_RUNNER, spares=False, log_prompts=True, **settings) as each:
        yield each


@pytest.fixture
def run(tmp_path):
    """Gives each line that the command prints, as JSON."""

    def run(*command, status=0, **variables):
        env = {"HOME": str(tmp_path), "PATH": os.defpath} | variables
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        done = subprocess.run(command, cwd=tmp_path, env=env, text=True, timeout=DEADLINE_S, **streams)
        print(done.stdout)
        assert done.returncode == status
        return list(map(json.loads, done.stdout.splitlines()))

    return run


def installed(programs, path):
    return next(programs.parent.glob(f"lib/*/site-packages/{path}"), None) or pytest.skip(f"{path} is not installed")


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_the_agents_sdk(programs, server, run):
    installed(programs, "agents")
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    with answering(server, calling("weather", city="Paris"), ANSWER):
        turns = run(programs / "python", HERE / "with_agents.py", **variables)
    assert [(turn["city"], turn["answer"]) for turn in turns] == [("Paris", ANSWER)] * 4
    assert all(turn["uncached"] <= BLOCK_SIZE for turn in turns)


def test_codex(programs, server, run, tmp_path):
    codex = installed(programs, "codex_cli_bin/bin/codex")
    (tmp_path / ".codex").mkdir()
    settings = CODEX_SETTINGS.format(url=server.url, python=programs / "python", script=HERE / "weather_server.py")
    (tmp_path / ".codex/config.toml").write_text(settings)
    (tmp_path / "city.txt").write_text("Paris")
    calls = [THINKING + calling("exec_command", cmd="cat city.txt"), calling("mcp__sky__weather", city="Paris")]
    ask = partial(run, codex, "exec", "--json", "--skip-git-repo-check", PADDOCK_API_KEY=KEY)
    with answering(server, *calls, ANSWER):
        events = ask("Weather?")
        ask("resume", "--last", "Thanks.")
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["command_execution"]["aggregated_output"] == "Paris"
    assert items["mcp_tool_call"]["result"]["content"][0]["text"] == "17 degrees in Paris"
    assert items["agent_message"]["text"] == ANSWER
    assert_each_prompt_went_on_from_the_last(server, ["Paris<|end|>", "17 degrees in Paris", "Thanks."])
    usage = events[-1]["usage"]
    assert usage["cached_input_tokens"] > 0.66 * usage["input_tokens"]  # Two of its three prompts were known.
    assert "ran out of room" in ask(TOO_LONG, status=1)[-1]["error"]["message"]


def test_claude_code(programs, server, run, tmp_path):
    claude = installed(programs, "claude_agent_sdk/_bundled/claude")
    (tmp_path / "city.txt").write_text("Paris")
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": "m"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT)}
    ask = partial(run, claude, "--print", "--output-format", "json", **variables)
    with answering(server, THINKING + calling("Read", file_path="city.txt"), ANSWER):
        [result] = ask("Weather?")
        ask("--continue", "Thanks.")
    assert result["modelUsage"]["m"]["contextWindow"] == CONTEXT
    assert (result["result"], result["is_error"], result["num_turns"]) == (ANSWER, False, 2)
    assert_each_prompt_went_on_from_the_last(server, ["Paris", "Thanks."])
    assert result["usage"]["cache_read_input_tokens"] > 0.98 * result["usage"]["input_tokens"]
    assert ask(TOO_LONG, status=1)[0]["terminal_reason"] == "prompt_too_long"


def assert_each_prompt_went_on_from_the_last(server, results):
    """Each of the latest prompts adds one of these `results` to the one before it."""
    prompts = list(map(ast.literal_eval, re.findall(r"prompt: (.*)", server.log)[-len(results) - 1 :]))
    for (last, prompt), result in zip(pairwise(prompts), results, strict=True):
        assert prompt.startswith(last) and result in prompt.removeprefix(last)
