"""Others' clients and tools, unchanged. They run in the virtual environment that PADDOCK_TEST_CLIENTS names:

pip install openai langchain-openai litellm "lm-eval[api]" transformers schemathesis
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import hf_hub_download

from tests.chats import SCHEMAS, TAGGED_TEMPLATE, json_schema
from tests.cluster.harness import HTTP, Server

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
FACTS = [
    ("The capital of France is", "Paris", "Tokyo"),
    ("The capital of Japan is", "Tokyo", "Paris"),
    ("The opposite of hot is", "cold", "seven"),
    ("A week has seven", "days", "bananas"),
]


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, max_model_len=2048, num_gpu_blocks_override=128, spares=False) as each:
        yield each


@pytest.fixture
def run(programs, tmp_path):
    def run(program, *words):
        command = [programs / program, *words]
        subprocess.run(command, cwd=tmp_path, env=os.environ | OFFLINE, check=True, timeout=800)

    return run


@pytest.mark.parametrize("client", ["openai", "langchain", "litellm"])
def test_client(run, server, client):
    run("python", Path(__file__).with_name(f"with_{client}.py"), server.url)


def test_a_real_models_answers_fit_their_schemas(server):
    def ask(schema):
        body = {"messages": [{"role": "user", "content": "Give an example."}], "response_format": json_schema(schema)}
        bodies = (body | {"seed": seed, "temperature": 1, "max_tokens": 48} for seed in range(5))
        return [HTTP.post(f"{server.url}/v1/chat/completions", json=each).json()["choices"][0] for each in bodies]

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        answers = [(s, each) for s, five in zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True) for each in five]
    stopped = [(schema, each["message"]["content"]) for schema, each in answers if each["finish_reason"] == "stop"]
    for schema, content in stopped:
        jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())
    print(f"{len(stopped)} of {len(answers)} stopped")
    assert len(stopped) > 0.8 * len(answers)


def test_lm_eval(run, server, tmp_path):
    rows = [{"start": start, "choices": choices, "label": 0} for start, *choices in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
    settings = f"model=m,base_url={server.url}/v1/completions,tokenizer={tokenizer}"
    words = ["--model", "local-completions", "--model_args", settings, "--tasks", "facts", "--include_path", "."]
    run("lm_eval", *words, "--batch_size", "4", "--output_path", "results")
    [results] = tmp_path.glob("results/*/results*.json")
    assert json.loads(results.read_bytes())["results"]["facts"]["acc,none"] == 1


def test_schemathesis(run, tmp_path):
    """A request may fit the document and still not suit the model, so a refusal of such a request is no fault."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    refusals = [400, 401, 403, 404, 405, 413, 429]  # Its own list lacks 413, which a list of too many messages gets.
    (tmp_path / "schemathesis.toml").write_text(f"checks.negative_data_rejection.expected-statuses = {refusals}")
    runner = "tests.cluster.scripted:ScriptedRunner"
    with Server(runner=runner, chat_template=TAGGED_TEMPLATE, max_model_len=96) as server:
        words = ["run", f"{server.url}/openapi.json", "--checks", f"{checks},negative_data_rejection", "--seed", "1"]
        words += ["--request-timeout", "120", "--max-examples", "30"]
        run("schemathesis", *words, "--exclude-path-regex", "/(stop|scale|restart)$")
        run("schemathesis", *words[:-1], "5", "--include-path", "/v1/cluster/restart")
        run("schemathesis", *words, "--include-path", "/v1/cluster/scale", "--mode", "negative")  # or it would scale
        run("schemathesis", *words[:-1], "1", "--include-path", "/v1/cluster/stop", "--phases", "fuzzing")
        assert server.wait_exit() == 0 and "Traceback" not in server.log
