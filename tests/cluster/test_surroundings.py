"""Clusters in ordinary but unkind surroundings: a user's files nearby, an ASCII terminal, and output that is stuck."""

import fcntl
import os
import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.cluster.harness import (
    DEADLINE_S,
    HASH_RUNNER,
    HTTP,
    PADDOCK,
    ROOT,
    TINY,
    Server,
    flags,
    paddock,
    prompt,
    wait_for,
)
from tests.stores.servers import free_port

ASCII = {"PYTHONIOENCODING": "ascii"}
LEAVES_A_MARK = "open('ran', 'w').close()\n"


def test_no_process_runs_a_file_of_the_working_folder(tmp_path):
    for name in ("dl", "DLFCN", "brotli", "hiredis", "torch", "worker", "json"):  # Libraries probe for most of these.
        (tmp_path / f"{name}.py").write_text(LEAVES_A_MARK)
    store = {"kvcache_storage_backend": "file", "kvcache_storage_url": tmp_path / "store"}
    with Server(cwd=tmp_path, spares=False, **store) as server:
        server.ask(prompt(5), response_format={"type": "json_object"}, max_tokens=2)
    assert not (tmp_path / "ran").exists()


def test_a_runner_of_the_working_folder_finds_its_neighbours_and_accents_print_in_ascii(tmp_path):
    shutil.copy(ROOT / "examples/echo_runner.py", tmp_path)
    (tmp_path / "mine.py").write_text(
        "def Runner(context):\n"
        "    from echo_runner import EchoRunner\n"
        "    print('prêt')\n"
        "    return EchoRunner(context)\n",
        encoding="utf-8",
    )
    with Server(cwd=tmp_path, env=ASCII, runner="mine:Runner", served_model_name="café", spares=False) as server:
        assert r"pr\xeat" in server.log
        shown = paddock("status", "--url", server.url, env=ASCII)
        assert shown.returncode == 0 and r"caf\xe9" in shown.stdout
    (tmp_path / "modèle").symlink_to(TINY)
    plan = paddock("serve", tmp_path / "modèle", "--dry-run", env=ASCII)
    assert plan.returncode == 0 and r"mod\xe8le" in plan.stdout


@pytest.mark.parametrize("fault", ["unread", "full", "closed"])
def test_output_neither_blocks_nor_fails_serving(tmp_path, fault):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    (tmp_path / "paddock.log").symlink_to("/dev/full")
    server, port = Server(), free_port()
    server.url = f"http://127.0.0.1:{port}"
    redirection = {"unread": "", "full": ">/dev/full 2>/dev/full", "closed": "<&- >&- 2>&-"}[fault]
    settings = flags(port=port, served_model_name="m", runner=HASH_RUNNER, spares=False, log_dir=tmp_path)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *PADDOCK, "serve", TINY, *settings]
    environment = os.environ | {"PADDOCK_TEST_CONTROL": str(tmp_path)}

    def is_ready():
        assert launcher.poll() is None
        with suppress(httpx.ConnectError):
            return HTTP.get(f"{server.url}/health").status_code == 200

    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=writing, stderr=writing) as launcher:
        try:
            wait_for(is_ready, "the cluster")
            assert len(server.ask(prompt(5)).token_ids) == 24
            assert "No space left on device" in HTTP.get(f"{server.url}/v1/cluster/logs").text
            launcher.terminate()
            assert launcher.wait(DEADLINE_S) == 0
        finally:
            launcher.kill()
            os.close(reading)
            os.close(writing)
