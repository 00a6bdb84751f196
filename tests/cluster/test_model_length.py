"""A cluster whose pools are too small for the model's context."""

from tests.cluster.harness import HASH_RUNNER, HTTP, Server, prompt


def test_the_api_follows_a_length_that_was_lowered_to_fit():
    with Server(runner=HASH_RUNNER, spares=False, block_size=16, num_gpu_blocks_override=10) as server:
        assert "chose --max-model-len 160: one request of 4096 tokens needs 256 blocks" in server.log
        assert HTTP.get(f"{server.url}/v1/models").json()["data"][0]["max_model_len"] == 160
        assert len(server.ask(prompt(100), max_tokens=60).token_ids) == 60
        body = {"model": "m", "prompt": prompt(100), "max_tokens": 61}
        refused = HTTP.post(f"{server.url}/v1/completions", json=body)
        assert refused.status_code == 400 and "maximum context length is 160 tokens" in refused.text
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
        assert HTTP.post(f"{server.url}/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == 160
