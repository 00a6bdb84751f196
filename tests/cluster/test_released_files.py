"""What users stored with release 0.2.0 still opens, and its blocks are still found under the same keys."""

import shutil

import pytest

from tests.cluster.harness import DATA, Server, prompt
from tests.pictures import chat, question

RELEASE = DATA / "release-0.2.0"


def ask_in_text(server):
    return server.ask(prompt(40), max_tokens=2)


def ask_about_an_image(server):
    return chat(server, question((DATA / "images/gate.png").read_bytes(), "OCR:"), max_tokens=2)


@pytest.mark.parametrize(
    ("model", "ask", "stored_tokens", "answer"),
    [("tiny-llama", ask_in_text, 32, [59, 82]), ("tiny-paddleocr_vl", ask_about_an_image, 64, [192, 342])],
)
def test_a_released_config_file_and_store_serve_the_first_request(tmp_path, model, ask, stored_tokens, answer):
    store = shutil.copytree(RELEASE / model, tmp_path / "store")
    with Server(DATA / "models" / model, config=RELEASE / "paddock.yaml", kvcache_storage_url=store) as server:
        reply = ask(server)
    assert (reply.cached_tokens, reply.token_ids) == (stored_tokens, answer)
