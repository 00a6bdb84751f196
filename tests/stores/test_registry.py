"""What is refused before start-up, and how URLs are shown."""

import sys

import pytest

from cache_manager.stores.registry import check_store, redact
from ipc.errors import Refused


def refusal(backend, url):
    with pytest.raises(Refused) as refused:
        check_store(backend, url)
    return str(refused.value)


@pytest.mark.parametrize(
    ("backend", "url", "says"),
    [
        ("s3", "", "choose file, redis, mooncake, attention_store or module:Class"),
        ("redis://:s3cr3t@127.0.0.1", "", "There is no store backend"),
        ("nowhere:Store", "", "No module named 'nowhere'"),
        ("json:Store", "", "has no attribute 'Store'"),
        ("builtins:dict", "", "needs the methods get, put and close"),
        ("file", "", "needs --kvcache-storage-url"),
        ("file", __file__, "not a folder"),
        ("file", "redis://:s3cr3t@127.0.0.1", "not a folder's path"),
        ("file", "blocks?max_gib=lots", "max_gib must be a number"),
        ("file", "blocks?max_gib=inf", "max_gib must be a number"),
        ("file", "blocks?max_gib=0", "above 0"),
        ("file", "blocks?size=1", "no option but max_gib"),
        ("examples.custom_store:SqliteStore", "", "needs --kvcache-storage-url"),
    ],
)
def test_a_bad_name_or_url_is_refused(backend, url, says):
    assert says in refusal(backend, url)
    assert "s3cr3t" not in refusal(backend, url)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:6379",
        "http://:s3cr3t@127.0.0.1",
        "redis://:s3cr3t@127.0.0.1:port",
        "redis://:s3cr3t@127.0.0.1/one",
        "redis://:s3cr3t/x@127.0.0.1",
        "redis://me:1#s3cr3t@127.0.0.1",
        "redis://127.0.0.1?password=s3cr3t&colour=red",
    ],
)
def test_a_bad_redis_url_is_refused_without_its_password(redis_server, url):
    assert "such as redis://HOST:6379/0" in refusal("redis", url)
    assert "s3cr3t" not in refusal("redis", url)


def test_a_bad_mooncake_url_is_refused(mooncake_server):
    for url in ["", "127.0.0.1:1", "mooncake://127.0.0.1", "mooncake://127.0.0.1:x", "mooncake://127.0.0.1:1?a=1"]:
        assert "such as mooncake://HOST:50051" in refusal("mooncake", url)


def test_the_sdk_takes_no_url(sdk_folder):
    assert "takes no URL" in refusal("attention_store", "somewhere")


def test_a_store_that_is_down_is_not_refused(redis_server, tmp_path):
    redis_server.kill()
    check_store("redis", redis_server.url)
    check_store("redis", f"unix://{tmp_path}/redis.sock?password=a%40b")
    check_store("file", f"{tmp_path}/not/yet?max_gib=0.5")
    assert not (tmp_path / "not").exists()


@pytest.mark.parametrize(
    ("backend", "module", "says"),
    [
        ("redis", "redis", 'pip install ".[redis]"'),
        ("mooncake", "mooncake.store", 'pip install ".[mooncake]"'),
        ("attention_store", "attentionstore_sdk.sdk", "not public"),
    ],
)
def test_a_missing_extra_is_refused_with_its_command(monkeypatch, backend, module, says):
    monkeypatch.delitem(sys.modules, f"cache_manager.stores.{backend}", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    assert says in refusal(backend, "")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("", ""),
        ("/data/me@work/kv:1?max_gib=2", "/data/me@work/kv:1?max_gib=2"),
        ("redis://host:6379/0", "redis://host:6379/0"),
        ("redis://:pw@host:6379/0", "redis://:***@host:6379/0"),
        ("rediss://me:p@w:/?#@host", "rediss://me:***@host"),
        ("redis://pw@host", "redis://***@host"),
        ("redis://p@w@host", "redis://***@host"),
        ("me:pw@host", "me:***@host"),
        ("unix:///run/redis?db=1&password=pw&x=2", "unix:///run/redis?db=1&password=***&x=2"),
        ("redis://:a@host?SSL_PASSWORD=b", "redis://:***@host?SSL_PASSWORD=***"),
        ("redis://host:6379?password=p@w", "redis://host:***"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown
