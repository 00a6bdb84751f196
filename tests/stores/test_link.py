"""A store that is slow, hung, down or returning, as a cache manager sees it."""

import logging
import subprocess
import sys
import threading
import time

import pytest

from cache_manager.stores import link as link_module
from cache_manager.stores.file import FileStore
from tests.stores.backends import FAULTY, FaultyFileStore
from tests.stores.blocks import ENTRY_BYTES, fill, make_run, payload_of, read, write
from tests.stores.servers import PASSWORD, wait_until


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(link_module, "DEADLINE_S", 0.5)


@pytest.fixture(params=["redis", "mooncake"])
def served(request):
    return request.param, request.getfixturevalue(f"{request.param}_server")


def state_changes(caplog):
    lines = [record.getMessage() for record in caplog.records]
    return [state for line in lines for state in ("up", "down") if f" is {state}" in line.split(": ")[0]]


def spy_on_gets(monkeypatch):
    """The keys that requests, rather than probes, ask the faulty store for."""
    asked, get = [], FaultyFileStore.get

    def spy(store, block, entry):
        if any(block.key):
            asked.append(block.key)
        return get(store, block, entry)

    monkeypatch.setattr(FaultyFileStore, "get", spy)
    return asked


def test_a_hung_server_is_down_until_it_resumes(connect, served, short_deadline):
    backend, server = served
    link, run = connect(backend, server.url), make_run(4)
    wait_until(lambda: write(link, run))
    wait_until(lambda: read(link, run) == 4)
    server.pause()
    assert (read(link, run), link.state) == (0, "down")
    assert write(link, make_run(4, sequence=2)) == 0
    server.resume()
    wait_until(lambda: read(link, run) == 4)


def test_a_dead_server_is_noticed_without_traffic_and_picked_up_again(connect, served, caplog):
    caplog.set_level(logging.INFO, link_module.__name__)
    backend, server = served
    link, run = connect(backend, server.url), make_run(4)
    wait_until(lambda: link.state == "up")
    server.kill()
    wait_until(lambda: link.state == "down")
    assert read(link, run) == 0
    server.start()
    wait_until(lambda: write(link, run) and read(link, run) == 4)
    assert state_changes(caplog) == ["up", "down", "up"]
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(("fail", "heal"), [("kill", "start"), ("pause", "resume")])
def test_a_server_that_is_away_at_the_start_is_picked_up(connect, served, short_deadline, fail, heal):
    backend, server = served
    getattr(server, fail)()
    link, run = connect(backend, server.url), make_run(4)
    assert (read(link, run), link.state) == (0, "down")
    getattr(server, heal)()
    wait_until(lambda: write(link, run) and read(link, run) == 4)


def test_the_first_requests_wait_for_the_one_opening(connect, tmp_path, monkeypatch):
    fill(connect("file", tmp_path), make_run(3))
    opened, open_store = [], FileStore.__init__

    def open_slowly(store, context):
        time.sleep(0.3)
        opened.append(open_store(store, context))

    monkeypatch.setattr(FileStore, "__init__", open_slowly)
    link = connect("file", tmp_path)
    assert write(link, make_run(2, sequence=2)) == 2
    assert read(link, make_run(3)) == 3
    wait_until(lambda: read(link, make_run(2, sequence=2)) == 2)
    assert len(opened) == 1


def test_a_trickle_has_one_deadline_for_all_its_blocks(connect, tmp_path, short_deadline):
    fill(connect("file", tmp_path), make_run(20))
    (tmp_path / "trickle").write_text("0.2")
    link = connect(FAULTY, tmp_path)
    assert read(link, make_run(20)) <= 2
    assert link.state == "down"


def test_a_long_run_at_a_useful_rate_may_outlast_the_deadline(connect, tmp_path, short_deadline, monkeypatch):
    monkeypatch.setattr(link_module, "SLOWEST_BYTES_PER_S", ENTRY_BYTES / 0.2)
    fill(connect("file", tmp_path), make_run(20))
    (tmp_path / "trickle").write_text("0.05")
    assert read(connect(FAULTY, tmp_path), make_run(20)) == 20


def test_a_store_that_passes_probes_but_fails_reads_rests_longer_each_time(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(link_module, "DEADLINE_S", 0.2)
    run = make_run(1)
    (tmp_path / f"{run.keys[0].hex()}.block").mkdir()
    link = connect("file", tmp_path)
    for rest_s in (0.2, 0.4, 0.8):
        wait_until(lambda: link.state == "up")
        assert read(link, run) == 0
        assert link._rest_s == rest_s


def test_a_hung_store_is_asked_once_and_gathers_no_threads(connect, tmp_path, short_deadline, monkeypatch):
    fill(connect("file", tmp_path), make_run(3))
    asked = spy_on_gets(monkeypatch)
    link = connect(FAULTY, tmp_path)
    wait_until(lambda: link.state == "up")
    threads = set(threading.enumerate())
    (tmp_path / "hang").touch()
    taken = []
    for _ in range(50):
        assert link.read(make_run(3), lambda i, payload: taken.append(i)) == 0
    assert len(asked) == 1
    assert set(threading.enumerate()) <= threads
    (tmp_path / "hang").unlink()
    wait_until(lambda: read(link, make_run(3)) == 3)
    assert taken == [], "the late answer went nowhere"


def test_a_hung_store_does_not_keep_the_process_alive(tmp_path):
    program = f"""
from cache_manager.stores import link
from tests.stores.blocks import context, make_run, read
link.DEADLINE_S = 0.3
hung = link.StoreLink({FAULTY!r}, context({str(tmp_path)!r}))
assert read(hung, make_run(1)) == 0 and hung.state == "down"
hung.close(0.1)
"""
    (tmp_path / "hang").touch()
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_stuck_write_fills_the_queue_and_stops_no_read(connect, tmp_path, monkeypatch):
    fill(connect("file", tmp_path), make_run(2, sequence=2))
    monkeypatch.setattr(link_module, "WRITE_QUEUE_BYTES", 5 * ENTRY_BYTES)
    unstuck, put = threading.Event(), FileStore.put
    monkeypatch.setattr(FileStore, "put", lambda *arguments: unstuck.wait(60) and put(*arguments))
    link = connect("file", tmp_path)
    assert write(link, make_run(8)) == 5
    assert write(link, make_run(1, sequence=3)) == 0
    assert read(link, make_run(2, sequence=2)) == 2
    unstuck.set()
    wait_until(lambda: read(link, make_run(8)) == 5)
    wait_until(lambda: write(link, make_run(3, first_block=5)) == 3)
    wait_until(lambda: read(link, make_run(8)) == 8)


def test_a_failed_copy_stores_nothing_and_costs_no_room(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(link_module, "WRITE_QUEUE_BYTES", 2 * ENTRY_BYTES)
    link = connect("file", tmp_path)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            link.write(make_run(1, sequence=2), lambda i, payload: 1 / 0)
    assert write(link, make_run(2)) == 2
    wait_until(lambda: read(link, make_run(2)) == 2)
    assert read(link, make_run(1, sequence=2)) == 0
    assert link.read(make_run(2), lambda i, payload: 1 / (1 - i)) == 1


def test_a_read_of_any_length_uses_two_buffers(connect, tmp_path):
    run, payloads = make_run(30), []
    fill(connect("file", tmp_path), run)
    assert connect("file", tmp_path).read(run, lambda i, payload: payloads.append(payload)) == 30
    assert len({payload.ctypes.data for payload in payloads}) == 2
    assert payloads[0].flags.c_contiguous and payloads[0].shape == payload_of(run.keys[0]).shape


def test_closing_ends_the_threads_and_the_link(connect, tmp_path):
    threads = set(threading.enumerate())
    link = connect("file", tmp_path)
    fill(link, make_run(2))
    assert (read(link, make_run(2)), write(link, make_run(2)), link.state) == (0, 0, "down")
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_an_error_that_quotes_the_url_is_logged_without_its_password(connect, monkeypatch, caplog):
    def refuse(store, context):
        raise OSError(f"no {context.url}, and s3cr3t/pw is wrong")

    monkeypatch.setattr(FaultyFileStore, "__init__", refuse)
    assert read(connect(FAULTY, "db://me:s3cr3t%2Fpw@127.0.0.1"), make_run(1)) == 0
    assert "no db://me:***@127.0.0.1, and *** is wrong" in caplog.text
    assert "s3cr3t" not in caplog.text
