import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from ipc.command import python_command
from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, HTTP, ROOT, Server, in_background, prompt, wait_for
from tests.stores.servers import free_port


@pytest.mark.parametrize("module", ["worker", "cache_manager"])
def test_a_child_refuses_a_launcher_of_another_version(module):
    environment = os.environ | {"PADDOCK_LAUNCHER_VERSION": "9.9"}
    child = subprocess.run(python_command(module), env=environment, capture_output=True, text=True)
    assert child.returncode == 1 and "installed under a launcher of 9.9" in child.stderr.splitlines()[-1]


@pytest.mark.heavy
def test_one_cluster_replaces_another_behind_nginx_with_no_failed_request(tmp_path):
    old_port, new_port, front_port = free_port(), free_port(), free_port()
    site = (ROOT / "examples/deploy/nginx.conf").read_text()
    for example, port in ((8000, old_port), (8001, new_port), (8080, front_port)):
        site = site.replace(f":{example}", f":{port}")
    (tmp_path / "nginx.conf").write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {site} }}")
    front = Server()
    front.url, done = f"http://127.0.0.1:{front_port}", threading.Event()

    def answers():
        with suppress(httpx.ConnectError):
            return HTTP.get(f"{front.url}/v1/models").status_code == 200

    def keep_asking():
        seen = []
        while not done.is_set():
            seen.append(front.ask(prompt(40), max_tokens=200))
        return seen

    with ExitStack() as stack:
        old = stack.enter_context(Server(runner=HASH_RUNNER, port=old_port))
        nginx = stack.enter_context(subprocess.Popen([shutil.which("nginx"), "-p", tmp_path, "-c", "nginx.conf"]))
        stack.callback(nginx.terminate)
        stack.callback(done.set)
        wait_for(answers, "nginx")
        statuses = [HTTP.get(front.url + path).status_code for path in ("/health", "/ping", "/v1/cluster")]
        assert statuses == [200, 200, 404]
        for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"):
            assert HTTP.post(front.url + path, json={}).status_code == 400  # Paddock's refusal, and not nginx's 404
        expected = old.ask(prompt(40), max_tokens=200)
        clients = [in_background(keep_asking) for _ in range(4)]
        new = stack.enter_context(Server(runner=HASH_RUNNER, port=new_port))
        assert old.run("stop").returncode == old.wait_exit() == 0
        before = new.total("generated_tokens")
        wait_for(lambda: new.total("generated_tokens") > before + 1000, "the new cluster to serve alone")
        done.set()
        assert all(answer == expected for client in clients for answer in client.result(DEADLINE_S))
