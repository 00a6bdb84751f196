"""What the tests of the vision models ask of a cluster, on any device."""

import json
from functools import partial

from tests.cluster.harness import DATA, in_background, varied_requests
from tests.pictures import chat, noise, question, saved

SETTINGS = {"block_size": 16, "max_model_len": 320, "max_num_batched_tokens": 48, "max_num_seqs": 12, "spares": False}


def assert_conforms(server, reference_name="tiny-paddleocr_vl"):
    """Returns the answers. A near tie may flip, and ends a case."""
    answers, errors = [], []
    for case in json.loads((DATA / f"{reference_name}.json").read_bytes())["cases"]:
        parts = [part.get("text") or (DATA / part["file"]).read_bytes() for part in case["messages"][0]["content"]]
        answers.append(answer := chat(server, question(*parts), max_tokens=len(case["token_ids"])))
        assert answer.prompt_token_ids == case["prompt_token_ids"], case["name"]
        for token, logprob, wanted, top in zip(
            answer.token_ids, answer.logprobs, case["token_ids"], map(dict, case["top5"]), strict=True
        ):
            assert token in top and top[wanted] - top[token] <= 0.25, case["name"]
            errors.append(abs(logprob - top[token]))
            if token != wanted:
                break
    assert max(errors) <= 0.25 and sum(errors) / len(errors) <= 0.06
    return answers


def ask_mixed(server):
    pages = [saved(noise(*size, seed)) for seed, size in enumerate([(224, 112), (224, 112), (84, 252)])]
    calls = [partial(server.ask, prompt, **fields) for prompt, fields in varied_requests(3, 30, 50)]
    for index in range(8):
        parts = [pages[index % 3], f"Question {index}", *pages[: index // 4]]
        calls.append(partial(chat, server, question(*parts), max_tokens=50, temperature=index % 2, seed=index))
    return [future.result(240) for future in [in_background(call) for call in calls]]
