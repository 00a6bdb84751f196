"""Experts, windows and quantized weights through every place that keeps or moves KV, in real clusters."""

import shutil

import pytest

from tests.cluster.harness import DATA, Answer, Server, assert_conforms, in_background, paddock, prompt, wait_for
from tests.hosts.network import TOKEN, Joined, Machine, join_port
from tests.unit.runner_harness import EXPERT_MODELS, LONG_CONTEXT_MODELS, PUBLISHED_MODELS
from tests.unit.tensor_files import ending_in, with_tensor

MODELS = DATA / "models"
HERE = Machine("127.0.0.1", "::1", [])
PROMPT, WHOLE_BLOCKS, CACHED = prompt(300), 4, 256
QUICK = ("tiny-ernie4_5_moe", "wint4")
OTHERS = [(name, None) for name in EXPERT_MODELS + LONG_CONTEXT_MODELS + PUBLISHED_MODELS] + [("tiny-gemma3", "wint8")]
each_model = pytest.mark.parametrize(
    ("model", "quantization"), [QUICK, *(pytest.param(*each, marks=pytest.mark.heavy) for each in OTHERS)]
)


@pytest.fixture(autouse=True)
def private_weight_hashes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def serve(model, quantization, store=None, **settings):
    stored = {"kvcache_storage_backend": "file", "kvcache_storage_url": store} if store else {}
    return Server(MODELS / model, quantization=quantization, spares=False, **stored, **settings)


def ask(server, *, cached, **fields):
    answer = server.ask(PROMPT, temperature=1.0, seed=3, **fields)
    assert answer.cached_tokens == cached
    return answer


@each_model
def test_the_hand_off_between_unequal_ranks_and_the_prefix_cache(model, quantization):
    with serve(model, quantization, prefill=1, decode=1, prefill_tp=2, min_remote_prefill_tokens=0) as server:
        computed = ask(server, cached=0)
        assert ask(server, cached=CACHED) == computed
        assert server.total("computed_prompt_tokens", "decode") == 0
        if not quantization:
            assert_conforms(server.url, model)


@each_model
def test_the_host_pool_and_a_kill(model, quantization):
    with serve(model, quantization, num_gpu_blocks_override=16, max_model_len=1024, num_cpu_blocks=64) as server:
        computed, growing = ask(server, cached=0, max_tokens=700), Answer()
        server.ask(prompt(1000, seed=1))  # fills the device pool
        again = in_background(ask, server, cached=CACHED, max_tokens=700, into=growing)
        wait_for(lambda: growing.choices, "the answer to begin")
        server.kill("mixed-0.0")
        assert again.result() == computed


@pytest.mark.heavy
@each_model
def test_the_store(tmp_path, model, quantization):
    with serve(model, quantization, tmp_path / "store") as server:
        computed = ask(server, cached=0)
        wait_for(lambda: len(list(tmp_path.glob("store/*.block"))) >= WHOLE_BLOCKS, "the writes")
    with serve(model, quantization, tmp_path / "store") as server:
        assert ask(server, cached=CACHED) == computed


@pytest.mark.heavy
def test_blocks_of_differently_quantized_weights_never_meet(tmp_path):
    for count, quantization in enumerate([None, "wint8", "wint4"], 1):
        with serve("tiny-mixtral", quantization, tmp_path / "store") as server:
            ask(server, cached=0, max_tokens=1)
            wait_for(lambda count=count: len(list(tmp_path.glob("store/*.block"))) == count * WHOLE_BLOCKS, "writes")


@pytest.mark.heavy
def test_a_host_joins_only_with_the_clusters_quantization(tmp_path):
    other = shutil.copytree(MODELS / "tiny-qwen3", tmp_path / "model")
    (other / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    with serve("tiny-qwen3", "wint4", env=TOKEN, listen="127.0.0.1:0") as server:
        launcher = f"localhost:{join_port(server)}"
        with Joined(HERE, server, launcher, model=other) as agent:
            assert agent.wait_exit() == 2 and "quantized already" in agent.log
        with Joined(HERE, server, launcher):  # It has no such flag, and takes the cluster's.
            wait_for(lambda: len(server.status()["hosts"]) == 2, "the host to join")


def test_a_refusal_within_a_workers_load_is_the_last_line(tmp_path):
    name = "model.layers.1.mlp.down_proj.scales"
    folder = with_tensor(MODELS / "tiny-gptq", tmp_path / "model", name, ending_in(b"\xff\xff"))
    result = paddock("serve", folder, "--port=0", "--no-spares")
    assert result.returncode == 1
    assert f"The tensor {name} has values that are not finite" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
