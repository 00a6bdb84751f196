"""An update and a drain reach other hosts, and outlast the first."""

import pytest

from tests.cluster.harness import DEADLINE_S, HTTP, wait_for
from tests.cluster.test_operations import make_model
from tests.hosts.network import can_isolate
from tests.hosts.test_first_host import ADMIN_KEY, REQUESTS, await_clients, bearer, kill_launcher, site

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not can_isolate(), reason="it needs network namespaces")]
__all__ = ["site"]


def control(server, route, **body):
    return HTTP.post(f"{server.url}/v1/cluster/{route}", json=body, headers=bearer(ADMIN_KEY)).raise_for_status()


def test_hosts_get_the_new_model_and_a_new_first_host_keeps_it(site, tmp_path):
    site = site(3, data_parallel_size=2, device_ids=0, nnodes=2)
    front, (a, b, c) = site.front, site.machines
    first, agent = site.serve(a), site.join(b, "b", device_ids=0)
    await_clients(agent)
    old = front.ask_all(REQUESTS)()
    control(front, "update", settings={"model": str(make_model(tmp_path / "next", test_weights=1))})
    while front.status()["update"]["state"] != "done":
        assert not front.status()["update"]["error"]
        during = front.ask_all(REQUESTS)()
    new = front.ask_all(REQUESTS)()
    assert new != old and all(each in twins for each, *twins in zip(during, old, new, strict=True))

    site.join(c, "c", serves=False, device_ids=0)
    wait_for(lambda: site.pids("c"), "a late host's replica")
    front.wait_state("ready")
    assert front.ask_all(REQUESTS * 3)() == new * 3
    assert control(front, "drain", name="c").json()["drained"] == ["cpu:0@c"]
    wait_for(lambda: not site.pids("c"), "its cache manager to end")

    kept = site.pids("b")
    for flags in ({}, {"model": tmp_path / "next"}):  # as the cluster was started, and as it is
        kill_launcher(first.process)
        first = site.serve(a, **flags)
        first.wait_started()
        wait_for(lambda: [each["state"] for each in front.status()["replicas"]] == ["ready"] * 2, "its own replica")
        assert first.ask_all(REQUESTS * 2)() == new * 2
        assert site.pids("b") == kept and first.status()["drained"] == ["cpu:0@c"] and not site.pids("c")


def test_an_answer_ends_on_the_old_model_although_its_last_replica_is_lost_with_its_host(site, tmp_path):
    site = site(2, data_parallel_size=2, device_ids=0, nnodes=2)
    front, (a, b) = site.front, site.machines
    first, agent = site.serve(a), site.join(b, "b", serves=False, device_ids=0)
    first.wait_started()
    front.url = first.url
    old = front.ask_all(REQUESTS)()
    control(front, "drain", name="mixed-0")  # So that the stream goes to the other host.
    with front.gate(130) as gate:
        stream = site.hold_stream(gate)
        control(front, "undrain", name="mixed-0")
        control(front, "update", settings={"model": str(make_model(tmp_path / "next", test_weights=1))})
        wait_for(lambda: front.status()["update"]["replaced"] == 1, "the first host to have the new model")
        kill_launcher(agent.process)
    assert stream.result(DEADLINE_S) == old[0]
    wait_for(lambda: front.status()["update"]["state"] == "done", "the update to end")
    assert front.ask_all(REQUESTS)() != old and "returns to the outgoing model" in first.log
