"""Images through the cache's tiers, two ranks, and faults."""

import json

import pytest
from PIL import Image

from tests.cluster.harness import DATA, HTTP, RequestFailed, Server, in_background, wait_for
from tests.cluster.picture_runner import POISON
from tests.pictures import chat, data_url, noise, question, saved

BLOCK = 16
PREFACE = "Read this page with care, from its first line to its last, and tell me all that it says:"


def page(seed):
    return saved(noise(224, 224, seed))  # 64 tokens


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        DATA / "models/tiny-paddleocr_vl",
        runner="tests.cluster.picture_runner:PictureRunner",
        tensor_parallel_size=2,
        block_size=BLOCK,
        max_num_batched_tokens=24,
        max_model_len=320,
        num_gpu_blocks_override=20,
        num_cpu_blocks=64,
        kvcache_storage_backend="file",
        kvcache_storage_url=(store := tmp_path_factory.mktemp("store")),
        spares=False,
        env={"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))},
    ) as server:
        server.set("encodings", 0)
        server.store = store
        yield server


def encodings(server):
    return json.loads((server.control / "encodings").read_text())


def ask(server, *parts, encodes, **fields):
    before = encodings(server)
    answer = chat(server, question(*parts), **fields)
    assert encodings(server) - before == encodes
    return answer


def test_images_of_one_size_share_only_the_text_before_them(server):
    first = ask(server, PREFACE, page(1), "What is it?", encodes=1)  # once, over three or four steps
    other = ask(server, PREFACE, page(2), "What is it?", encodes=1)
    assert first.prompt_token_ids == other.prompt_token_ids and first != other
    assert other.cached_tokens == first.prompt_token_ids.index(4) // BLOCK * BLOCK > 0


def test_a_second_question_encodes_nothing_and_is_right(server):
    first = ask(server, page(3), page(4), "What are they?", encodes=2)
    second = ask(server, page(3), page(4), "Are they alike?", encodes=0)
    assert first.prompt_token_ids[second.cached_tokens] == 4, "the hit should end inside the image"
    assert second == ask(server, page(3), page(4), "Are they alike?", encodes=2, cache_salt="cold")


def test_an_images_blocks_come_back_from_the_host_pool_and_the_store(server):
    def hits(tier):
        return next(each["hit_tokens"] for each in server.status()["tiers"] if each["tier"] == tier)

    server.wait_idle()
    stored = len(list(server.store.glob("*.block")))
    computed = ask(server, page(5), PREFACE, encodes=1)
    whole_blocks = (len(computed.prompt_token_ids) - 1) // BLOCK * BLOCK
    server.ask(list(range(10, 300)))  # fills the device pool
    again = ask(server, page(5), PREFACE, encodes=0)
    assert (again, again.cached_tokens) == (computed, whole_blocks)
    wait_for(lambda: hits("host") >= 64, "hits in the host pool")

    wait_for(
        lambda: len(list(server.store.glob("*.block"))) >= stored + (whole_blocks + 288) // BLOCK, "the store's writes"
    )
    server.kill(name := server.status()["cache_managers"][0]["name"])
    server.wait_restarts(name, 1)
    wait_for(lambda: server.status()["cache_managers"][0]["store"]["state"] == "up", "the store")
    again = ask(server, page(5), PREFACE, encodes=0)
    assert (again, again.cached_tokens) == (computed, whole_blocks)
    assert ask(server, page(6), PREFACE, encodes=1).cached_tokens == 0


def test_a_request_resumes_in_the_middle_of_an_image(server):
    sampled = {"temperature": 1.0, "seed": 5}
    twin = ask(server, page(7), page(8), "Go on.", encodes=2, **sampled)
    with server.gate(position=120) as held:  # The second image has positions from about 73 to 137.
        answer = in_background(chat, server, question(page(7), page(8), "Go on."), cache_salt="cold", **sampled)
        held()
        before = encodings(server)
        server.kill("mixed-0.0")
    assert answer.result(120) == twin
    assert encodings(server) - before == 1


def test_a_picture_that_crashes_the_encoder_fails_alone(server):
    wanted = chat(server, question(page(9), "And this?"), max_tokens=100)
    with server.gate() as held:
        innocent = in_background(chat, server, question(page(9), "And this?"), max_tokens=100, cache_salt="cold")
        held()
        guilty = in_background(chat, server, question(saved(Image.new("RGB", (56, 56), POISON))))
        wait_for(lambda: server.child("mixed-0.0")["running"] == 2, "both to be placed")
    with pytest.raises(RequestFailed, match="crashes every worker"):
        guilty.result(240)
    assert innocent.result(120) == wanted
    server.wait_idle()


def test_bad_input_gets_a_400_and_harms_no_worker(server):
    workers = [worker["pid"] for worker in server.status()["workers"]]
    for parts, cause in [
        ((page(0)[:500],), r"messages\[0\].content\[0\].image_url.*cut short"),
        ((page(0), "<|IMAGE_PLACEHOLDER|>"), "image token"),
        ((page(0),) * 5, "maximum context length"),
        ((saved(noise(1, 1)),) * 33, "at most 32 images"),
    ]:
        with pytest.raises(RequestFailed, match=f"^400 .*{cause}"):
            chat(server, question(*parts))
    assert chat(server, question("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")).token_ids
    assert server.ask([3, 4, 4, 5]).token_ids
    assert [worker["pid"] for worker in server.status()["workers"]] == workers


def test_only_images_may_make_a_body_large(server):
    large = saved(Image.new("RGB", (1300, 1300), "red"), compress_level=0)
    assert len(large) > 4 << 20
    assert chat(server, question(large)) == chat(server, question(saved(Image.new("RGB", (224, 224), "red"))))
    body = {"messages": question(page(0), "x" * (5 << 20))}
    assert HTTP.post(f"{server.url}/v1/chat/completions", json=body).status_code == 413


@pytest.mark.parametrize("padding", [0, 5 << 20], ids=["small", "past the limit of a body's text"])
def test_every_dialect_shows_the_model_the_same_image(server, padding):
    def post(path, **body):
        return HTTP.post(server.url + path, json=body | {"temperature": 0}).raise_for_status().json()

    file, words = page(77) + bytes(padding), {"type": "text", "text": "Read it."}
    url = data_url(file)
    reply = post("/v1/chat/completions", messages=question(file, words["text"]), max_tokens=12)
    parts = [{"type": "input_image", "image_url": url}, words]
    response = post("/v1/responses", input=[{"role": "user", "content": parts}], max_output_tokens=12)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, words]}]
    message = post("/v1/messages", messages=messages, max_tokens=12)
    text = reply["choices"][0]["message"]["content"]
    assert text and response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    assert post("/v1/messages/count_tokens", messages=messages)["input_tokens"] == reply["usage"]["prompt_tokens"]
