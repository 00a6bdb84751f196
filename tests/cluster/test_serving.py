"""Right answers, the same however they were batched or cached."""

import json
import os
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from launcher import Cluster
from tests.cluster.harness import (
    DATA,
    GATED_PADDLE_RUNNER,
    HASH_RUNNER,
    HTTP,
    ROOT,
    TINY,
    Server,
    assert_conforms,
    children,
    is_alive,
    prompt,
    varied_requests,
    wait_for,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


# Every model at every size and on every op set is checked in tests/unit. These add the processes around the runner.
@pytest.mark.parametrize(
    ("model", "ranks", "kernels"),
    [("tiny-qwen2", 1, None), ("tiny-qwen3", 2, "paddle"), ("tiny-ernie4_5", 3, None)],
)
def test_tiny_models_give_the_reference_answers(model, ranks, kernels):
    env = {"PADDOCK_KERNELS": kernels} if kernels else {}
    with Server(DATA / "models" / model, tensor_parallel_size=ranks, spares=False, env=env) as server:
        assert_conforms(server.url, model)


def test_the_openai_client_streams_from_a_real_model_on_two_replicas():
    with Server(SMOLLM2, data_parallel_size=2, spares=False) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=20, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert_conforms(server.url, "smollm2-135m")
        maps = [Path(f"/proc/{worker['pid']}/maps").read_text() for worker in server.status()["workers"]]
        weights = [{line.split()[4] for line in each.splitlines() if "paddock-weights" in line} for each in maps]
        assert weights[0] == weights[1] and len(weights[0]) == 1, "both workers map one copy of the weights"
    with Server(SMOLLM2, spares=False, env={"HF_ENDPOINT": server.url}) as offline:  # Nothing listens there now.
        assert len(offline.ask("Hello", max_tokens=2).token_ids) == 2


def test_answers_are_equal_alone_batched_cached_and_preempted():
    requests = varied_requests(32, max_tokens=40)

    def salted(salt):
        return [(each, fields | {"cache_salt": salt}) for each, fields in requests]

    with Server(spares=False, block_size=16) as server:
        alone = [server.ask(each, **fields) for each, fields in salted("a")]
        assert server.ask_all(salted("b"))() == alone
        cached = server.ask_all(salted("a"))()
        assert cached == alone
        assert {answer.cached_tokens for answer in cached} == {96}
    with Server(spares=False, block_size=16, num_gpu_blocks_override=24, max_model_len=160) as server:
        assert server.ask_all(requests)() == alone
        before = server.total("computed_prompt_tokens")
        assert server.ask_all(salted("c")[1::4])() == alone[1::4]  # sampled, and with one choice each
        once = sum(len(each) for each, _ in requests[1::4])
        assert server.total("computed_prompt_tokens") - before > once, "some were preempted"
        server.wait_idle()


def test_256_requests_run_at_once():
    prompts = [prompt(5 + seed % 9, seed) for seed in range(256)]
    with Server(runner=GATED_PADDLE_RUNNER, max_num_seqs=256, spares=False) as server:
        with server.gate() as held:
            answers = server.ask_all([(each, {"max_tokens": 12}) for each in prompts])
            held()
            wait_for(lambda: server.total("running") == 256, "all to be placed")
        together = answers()
        assert json.loads((server.control / "widest_step").read_text()) == 256
        assert together == [server.ask(each, max_tokens=12) for each in prompts]


def test_requests_that_each_need_the_whole_pool_finish():
    with Server(runner=HASH_RUNNER, num_gpu_blocks_override=4, max_model_len=256, spares=False) as server:
        requests = [(prompt(length, length), {"max_tokens": 256 - length}) for length in (1, 64, 128, 192, 192, 255)]
        assert server.ask_all(requests)() == [server.ask(each, **fields) for each, fields in requests]
        server.wait_idle()


def test_a_shared_prefix_is_computed_once_and_draws_its_requests():
    with Server(runner=HASH_RUNNER, data_parallel_size=2, spares=False) as server:
        for seed in range(4):
            server.ask(prompt(256) + prompt(10, seed + 1))
        assert sorted(worker["computed_prompt_tokens"] for worker in server.status()["workers"]) == [0, 256 + 40]
        server.ask_all(varied_requests(16))()
        assert all(worker["generated_tokens"] for worker in server.status()["workers"])
    with Server(runner=HASH_RUNNER, spares=False) as server:
        server.ask_all([(prompt(1024) + prompt(10, seed + 1), {}) for seed in range(8)])()
        assert server.total("computed_prompt_tokens") == 1024 + 80


def test_without_prefix_caching_nothing_is_kept():
    with Server(runner=HASH_RUNNER, enable_prefix_caching=False, spares=False) as server:
        assert [server.ask(prompt(200)).cached_tokens for _ in range(2)] == [0, 0]
        server.wait_idle()
        assert server.pools()[0]["cached_blocks"] == 0


def test_the_port_opens_before_the_model_has_loaded():
    server = Server(runner=HASH_RUNNER, wait=False)
    server.set("gate", {"place": "load", "position": 0, "rank": 0, "manner": "patient"})
    with server:
        wait_for((server.control / "held").is_symlink, "a worker to load")
        (listening,) = psutil.Process(server.process.pid).net_connections()
        server.url = f"http://127.0.0.1:{listening.laddr.port}"
        assert HTTP.get(f"{server.url}/ping").status_code == 200
        health = HTTP.get(f"{server.url}/health")
        assert health.status_code == 503 and "starting" in health.text
        assert server.status()["state"] == "starting"


def test_two_clusters_share_a_host_whatever_tmpdir_is(tmp_path):
    env = {"TMPDIR": str(tmp_path / ("long and absent " * 12))}
    with (
        Server(runner=HASH_RUNNER, env=env, log_dir=tmp_path, spares=False) as first,
        Server(runner=HASH_RUNNER, env=env, spares=False) as second,
    ):
        assert first.ask(prompt(20)) == second.ask(prompt(20))
        titles = [" ".join(psutil.Process(first.child(name)["pid"]).cmdline()) for name in ("mixed-0.0", "cache-mixed")]
        assert [title.strip() for title in titles] == [
            "paddock: worker mixed-0.0 on cpu:0",
            "paddock: cache manager mixed",
        ]
        stages = [line.split()[4] for line in (tmp_path / "paddock.log").read_text().splitlines() if "/5]" in line]
        assert stages == ["download:", "load:", "profile:", "pool:", "ready:"]


def test_the_example_runner_serves_without_paddle(tmp_path):
    (tmp_path / "paddle.py").write_text("raise ImportError('there is no Paddle here')")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    with Server(runner="echo_runner:EchoRunner", cwd=ROOT / "examples", env=env, spares=False) as server:
        assert server.ask([11, 12, 13, 11], max_tokens=100).token_ids == ([12, 13, 11] * 34)[:100]


def test_the_cluster_class():
    with Cluster(TINY, data_parallel_size=2, api_key="secret", spares=False) as cluster:
        assert cluster.generate("Hello", max_tokens=8, seed=1) == cluster.generate("Hello", max_tokens=8, seed=1)
        assert cluster.chat("Hello", max_tokens=8, temperature=0)
        with pytest.raises(RuntimeError, match="maximum context length"):
            cluster.generate([11] * 5000)
        status, url = cluster.status(), cluster.url
        assert len(status["workers"]) == 2
    assert not any(is_alive(each["pid"]) for each in [status["launcher"], *children(status)])
    with pytest.raises(httpx.ConnectError):
        HTTP.get(f"{url}/ping")
    with pytest.raises(RuntimeError, match="did you mean 'max_num_seqs'"), Cluster(TINY, max_num_seq=2):
        pass
