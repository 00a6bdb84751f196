"""Who may use the model and who may control the cluster, for peers that a test on one host cannot be."""

import pytest

from launcher.frontend.errors import ApiError
from launcher.frontend.http.access import Access
from launcher.protocol.keys import hash_keys

REMOTE, OWNER = "192.0.2.7", "the owner's token"


def access_with(api_keys=(), admin_key=None, *, is_first_host=True):
    return Access(hash_keys(list(api_keys), admin_key), OWNER, is_first_host=is_first_host)


def status(check, key=None, peer="127.0.0.1", **headers):
    bearer = {"authorization": f"Bearer {key}"} if key else {}
    try:
        check({"host": "127.0.0.1:8000", **bearer, **headers}, peer)
    except ApiError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("api_keys", "admin_key", "use", "control"),
    [  # for no key, a wrong key, "chat" and "admin"
        ([], None, [200, 200, 200, 200], [200, 200, 200, 200]),
        (["chat"], None, [401, 401, 200, 401], [403, 403, 403, 403]),
        ([], "admin", [200, 200, 200, 200], [401, 401, 401, 200]),
        (["chat"], "admin", [401, 401, 200, 200], [401, 401, 403, 200]),
        (["chat"], "chat", [401, 401, 200, 401], [403, 403, 403, 403]),
        (["old", "chat"], "admin", [401, 401, 200, 200], [401, 401, 403, 200]),
        (["chat", "admin"], "admin", [401, 401, 200, 200], [403, 403, 403, 403]),
    ],
)
def test_keys(api_keys, admin_key, use, control):
    access = access_with(api_keys, admin_key)
    keys = [None, "wröng", "chat", "admin"]
    assert [status(access.check_use, key) for key in keys] == use
    assert [status(access.check_control, key) for key in keys] == control
    assert [status(access.check_use, **{"x-api-key": key or ""}) for key in keys] == use
    assert [status(access.check_control, **{"x-api-key": key or ""}) for key in keys] == control
    assert status(access.check_use, OWNER) == status(access.check_control, OWNER) == 200


def test_the_admin_key_works_from_anywhere():
    assert status(access_with([], "admin").check_control, "admin", REMOTE, host="paddock.example") == 200


def test_a_joined_host_gives_control_to_the_admin_key_alone():
    keyless, keyed = (access_with(["chat"] if key else [], key, is_first_host=False) for key in (None, "admin"))
    assert [status(keyless.check_control, key) for key in (None, OWNER)] == [403, 403]
    assert [status(keyed.check_control, key) for key in (OWNER, "admin")] == [401, 200]
    assert status(keyed.check_use, OWNER) == 200


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({"peer": "::1", "host": "[::1]:8000"}, 200),
        ({"peer": "::ffff:127.0.0.1", "host": "localhost:8000"}, 200),
        ({"origin": "http://127.0.0.1:8000"}, 200),
        ({"peer": REMOTE}, 403),
        ({"peer": ""}, 403),
        ({"origin": "http://127.0.0.1:3000"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "page.example:8000", "origin": "http://page.example:8000"}, 403),
        ({"host": "localhost.page.example"}, 403),
        ({"host": "["}, 403),
        ({"host": ""}, 403),
    ],
)
def test_without_keys_control_is_for_this_host_and_no_foreign_page(request_fields, expected):
    assert status(access_with().check_control, **request_fields) == expected
