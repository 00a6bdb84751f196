"""`paddock bench` and `paddock run-batch`, as a user runs them."""

import json
import os
import pty
import signal
import socket
import subprocess

import pytest

from tests.cluster.harness import HASH_RUNNER, HTTP, PADDOCK, ROOT, TINY, Server, paddock, prompt, wait_for


@pytest.fixture(scope="module")
def server():
    with Server(runner=HASH_RUNNER, spares=False, api_key="secret") as server:
        yield server


def test_its_counts_are_the_clusters_own(server):
    flags = "--workload shared --requests 6 --concurrency 2 --shared-tokens 100 --output-tokens 5 --json"
    result = server.run("bench", *flags.split())
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["model"], summary["completed"], summary["output_tokens"]) == ("m", 6, 30)
    assert summary["prompt_tokens"] > summary["cached_tokens"] >= 5 * 64
    warm_up = 2
    assert json.loads(server.run("status", "--json").stdout)["workers"][0]["generated_tokens"] == 30 + warm_up


def test_failed_requests_are_named_and_set_the_status(server):
    result = server.run("bench", "--chat", "--rate=50", "--requests=2", "--output-tokens=9999")
    assert result.returncode == 1 and "0 requests completed and 2 failed" in result.stdout
    assert "failed: HTTP 400" in result.stdout


def test_with_no_server_it_says_so_in_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = paddock("bench", "--url", url)
    expected = f"paddock: No server answers at {url} (Connection refused): check the URL.\n"
    assert (result.returncode, result.stderr) == (1, expected)


def write_batch(folder, requests):
    """`requests` are routes with their bodies, and each one's index is its custom_id."""
    lines = [{"custom_id": str(index), "url": url, "body": body} for index, (url, body) in enumerate(requests)]
    (folder / "in").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return ["run-batch", "-i", folder / "in", "-o", folder / "out"]


def read_results(folder):
    results = map(json.loads, (folder / "out").read_text().splitlines())
    return sorted(results, key=lambda each: int(each["custom_id"]))


def completion(length):
    body = {"model": "m", "prompt": prompt(length), "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    return "/v1/completions", body


def test_a_batch_gets_the_answers_that_a_client_would(server, tmp_path):
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1}
    good = [completion(5), ("/v1/chat/completions", chat)]
    streamed = ("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}})
    words = write_batch(tmp_path, [*good, streamed, completion(5000), ("/v1/absent", {}), ("/v1/cluster/stop", {})])
    result = server.run(*words)
    assert result.returncode == 0 and "3 of 6 requests succeeded" in result.stderr, result.stderr
    results = read_results(tmp_path)
    for (url, body), got in zip([*good, good[1]], results, strict=False):
        direct = HTTP.post(server.url + url, json=body, headers={"Authorization": "Bearer secret"}).json()
        assert (got["response"]["body"]["choices"], got["error"]) == (direct["choices"], None)
    codes = [(each["response"] and each["response"]["status_code"], each["error"]["code"]) for each in results[3:]]
    assert codes == [(400, "context_length_exceeded"), (404, "invalid_request_error"), (None, "invalid_url")]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_batch_goes_on_after_a_signal(server, tmp_path, number):
    words = write_batch(tmp_path, [completion(5)] * 3 + [completion(50)] * 3)
    screen, terminal = pty.openpty()
    command = [*PADDOCK, *words, "--url", server.url, "--concurrency=1"]
    with server.gate(40) as held, subprocess.Popen(command, cwd=ROOT, stderr=terminal) as batch:
        try:
            held()
            shown = bytearray()
            wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"3/6" in shown, "the progress bar")
        finally:
            batch.send_signal(number)
    os.close(screen)
    os.close(terminal)
    assert batch.returncode == (130 if number == signal.SIGTERM else -number)
    kept = (tmp_path / "out").read_text()
    (tmp_path / "out").write_text(kept + kept[:50])
    assert "Going on after 3 of 6" in server.run(*words).stderr
    assert (tmp_path / "out").read_text().startswith(kept)
    assert [(each["custom_id"], each["error"]) for each in read_results(tmp_path)] == [(c, None) for c in "012345"]


def test_a_batch_starts_its_own_cluster_only_if_there_is_work(tmp_path):
    words = write_batch(tmp_path, [completion(5), completion(6)])
    (tmp_path / "c.yaml").write_text(f"model: {TINY}\nserved-model-name: m\napi-key: secret\n")
    flags = ["--config", tmp_path / "c.yaml", "--runner", HASH_RUNNER, "--no-spares"]
    result = paddock(*words, *flags, env={"PADDOCK_TEST_CONTROL": str(tmp_path)})
    assert result.returncode == 0 and "2 of 2 requests succeeded" in result.stderr, result.stderr
    assert paddock(*words, tmp_path / "absent").returncode == 0
    (tmp_path / "out").unlink()
    result = paddock(*words, tmp_path / "absent")
    assert result.returncode == 2 and "no model folder" in result.stderr
