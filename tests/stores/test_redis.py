from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stores.blocks import fill, make_run, read, write
from tests.stores.servers import PASSWORD, free_port, running_redis, wait_until


def connections_ever(server):
    return server.call("INFO")["total_connections_received"]


def test_a_link_makes_one_named_connection_whatever_its_load(redis_server, connect):
    before = connections_ever(redis_server)
    link = connect("redis", f"{redis_server.url}?max_connections=9", role="decode")

    def work(sequence):
        write(link, make_run(10, sequence))
        wait_until(lambda: read(link, make_run(10, sequence)) == 10)

    with ThreadPoolExecutor(4) as readers:
        list(readers.map(work, range(12)))
    assert connections_ever(redis_server) - before == 2, "the link's, and the one that asks"
    wait_until(lambda: redis_server.client_names() == ["paddock-decode"])
    link.close(30)
    wait_until(lambda: redis_server.client_names() == [])


def test_a_server_out_of_memory_serves_its_hits(redis_server, connect, caplog):
    fill(connect("redis", redis_server.url), make_run(3))
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    link = connect("redis", redis_server.url)
    write(link, make_run(5))
    wait_until(lambda: "refuses writes" in caplog.text)
    assert (read(link, make_run(5)), link.state) == (3, "up")


def test_a_wrong_password_is_a_store_that_is_down(redis_server, connect, caplog):
    link = connect("redis", redis_server.url.replace(PASSWORD, "mistyped"))
    assert (read(link, make_run(1)), link.state) == (0, "down")
    assert "AuthenticationError" in caplog.text
    assert "mistyped" not in caplog.text


@pytest.mark.parametrize("forbidden_by", ["acl", "renaming"])
def test_a_server_that_forbids_naming_a_connection_serves(tmp_path, connect, forbidden_by):
    with running_redis(tmp_path, *(["--rename-command", "CLIENT", ""] if forbidden_by == "renaming" else [])) as server:
        if forbidden_by == "acl":
            server.call("ACL", "SETUSER", "default", "-@all", "+get", "+set")
        fill(connect("redis", server.url), make_run(3))
        assert read(connect("redis", server.url), make_run(3)) == 3


def test_one_node_of_a_redis_cluster_leads_to_them_all(tmp_path, connect):
    def node(name, bus_port):
        options = ["--cluster-enabled", "yes", "--cluster-config-file", name, "--cluster-port", str(bus_port)]
        return running_redis(tmp_path, *options)

    bus_port = free_port()
    with node("first", bus_port) as first, node("second", free_port()) as second:
        first.call("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        second.call("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        second.call("CLUSTER", "MEET", "127.0.0.1", first.port, bus_port)
        wait_until(lambda: all(b"cluster_state:ok" in each.call("CLUSTER", "INFO") for each in (first, second)))
        fill(connect("redis", first.url), make_run(20))
        assert read(connect("redis", second.url), make_run(20)) == 20
        assert 0 < first.call("DBSIZE") == 20 - second.call("DBSIZE") < 20
