from cache_manager.stores import entries
from cache_manager.stores.registry import load_backend
from tests.stores.blocks import context, make_run, read, write
from tests.stores.servers import Server, wait_until


def test_a_master_alone_has_no_room_until_a_link_lends_some(mooncake_server, connect, caplog):
    mooncake_server.kill()
    Server.start(mooncake_server)
    link, run = connect("mooncake", mooncake_server.url), make_run(3)
    write(link, run)
    wait_until(lambda: "start a mooncake_client" in caplog.text)
    assert (read(link, run), link.state) == (0, "up")
    write(connect("mooncake", f"{mooncake_server.url}?segment_gib=0.0625"), run)
    wait_until(lambda: read(link, run) == 3)


def test_blocks_lost_with_their_lender_are_misses(mooncake_server, connect):
    link, run = connect("mooncake", mooncake_server.url), make_run(3)
    write(link, run)
    wait_until(lambda: read(link, run) == 3)
    mooncake_server.lender.kill()
    assert read(link, run) == 0


def test_a_call_that_comes_after_the_close_is_harmless(mooncake_server):
    settings = context(mooncake_server.url)
    store, block, entry = load_backend("mooncake")(settings), make_run(1).block(0), entries.allocate(settings)
    store.close()
    store.put(block, entry)
    assert not store.get(block, entry)
