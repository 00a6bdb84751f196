"""The report on another server's command line or config file."""

import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.migration.peers import RULES, SHORT_FLAGS
from launcher.cli.migration.report import migration_report
from launcher.settings.config import Config, flag

OWN = {"--config": True, "--dry-run": False, "-i": True}


def report(line):
    return migration_report("serve", shlex.split(line), OWN)


def read(line):
    """Each setting's verdict, and the new command's words, which must need no further report."""
    _, table, *_, command = report(line).split("\n\n")
    words = command.removeprefix("  paddock serve ")
    assert report(words) is None
    return dict(re.split("  +", row)[:2] for row in table.splitlines()[1:]), words


def test_a_command_line_of_vllm():
    verdicts, words = read(
        "--trust-remote-code org/name -tp 2 --max_model_len 32K --served-model-name a b --dtype float32 -q awq "
        "--lora-modules a=b c=d -O3 --enforce-eager --port=80 --speculative-config.method ngram --frob 3 "
        "--no-enable-prefix-caching --no-enable-lora --allowed-media-domains a.com b.com --dry-run"
    )
    expected = {
        "the same": "MODEL --served-model-name --port --no-enable-prefix-caching",
        "renamed": "-tp --max_model_len --enforce-eager --speculative-config --allowed-media-domains",
        "safe to drop": "--trust-remote-code -q -O --no-enable-lora",
        "not supported": "--dtype --lora-modules --frob",
    }
    assert verdicts == {name: verdict for verdict, names in expected.items() for name in names.split()}
    assert words == (
        "org/name --tensor-parallel-size 2 --max-model-len 32768 --served-model-name a --served-model-name b "
        """--no-use-cudagraph --port 80 --speculative-config '{"method": "ngram"}' --no-enable-prefix-caching """
        "--allowed-media-domains a.com,b.com --dry-run"
    )


def test_a_file_of_fastdeploy_is_judged_with_the_flags_which_win(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "max_model_len: 100\nmax_num_seqs: 1024\nkv_cache_ratio: 0.75\nenable_expert_parallel: False\n"
        "graph_optimization_config:\n  use_cudagraph: false\n"
    )
    verdicts, words = read(f"--model org/name --config {tmp_path}/c.yaml --max-model-len 200")
    assert verdicts == {
        "max_model_len": "the same",
        "--max-model-len": "the same",
        "graph_optimization_config": "renamed",
        "--model": "renamed",
        "kv_cache_ratio": "safe to drop",
        "enable_expert_parallel": "safe to drop",
        "max_num_seqs": "not supported",
    }
    assert words == "org/name --no-use-cudagraph --max-model-len 200"


def test_a_flag_turns_off_what_the_file_turns_on(tmp_path):
    (tmp_path / "c.yaml").write_text("enforce-eager: true\n")
    verdicts, words = read(f"m --config {tmp_path}/c.yaml --no-enforce-eager")
    assert (verdicts["enforce_eager"], words) == ("safe to drop", "m")


def test_only_the_last_config_file_counts(tmp_path):
    (tmp_path / "old.yaml").write_text("enforce-eager: true\n")
    (tmp_path / "new.yaml").write_text("port: 1\n")
    assert report(f"m --config {tmp_path}/old.yaml --config {tmp_path}/new.yaml") is None


def test_no_word_is_left_out_in_silence():
    verdicts, words = read("first stray --model second --dry-run astray")
    assert verdicts == {"MODEL": "the same", "--model": "renamed", "stray": "not supported", "astray": "not supported"}
    assert words == "second --dry-run"


def test_a_batch_for_a_running_cluster_is_given_no_model():
    assert migration_report("run-batch", ["-i", "in", "--dtype", "auto"], OWN).endswith("paddock run-batch -i in")


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [
        ("--dtype auto", "safe to drop"),
        ("--kv-cache-dtype fp8", "not supported"),
        ("-pp 1", "safe to drop"),
        ("-pp 2", "not supported"),
        ("-tp 0", "not supported"),
        ("--runner generate", "safe to drop"),
        ("--runner pooling", "not supported"),
        ("--runner a.b:C", "the same"),
        ("--tool-call-parser granite", "the same"),
        ("--tool-call-parser hermes", "the same"),
        ("--tool-call-parser llama3_json", "the same"),
        ("--tool-call-parser mistral", "the same"),
        ("--api-server-count 4", "the same"),
        ("""--allowed-origins '["https://a.example", "https://b.example"]'""", "the same"),
        ("--workers 4", "renamed"),
        ("--tool-call-parser absent", "not supported"),
        ("--distributed-executor-backend ray", "renamed"),
        ("--max-model-len -1", "safe to drop"),
        ("--limit-mm-per-prompt image=4,video=0", "safe to drop"),
        ("--limit-mm-per-prompt image=100", "not supported"),
        ("""--limit-mm-per-prompt '{"image": 1, "video": 1}'""", "not supported"),
        ("--reasoning-parser qwen3", "safe to drop"),
        ("--reasoning-parser mistral", "not supported"),
        ("""--speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""", "renamed"),
        ("""--speculative-config '{"method": "mtp"}'""", "not supported"),
        ("--chat-template", "not supported"),
    ],
)
def test_a_verdict_follows_the_value(setting, verdict):
    assert read(f"m --enforce-eager {setting}")[0][setting.split()[0]] == verdict


@pytest.mark.parametrize(
    "line",
    [
        "m --port 0 --spares --no-spares --config=absent.yaml -ifile",
        "--port 0 name --block-size 32",
        "--api-key --dtype --no-spares -- m",
        "m --max-num-seq 4",
        "m --max-num-seqs 513",
    ],
)
def test_paddocks_own_line_and_a_single_slip_get_no_report(line):
    assert report(line) is None


@pytest.mark.parametrize(
    "words",
    [
        "--api-key hush1 a/hush2",
        "m --api-key=hush1 hush2 --api_key -hush3",
        "m --hf-token hush1 --unknown=hush2 --kvcache-storage-url redis://:hush3@host",
    ],
)
def test_no_secret_is_shown(words):
    assert "hush" not in report(f"{words} --enforce-eager")


def test_each_row_gives_a_report_and_each_field_is_the_same_without_one():
    for name in RULES:
        assert name in Config.model_fields or report(f"m {flag(name)} 2")
    assert set(SHORT_FLAGS.values()) <= RULES.keys() | Config.model_fields.keys()
    assert read("m --enforce-eager --hang-timeout 5")[0]["--hang-timeout"] == "the same"


def test_the_manual_shows_a_real_report():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    line, shown = re.search(r"\$ paddock serve (.*?)\npaddock: (.*?)\n```", page, re.DOTALL).groups()
    assert report(line) == shown
