"""Keys, and control of a real cluster over HTTP."""

from urllib.parse import urlsplit

import openai
import pytest

from launcher import Cluster
from launcher.client.owner import owner_token
from tests.cluster.harness import HTTP, TINY

CONTROL_ROUTES = ["/v1/cluster/stop", "/v1/cluster/restart", "/v1/cluster/scale"]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai client's word on /v1/completions


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDOCK_ADMIN_KEY", "admin")
        with Cluster(
            TINY, runner="tests.cluster.runners:Hash", api_key=["chat", "new"], served_model_name=["a", "org/b"]
        ) as cluster:
            yield cluster


def call(cluster, method, route, key=None, **request):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return HTTP.request(method, cluster.url + route, headers=headers, **request)


def token_of(cluster):
    return owner_token(urlsplit(cluster.url).port)


def test_only_the_probes_need_no_key(cluster):
    assert [call(cluster, "GET", route).status_code for route in ("/ping", "/health")] == [200, 200]
    keys = [None, "wrong", "chat", "admin", token_of(cluster)]
    for method, route, body in [
        ("GET", "/v1/models", None),
        ("GET", "/v1/cluster", None),
        ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
    ]:
        assert [call(cluster, method, route, key, json=body).status_code for key in keys] == [401, 401, 200, 200, 200]
    with (
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="wrong") as client,
        pytest.raises(openai.AuthenticationError),
    ):
        client.models.list()


def test_every_key_and_every_name_works(cluster):
    for key, name in [("chat", "org/b"), ("new", "a")]:
        reply = call(cluster, "POST", "/v1/completions", key, json={"model": name, "prompt": "a", "max_tokens": 1})
        assert (reply.status_code, reply.json()["model"]) == (200, "a")
        assert call(cluster, "GET", f"/v1/models/{name}", key).json()["id"] == name
    assert [each["id"] for each in call(cluster, "GET", "/v1/models", "new").json()["data"]] == ["a", "org/b"]
    assert call(cluster, "GET", "/v1/models/c", "new").status_code == 404
    assert cluster.status()["model"] == "a"


def test_the_api_key_controls_nothing(cluster):
    for route in CONTROL_ROUTES:
        assert [call(cluster, "POST", route, key, json={}).status_code for key in (None, "chat")] == [401, 403]
    assert cluster.status()["state"] == "ready"


def test_the_admin_key_restarts_a_replica(cluster):
    [before] = cluster.status()["workers"]
    [after] = call(cluster, "POST", "/v1/cluster/restart", "admin", json={"name": before["replica"]}).json()["workers"]
    assert (after["state"], after["pid"] != before["pid"]) == ("ready", True)


def test_the_owner_stops_a_cluster_and_a_stream_that_outlasts_it_ends_with_an_error(monkeypatch):
    monkeypatch.delenv("PADDOCK_ADMIN_KEY", raising=False)
    with (
        Cluster(TINY, api_key="chat", served_model_name="tiny", drain_timeout=1, spares=False) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="chat", timeout=60) as client,
    ):
        refused = call(cluster, "POST", "/v1/cluster/stop", "chat")
        assert (refused.status_code, "PADDOCK_ADMIN_KEY" in refused.json()["error"]["message"]) == (403, True)

        endless = {"n": 128, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model="tiny", prompt="a", stream=True, **endless)
        next(stream)
        assert call(cluster, "POST", "/v1/cluster/stop", token_of(cluster)).json() == {}
        with pytest.raises(openai.APIError) as failure:
            list(stream)
        assert failure.value.type == "server_error"


def test_the_owners_token_is_not_offered_for_the_same_port_on_another_address(cluster):
    port = urlsplit(cluster.url).port
    assert owner_token(port, "127.0.0.1") and owner_token(port, "::1") is None
