"""A real cluster under clients that are wrong, slow, many or gone."""

import http.client
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from launcher import Cluster
from launcher.frontend.http.bodies import MAX_BODY_BYTES
from launcher.protocol.jobs import MAX_OPEN_JOBS
from tests.cluster.harness import HTTP, TINY, wait_for

# Half a million tokens: more than a test would ever wait for.
ENDLESS = {"prompt": [7], "n": 128, "max_tokens": 4000, "ignore_eos": True}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai client's word on /v1/completions


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(TINY, max_num_seqs=32, spares=False) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    wait_until_idle(shared_cluster)
    assert [worker["restarts"] for worker in shared_cluster.status()["workers"]] == [0]


def used_blocks(cluster):
    return sum(pool["used_blocks"] for manager in cluster.status()["cache_managers"] for pool in manager["pools"])


def worker_total(cluster, counter):
    return sum(worker[counter] for worker in cluster.status()["workers"])


def wait_until_idle(cluster):
    wait_for(lambda: used_blocks(cluster) == 0 and worker_total(cluster, "running") == 0)


def connect(cluster):
    return closing(http.client.HTTPConnection(urlsplit(cluster.url).netloc, timeout=60))


def send(connection, **body):
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def post(cluster, route="completions", **request):
    return HTTP.post(f"{cluster.url}/v1/{route}", **request)


def assert_serves(cluster):
    reply = post(cluster, json={"prompt": "a", "max_tokens": 2, "ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_bad_input_names_its_field_and_reaches_no_worker(cluster):
    user = '"messages": [{"role": "user", "content": "hi"}]'
    cases = [
        ("completions", '"prompt": {}', "prompt"),
        ("completions", '"prompt": ""', "prompt"),
        ("completions", '"prompt": [384]', "prompt"),
        ("completions", '"prompt": [-1], "stream": true', "prompt"),
        ("completions", r'"prompt": "\ud800"', "prompt"),
        ("completions", '"prompt": "a", "temperature": NaN', "temperature"),
        ("completions", '"prompt": "a", "top_p": 1e999', "top_p"),
        ("completions", f'"prompt": "a", "seed": {2**64}', "seed"),
        ("completions", f'"prompt": "a", "max_tokens": {"9" * 5000}', "max_tokens"),
        ("completions", '"prompt": "a", "logit_bias": {"384": 1}', "logit_bias"),
        ("completions", r'"prompt": "a", "cache_salt": "\udfff"', "cache_salt"),
        ("completions", '"prompt": "a", "suffix": "b"', "suffix"),
        ("chat/completions", '"messages": []', "messages"),
        ("chat/completions", r'"messages": [{"role": "user", "content": "\ud800"}]', "messages[0].content"),
        ("chat/completions", user + ', "logprobs": true, "top_logprobs": 21', "top_logprobs"),
        ("chat/completions", user + ', "tools": [{"type": "function"}]', "tools[0].function"),
    ]
    computed = worker_total(cluster, "computed_prompt_tokens")
    for route, fields, param in cases:
        reply = post(cluster, route, content=f"{{{fields}}}")
        error = reply.json()["error"]
        assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert param in error["message"]
    assert post(cluster, content=b'{"prompt": ').json()["error"]["code"] == "invalid_json"
    assert worker_total(cluster, "computed_prompt_tokens") == computed


@pytest.mark.parametrize("prompt", [[7] * 4096, "7 " * 5000, "word " * 700_000], ids=["ids", "text", "huge"])
def test_an_over_long_prompt_in_the_words_that_clients_match(cluster, prompt):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
    with client, pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as refusal:
        client.completions.create(model=client.models.list().data[0].id, prompt=prompt)
    assert refusal.value.code == "context_length_exceeded"


def test_unknown_routes_and_methods_get_openais_shape(cluster):
    missing, wrong = post(cluster, "embeddings", json={}), HTTP.get(f"{cluster.url}/v1/completions")
    assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
    assert "/v1/embeddings" in missing.json()["error"]["message"]
    assert wrong.json()["error"]["type"] == "invalid_request_error"


def test_a_body_at_the_limit_is_served_and_a_larger_one_gets_413(cluster):
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(MAX_BODY_BYTES)
    assert post(cluster, content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):  # with a Content-Length, and chunked
        reply = post(cluster, content=content)
        assert reply.status_code == 413
        assert str(MAX_BODY_BYTES) in reply.json()["error"]["message"]


def test_the_413_reaches_a_client_that_has_sent_none_or_all_of_its_body(cluster):
    with connect(cluster) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": str(10**12)})
        assert connection.getresponse().status == 413
    with connect(cluster) as connection:
        connection.request("POST", "/v1/completions", b" " * (8 * MAX_BODY_BYTES), {"Connection": "close"})
        assert connection.getresponse().status == 413


def test_an_endless_header_is_cut_off(cluster):
    with connect(cluster) as connection, pytest.raises(ConnectionError):
        connection.send(b"GET /ping HTTP/1.1\r\nX: ")
        for _ in range(1024):
            connection.send(b"x" * 65536)


def test_an_unfinished_upload_holds_up_nobody(cluster):
    body = b'{"prompt": "a", "max_tokens": 1}'
    with connect(cluster) as connection:
        connection.request("POST", "/v1/completions", body[:9], {"Content-Length": str(len(body))})
        assert_serves(cluster)
        connection.send(body[9:])
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_goes_away_frees_its_blocks(cluster, stream):
    generated = worker_total(cluster, "generated_tokens")
    with connect(cluster) as connection:
        send(connection, stream=stream, **ENDLESS)
        wait_for(lambda: used_blocks(cluster) > 0)
    wait_until_idle(cluster)
    assert worker_total(cluster, "generated_tokens") - generated < 128 * 4000 / 2


def test_a_client_that_goes_away_with_a_second_request_pipelined_frees_its_blocks(cluster):
    generated = worker_total(cluster, "generated_tokens")
    with connect(cluster) as connection:
        send(connection, stream=True, **ENDLESS).send(b"GET /ping HTTP/1.1\r\n\r\n")
        wait_for(lambda: used_blocks(cluster) > 0)
    wait_until_idle(cluster)
    assert worker_total(cluster, "generated_tokens") - generated < 128 * 4000 / 2


def test_a_stop_string_ends_the_work_too(cluster):
    generated = worker_total(cluster, "generated_tokens")
    reply = post(cluster, json={**ENDLESS, "logit_bias": {"94": 100}, "stop": "xxx"}).json()  # 94 is "x"
    assert reply["usage"]["completion_tokens"] == 128 * 3
    wait_until_idle(cluster)
    assert worker_total(cluster, "generated_tokens") - generated < 128 * 4000 / 2


def test_a_client_that_does_not_read_stalls_no_other_and_loses_nothing(cluster):
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20, "stream": True}
    body |= {"n": 32, "max_tokens": 256, "ignore_eos": True}
    generated = worker_total(cluster, "generated_tokens")
    with connect(cluster) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        wait_for(lambda: worker_total(cluster, "generated_tokens") >= generated + 32 * 256)
        assert_serves(cluster)
        data = connection.getresponse().read()
    assert len(data) > 10_000_000  # far more than the sockets' buffers hold
    *events, done = [line.removeprefix(b"data: ") for line in data.split(b"\n\n") if line.startswith(b"data: ")]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 32 * 256
    assert done == b"[DONE]"


def test_a_small_request_overtakes_prompts_that_wait_to_be_tokenized(cluster):
    # Each is refused only for its last prompt, after a thousand others have been tokenized.
    slow = json.dumps({"prompt": ["7 " * 1900] * 1000 + [[384]]})
    with ThreadPoolExecutor(10) as pool:
        refusals = [pool.submit(post, cluster, content=slow) for _ in range(10)]
        wait_for(lambda: any(refusal.done() for refusal in refusals))
        assert post(cluster, json={"prompt": "7 " * 5000}).status_code == 400
        assert_serves(cluster)
        assert not all(refusal.done() for refusal in refusals)
    assert {refusal.result().status_code for refusal in refusals} == {400}


def test_a_waiting_stream_gets_comments_and_a_full_queue_429(cluster):
    with ExitStack() as stack:

        def open_stream(**body):
            return send(stack.enter_context(connect(cluster)), stream=True, **body).getresponse()

        streams = [open_stream(**ENDLESS) for _ in range(MAX_OPEN_JOBS // ENDLESS["n"] - 1)]
        streams.append(open_stream(**ENDLESS, priority=1))  # Otherwise the others would give way to it.
        assert {stream.status for stream in streams} == {200}
        refused = post(cluster, json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert streams[-1].readline() == b": keep-alive\n"
    wait_until_idle(cluster)
    assert_serves(cluster)


def test_a_thousand_open_streams(cluster):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    front_end = psutil.Process(cluster.status()["front_ends"][0]["pid"])
    descriptors = front_end.num_fds()
    with ExitStack() as stack:
        with connect(cluster) as blocker:  # keeps the others waiting, so that all are open at once
            assert send(blocker, stream=True, **ENDLESS).getresponse().status == 200
            body = {"prompt": "a", "max_tokens": 4, "ignore_eos": True, "stream": True}
            connections = [send(stack.enter_context(connect(cluster)), **body) for _ in range(1100)]
            streams = [connection.getresponse() for connection in connections]
            assert front_end.num_fds() > 1100
            assert HTTP.get(f"{cluster.url}/health").status_code == 200
        for stream in streams:
            assert stream.read().endswith(b"data: [DONE]\n\n")
    wait_for(lambda: front_end.num_fds() <= descriptors)


def test_without_keys_a_foreign_page_cannot_control_the_cluster(cluster):
    for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
        assert post(cluster, "cluster/stop", headers=headers).status_code == 403
    refused = post(cluster, "cluster/restart", json={"name": "no-such-replica"})
    assert (refused.status_code, "no-such-replica" in refused.json()["error"]["message"]) == (400, True)
    assert post(cluster, "cluster/scale", json={"decode": "two"}).json()["error"]["param"] == "decode"
    assert cluster.status()["state"] == "ready"


def test_generate_answers_each_of_a_list_of_prompts(cluster):
    fields = {"temperature": 0, "max_tokens": 8}
    for prompts in (["a", "The fox", "7"], [[7, 8], [9]], ["a"]):
        assert cluster.generate(prompts, **fields) == [cluster.generate(each, **fields) for each in prompts]
    assert isinstance(cluster.generate([7, 8], **fields), str)
