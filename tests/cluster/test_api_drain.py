"""A stop waits for the clients whose requests the cluster has taken."""

import http.client
import json
import socket
from contextlib import closing
from urllib.parse import urlsplit

from tests.cluster.harness import HASH_RUNNER, HTTP, Server, wait_for


def test_a_stop_waits_for_a_slow_reader_and_for_a_request_that_is_still_arriving():
    wordy = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20, "stream": True}
    wordy |= {"n": 32, "max_tokens": 192, "ignore_eos": True}
    body = b'{"prompt": "a", "max_tokens": 3, "ignore_eos": true}'
    with Server(runner=HASH_RUNNER, spares=False, drain_timeout=1000) as server:
        reader, sender, idle = (http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60) for _ in range(3))
        with closing(reader), closing(sender), closing(idle):
            idle.connect()
            reader.connect()
            reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            sender.request("POST", "/v1/completions", body[:9], {"Content-Length": str(len(body))})
            reader.request("POST", "/v1/chat/completions", json.dumps(wordy))
            wait_for(lambda: server.total("generated_tokens") == 32 * 192, "the last token")
            server.process.terminate()
            server.wait_state("draining")
            assert [HTTP.get(server.url + route).status_code for route in ("/health", "/v1/models")] == [503, 200]

            sender.send(body[9:])
            assert json.load(sender.getresponse())["usage"]["completion_tokens"] == 3
            for _ in range(20):  # Only the reader is left, and the launcher still answers.
                assert server.status()["state"] == "draining"
            stream = reader.getresponse().read()
            assert len(stream) > 8_000_000 and stream.endswith(b"data: [DONE]\n\n")
            assert server.wait_exit() == 0
