import json
import shlex
import socket

import pytest

from tests.cluster.harness import TINY, paddock


def assert_refused(result, *words):
    sentence = result.stderr.splitlines()[-1]
    assert result.returncode == 2
    assert all(word in sentence for word in words), sentence
    assert "Traceback" not in result.stderr and "load:" not in result.stderr.replace("download:", "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-num-seq=4"], ["No such option", "--max-num-seqs"]),
        (["--max-num-seqs=513"], ["--max-num-seqs", "512"]),
        (["--tensor-parallel-size=9"], ["9"]),
        (["--data-parallel-size=3", "--device-ids=0,1"], ["needs 3 devices"]),
        (["--prefill=1"], ["--decode"]),
        (["--max-model-len=5000"], ["5000", "4096"]),
        (["--num-gpu-blocks-override=3", "--max-model-len=256"], ["needs 4 blocks", "has 3"]),
        (["--swap-space=1000000"], ["of memory is free", "--swap-space"]),
        (["--kvcache-storage-backend=floppy"], ["floppy"]),
        (["--chat-template=absent.jinja", "--dry-run"], ["absent.jinja"]),
        (["--device=gpu"], ["--device cpu"]),
    ],
)
def test_a_bad_configuration_is_refused_before_any_weights_load(flags, words):
    assert_refused(paddock("serve", TINY, "--port=0", *flags), *words)


def test_another_servers_flags_get_one_report_and_a_command_that_works():
    result = paddock("serve", "--model", TINY, "--trust-remote-code", "--max_model_len=1k", "--dry-run", "--json")
    assert result.returncode == 2 and "--trust-remote-code  safe to drop" in result.stderr
    plan = json.loads(paddock(*shlex.split(result.stderr.splitlines()[-1])[1:]).stdout)
    assert plan["config"]["max_model_len"] == 1000


def test_a_busy_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert_refused(paddock("serve", TINY, f"--port={busy.getsockname()[1]}"), "in use", "--port")


def test_a_missing_model_is_refused(tmp_path):
    assert_refused(paddock("serve", tmp_path / "absent", "--port=0"), "no model folder")
    assert_refused(paddock("serve", tmp_path, "--port=0"), "no config.json")
    assert_refused(paddock("serve", "no/such-model", "--port=0", env={"HF_HUB_OFFLINE": "1"}), "no/such-model")
    assert_refused(paddock("serve", "baidu/ERNIE-4.5-0.3B-Paddle", "--port=0"), "baidu/ERNIE-4.5-0.3B-PT")


def test_the_plan_shows_flags_over_the_file_over_defaults(tmp_path):
    file = tmp_path / "paddock.yaml"
    file.write_text(f"model: {TINY}\nmax-num-seqs: 8\nblock_size: 32\nprefill: 1\ndecode: 2\n")
    result = paddock(
        "serve", "--config", file, "--max-num-seqs=512", "--dry-run", "--json", env={"PADDOCK_API_KEY": "s3"}
    )
    plan = json.loads(result.stdout)
    wanted = {"max_num_seqs": 512, "block_size": 32, "max_model_len": 4096, "device": "cpu", "api_key": "***"}
    wanted["served_model_name"] = str(TINY)
    assert {name: plan["config"][name] for name in wanted} == wanted
    assert [each["device_pools"] for each in plan["cache_managers"]] == [["cpu:0"], ["cpu:1", "cpu:2"]]
    assert "decode-1.0" in paddock("serve", "--config", file, "--dry-run").stdout
    file.write_text("max_num_sqs: 8\n")
    assert_refused(paddock("serve", TINY, "--config", file), "max_num_sqs", "max_num_seqs")


def test_no_repeated_flag_is_dropped_in_silence():
    names = ["--served-model-name=a", "--served-model-name", "b", "--api-key=first-key", "--api-key=second-key"]
    others = ["--block-size=16", "--block-size", "32", "--spares", "--no-spares"]
    result = paddock("serve", TINY, *names, *others, "--dry-run", "--json")
    wanted = {"served_model_name": ["a", "b"], "api_key": "***", "block_size": 32, "spares": False}
    assert {name: json.loads(result.stdout)["config"][name] for name in wanted} == wanted
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["--block-size", "--spares/--no-spares"]
    assert "--timeout was given 2 times" in paddock("bench", "--timeout=1", "--timeout=0").stderr


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        (["--api-key", "old", "sk-secret"], "--api-key"),
        ([TINY, "--api-key=old", "sk/secret"], "--api-key"),
        (["--served-model-name", "a", TINY, "--api-key", "old", "sk-secret"], "--api-key"),
        (["--served-model-name", "a", "b"], "--served-model-name"),
    ],
)
def test_a_second_value_after_one_flag_is_refused_and_not_shown(tmp_path, words, flag):
    (file := tmp_path / "paddock.yaml").write_text(f"model: {TINY}\n")
    result = paddock("serve", "--config", file, *words, "--dry-run", env={"HF_HUB_OFFLINE": "1"})
    assert_refused(result, f"repeat the flag: {flag} A {flag} B")
    assert "secret" not in result.stdout + result.stderr


def test_the_model_may_follow_a_key():
    assert paddock("serve", "--api-key", "key", TINY, "--dry-run").returncode == 0
    from_hub = paddock("serve", "--api-key", "key", "no-such-model", "--dry-run", env={"HF_HUB_OFFLINE": "1"})
    assert_refused(from_hub, "no-such-model", "HF_HUB_OFFLINE")


@pytest.mark.parametrize("command", ["status", "stop", "restart", "scale"])
def test_with_no_cluster_a_command_says_so_in_one_line(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = paddock(command, "--url", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "No Paddock cluster" in result.stderr
