"""The OpenAPI document against the routes and their real replies."""

import json
from unittest.mock import Mock

import jsonschema
import pytest

from launcher.frontend.http.control import ControlRoutes
from launcher.frontend.http.routes import Routes
from launcher.frontend.http.views import Views
from tests.chats import TOOLS
from tests.cluster.harness import HTTP, Server

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 60, "logprobs": True, "top_logprobs": 1}
CHAT |= {"tools": TOOLS, "tool_choice": "required", "return_token_ids": True, "user": "u", "n": None}
COMPLETION = {"prompt": [[20, 21], "a b"], "logprobs": 1, "stop": "x", "return_token_ids": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def server():
    with Server(runner="tests.cluster.scripted:ScriptedRunner", spares=False) as each:
        yield each


@pytest.fixture(scope="module")
def document(server):
    return HTTP.get(f"{server.url}/openapi.json").raise_for_status().json()


def fits(document, value, schema):
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(value)


def test_it_lists_every_route_and_no_other(document):
    routes = Routes(Mock(), Mock())
    Views(Mock()).add_to(routes, Mock())
    ControlRoutes(Mock(), routes).add_to(Mock())
    served = {(route.path_format, method.lower()) for route in routes._starlette.routes for method in route.methods}
    listed = {(path, method) for path, methods in document["paths"].items() for method in methods}
    assert listed == {route for route in served if route[1] != "head"}


def test_each_page_is_as_described(server, document):
    for path, methods in document["paths"].items():
        if "get" in methods:
            response = HTTP.get(server.url + path.format(name="m"))
            kind = response.headers["content-type"].partition(";")[0]
            schema = methods["get"]["responses"][str(response.status_code)]["content"][kind]["schema"]
            assert fits(document, response.json() if kind == "application/json" else response.text, schema), path


@pytest.mark.parametrize(
    ("path", "body", "chunk"),
    [("/v1/chat/completions", CHAT, "ChatCompletionChunk"), ("/v1/completions", COMPLETION, "Completion")],
)
def test_requests_and_answers_are_as_described(server, document, path, body, chunk):
    operation = document["paths"][path]["post"]
    accepted = operation["requestBody"]["content"]["application/json"]["schema"]
    for fields, status in [({}, 200), ({"n": 0}, 400), ({"best_of": 2}, 400), ({"x": 1}, 400), ({"model": "x"}, 404)]:
        response = HTTP.post(server.url + path, json=body | fields)
        assert response.status_code == status and fits(document, body | fields, accepted) == (status == 200), fields
        described = operation["responses"][str(status)]["content"]["application/json"]["schema"]
        assert fits(document, response.json(), described)
    lines = HTTP.post(server.url + path, json=body | STREAM).iter_lines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert len(events) > 2 and all(fits(document, each, {"$ref": f"#/components/schemas/{chunk}"}) for each in events)


def test_a_request_id_is_made_safe_or_made_up_and_comes_back(server):
    def returned(path, given):
        return HTTP.post(server.url + path, json=COMPLETION | STREAM, headers=given).headers["x-request-id"]

    assert returned("/v1/completions", {"x-request-id": "job-7"}) == "job-7"
    assert returned("/missing", {"x-request-id": b"a <b>\xff" + b"c" * 200}) == "a__b__" + "c" * 122
    assert returned("/v1/completions", {}) != returned("/v1/completions", {})
