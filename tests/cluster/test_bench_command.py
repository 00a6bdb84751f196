"""`paddock bench`, as a user runs it."""

import json
import socket

import pytest

from tests.cluster.harness import HASH_RUNNER, Server, paddock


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
