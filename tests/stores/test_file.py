"""The `file` backend on real disks."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest

from cache_manager.stores import file
from cache_manager.stores.file import SCRATCH_FILE, USAGE_FILE, FileStore
from tests.stores.backends import FaultyFileStore
from tests.stores.blocks import ENTRY_BYTES, context, entry_of, fill, make_run, read, write
from tests.stores.servers import wait_until

SPAWN = multiprocessing.get_context("spawn")


def limited(folder, blocks):
    return f"{folder}?max_gib={blocks * ENTRY_BYTES / 2**30}"


def put_all(store, run):
    for i, key in enumerate(run.keys):
        store.put(run.block(i), entry_of(key))


def stored(folder):
    return {bytes.fromhex(path.stem) for path in folder.glob("?" * 32 + ".block")}


@pytest.fixture
def small_disk(tmp_path):
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], capture_output=True)
    if mount.returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_the_least_recently_used_blocks_go_and_other_files_stay(connect, tmp_path):
    (tmp_path / "mine.block").write_text("a user's")
    old, idle, new = make_run(4, 1), make_run(6, 2), make_run(4, 3)
    store = FileStore(context(limited(tmp_path, 10)))
    put_all(store, old)
    put_all(store, idle)
    assert read(connect("file", tmp_path), old) == 4
    put_all(store, new)
    assert stored(tmp_path) == {*old.keys, *idle.keys[4:], *new.keys}
    assert (tmp_path / "mine.block").exists()


def test_ten_times_more_files_cost_a_write_no_more_looks_at_them(tmp_path, monkeypatch):
    def looks_per_write(blocks):
        store, looks, stat = FileStore(context(limited(tmp_path / str(blocks), blocks))), [], os.stat
        put_all(store, make_run(blocks))
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda *path, **options: looks.append(path) or stat(*path, **options))
            put_all(store, make_run(100, 2))
        return len(looks) / 100

    assert 0 < looks_per_write(1000) <= 1.1 * looks_per_write(100)


def test_mangled_files_are_misses(connect, tmp_path):
    rng, run, link = random.Random(0), make_run(1), connect("file", tmp_path)
    path, sound = tmp_path / f"{run.keys[0].hex()}.block", entry_of(run.keys[0]).tobytes()
    for _ in range(300):
        start = rng.choice([rng.randrange(48), rng.randrange(len(sound)), len(sound) - rng.randrange(24)])
        cut = rng.choice([0, 1, 8, 5000, len(sound)])
        mangled = sound[:start] + rng.randbytes(rng.choice([0, cut])) + sound[start + cut :]
        path.write_bytes(mangled)
        assert read(link, run) == (mangled == sound)
    assert link.state == "up"


def test_a_full_store_lists_its_folder_once_in_many_writes(tmp_path, monkeypatch):
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    put_all(FileStore(context(limited(tmp_path, 100))), make_run(200))
    assert len(listings) == 1 + 10
    assert 90 <= len(stored(tmp_path)) <= 100


def test_a_lower_limit_or_a_lost_count_is_put_right_by_the_next_write(tmp_path):
    put_all(FileStore(context(tmp_path)), make_run(20))
    store = FileStore(context(limited(tmp_path, 10)))
    put_all(store, make_run(1, 2))
    assert len(stored(tmp_path)) == 10
    (tmp_path / USAGE_FILE).unlink()
    put_all(store, make_run(5, 3))
    assert len(stored(tmp_path)) == 10


def _write_and_check(url, sequence):
    store, entry = FileStore(context(url)), entry_of(bytes(16))
    for run in [make_run(8, 0), make_run(8, sequence)] * 15:
        put_all(store, run)
        for i, key in enumerate(run.keys):
            assert not store.get(run.block(i), entry) or (entry == entry_of(key)).all()


def test_several_processes_share_one_folder_and_one_limit(tmp_path):
    with ProcessPoolExecutor(3, SPAWN) as clusters:
        list(clusters.map(_write_and_check, [limited(tmp_path, 12)] * 3, [1, 2, 3]))
    assert 8 <= len(stored(tmp_path)) <= 12
    assert int.from_bytes((tmp_path / USAGE_FILE).read_bytes(), "little") >= len(stored(tmp_path)) * ENTRY_BYTES


def _die_in_the_third_write(folder):
    (folder / "die").touch()
    put_all(FaultyFileStore(context(folder)), make_run(4))


def test_a_kill_in_mid_write_leaves_no_block_and_no_lock(connect, tmp_path):
    writer = SPAWN.Process(target=_die_in_the_third_write, args=[tmp_path])
    writer.start()
    writer.join(60)
    assert writer.exitcode == -signal.SIGXFSZ
    assert (tmp_path / SCRATCH_FILE).stat().st_size == ENTRY_BYTES // 2
    assert stored(tmp_path) == set(make_run(2).keys)
    fill(connect("file", tmp_path), make_run(2, first_block=2))
    assert read(connect("file", tmp_path), make_run(4)) == 4
    assert not (tmp_path / SCRATCH_FILE).exists()


def test_a_stalled_neighbour_stops_writes_but_not_reads(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "LOCK_TIMEOUT_S", 0.05)
    store = FileStore(context(tmp_path))
    put_all(store, make_run(2))
    with open(tmp_path / USAGE_FILE) as neighbour:
        file._lock(neighbour.fileno())
        with pytest.raises(TimeoutError):
            put_all(store, make_run(1, 2))
        assert read(connect("file", tmp_path), make_run(2)) == 2


def test_a_deleted_folder_is_an_empty_store(connect, tmp_path):
    link, run = connect("file", f"file://{tmp_path}/a%20b"), make_run(2)
    write(link, run)
    wait_until(lambda: read(link, run) == 2)
    shutil.rmtree(tmp_path / "a b")
    assert (read(link, run), link.state) == (0, "up")
    write(link, run)
    wait_until(lambda: read(link, run) == 2)


def test_a_full_disk_serves_its_hits_and_takes_writes_when_freed(connect, small_disk, caplog):
    (small_disk / "ballast").write_bytes(bytes(128 * 1024))
    fill(connect("file", small_disk), make_run(8))
    assert caplog.text.count("No space left") == 1
    assert not (small_disk / SCRATCH_FILE).exists()
    link = connect("file", small_disk)
    assert (read(link, make_run(8)), link.state) == (len(stored(small_disk)), "up")
    assert 0 < len(stored(small_disk)) < 8
    (small_disk / "ballast").unlink()
    write(link, make_run(8))
    wait_until(lambda: read(link, make_run(8)) == 8)


def test_a_read_only_disk_serves_its_hits(connect, small_disk, caplog):
    fill(connect("file", small_disk), make_run(3))
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    link = connect("file", small_disk)
    write(link, make_run(5))
    wait_until(lambda: "Read-only file system" in caplog.text)
    assert (read(link, make_run(5)), link.state) == (3, "up")
