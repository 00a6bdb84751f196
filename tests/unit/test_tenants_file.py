import pytest

from ipc.codec import encode
from ipc.errors import Refused
from launcher.frontend.http.access import Access
from launcher.protocol.keys import hash_keys
from launcher.protocol.tenants import MAX_SALT_CHARACTERS, Tenant
from launcher.settings.tenants_file import NamedTenant, read_tenants

FILE = """\
version: 1
tenants:
  chat:
    keys: [secret-1, 007]
    weight: 3
  batch:
    keys: secret-2
    max-concurrency: "8"
    share_cache: yes
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
        return read_tenants(str(tmp_path / "tenants.yaml"))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_it_was_meant(read, encoding):
    assert read(FILE.replace("\n", "\r\n"), encoding) == [
        NamedTenant("chat", ("secret-1", "007"), weight=3),
        NamedTenant("batch", ("secret-2",), max_concurrency=8, share_cache=True),
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("version: 1", "version: 2", "line 1: .*`version: 1`"),
        ("version: 1\n", "", "line 1: .*`version: 1`"),
        (FILE[FILE.index("  chat") :], "", "line 1: `tenants` must have"),
        ("weight: 3", "weight: 0", "line 5: `weight` must be"),
        ("weight: 3", "weight: nan", "line 5: `weight` must be"),
        ("weight: 3", "weight: secret-3", "line 5: `weight` must be"),
        ("weight: 3", "secret-3: 3", "line 5: one of keys, weight"),
        ("weight: 3", "keys: secret-3", "line 5: `keys` is set twice"),
        ('"8"', "0", "line 8: `max_concurrency` must be"),
        ("secret-2", "secret-1", "line 7: this key is also at line 4"),
        ("secret-2", "secret-2, secret-3", "line 7: a key is one word"),
        ("secret-2", "", "line 6: this tenant needs `keys`"),
        ("secret-2", "*secret-2", "not valid YAML at line 7"),
        ("batch", "chat", "line 6: this name is taken"),
        ("batch", "key-1", "line 6: this name is taken"),
        ("batch", "secret-1", "line 6: this name is also a key"),
        ("batch", '"a\\e[0m"', "line 6: a name has"),
        ("    weight", "\tweight", "not valid YAML at line 5"),
        (FILE, "", "is empty"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_no_key_is_shown(read, right, wrong, error):
    with pytest.raises(Refused, match=error) as refusal:
        read(FILE.replace(right, wrong))
    assert "secret" not in str(refusal.value).partition("tenants.yaml")[2]


def test_each_key_is_a_tenant_and_only_named_ones_have_a_cache_of_their_own(read):
    keys = hash_keys(["one", "secret-2", "three"], "root", read(FILE))
    access = Access(keys, "owner", is_first_host=True)
    sent = ("one", "three", "secret-1", "007", "secret-2", "root", "owner")
    tenants = [access.check_use({"x-api-key": key}, "") for key in sent]
    assert [each.name for each in tenants] == ["key-1", "key-3", "chat", "chat", "batch", "admin", "admin"]
    assert [each.name for each in (*tenants, Tenant()) if each.salt("s") != "s"] == ["chat", "chat"]
    assert len(tenants[2].salt("")) > MAX_SALT_CHARACTERS and b"secret" not in encode(keys)
    assert hash_keys([], "secret-2", read(FILE)).admin is None
