from concurrent.futures import ThreadPoolExecutor

from tests.stores.blocks import fill, make_run, read, write
from tests.stores.servers import PASSWORD, wait_until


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
