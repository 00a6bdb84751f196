"""Real clusters whose workers run a GPU's whole step on the emulator: graphs, the sampler, and steps that overlap."""

import pytest

from tests.cluster.harness import TINY, Server, assert_conforms, prompt, varied_requests
from tests.gpu.model_contract import SIZES, assert_sound

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("ranks", [1, 2])
def test_answers_are_the_references_and_survive_a_kill(ranks):
    runner, flags = "tests.emulation.runner:EmulatedGpuRunner", {"max_num_seqs": 8, "num_gpu_blocks_override": 100}
    with Server(TINY, runner=runner, tensor_parallel_size=ranks, **flags, **SIZES | {"max_model_len": 1024}) as server:
        assert_conforms(server.url, TINY.name)
        assert "planned before its tokens were known" in server.log and "replayed a graph" in server.log
        sampled = [(prompt(90, seed), {"max_tokens": 30, "temperature": 1, "seed": seed}) for seed in range(2)]
        for requests in (sampled, varied_requests(4, max_tokens=30)):
            with server.gate(110) as held:
                answers = server.ask_all(requests)
                held()
                server.kill("mixed-0.0")
                answers = answers()
            for (tokens, _), answer in zip(requests, answers, strict=True):
                assert_sound(server, tokens, answer, 30)
        server.wait_idle()
