"""A config file's values mean what they would as flags, however they are quoted."""

import pytest

from ipc.errors import Refused
from launcher.settings.config import make_config
from launcher.settings.config_file import read_config_file
from launcher.settings.speculation import read_speculative_config


def read(tmp_path, line):
    (tmp_path / "c.yaml").write_text(f"model: m\n{line}\n", encoding="utf-8")
    return make_config(read_config_file(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ('version: "1"', {}),
        ("version: '1.0'", {}),
        ('port: "80"', {"port": 80}),
        ('spares: "False"', {"spares": False}),
        ('swap_space: "0.5"', {"swap_space": 0.5}),
        ('max_model_len: ""', {}),
        ('use_cudagraph: "null"', {}),
        ('device_ids: "[0, 1]"', {"device_ids": [0, 1]}),
        ("""allowed_media_domains: '["a.example"]'""", {"allowed_media_domains": ["a.example"]}),
        ("""allowed_origins: '["https://A.example/", "*"]'""", {"allowed_origins": ["https://a.example", "*"]}),
        ('allowed_origins: "[]"', {}),
        ("speculative-config:\n  model: small", {"speculative_config": '{"method": "draft_model", "model": "small"}'}),
        ("""speculative_config: '{"method": "none"}'""", {"speculative_config": {"method": "none"}}),
        (
            'speculative_config: {method: ngram, num_speculative_tokens: "4"}',
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}},
        ),
        ("max_num_seqs: 010", {"max_num_seqs": 10}),
        ("revision: 2025-01-31", {"revision": "2025-01-31"}),
        ("served_model_name: no", {"served_model_name": "no"}),
        ('api_key: "null"', {"api_key": "null"}),
        ('api_key: "[a, b]"', {"api_key": ["[a, b]"]}),
        ("api_key: a,b", {"api_key": ["a,b"]}),
        ("api_key: [007, no, 1.50]", {"api_key": ["007", "no", "1.50"]}),
        ("served-model-name:\n  - a\n  - 2025-01-31", {"served_model_name": ["a", "2025-01-31"]}),
    ],
)
def test_a_value_is_read_as_meant(tmp_path, line, settings):
    assert read(tmp_path, line) == make_config({"model": "m"} | settings)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('version: "2"', "version '2'"),
        ('api_key: ""', "--api-key"),
        ("api_key: []", "at least one"),
        ("api_key: [secret, null]", "--api-key cannot be that"),
        ("served_model_name: [a, [b]]", "--served-model-name"),
        ("speculative_config: ngram", "not JSON"),
        ("speculative_config: [ngram]", "should be an object"),
        ("speculative_config: {}", "needs a method"),
        ("speculative_config: {method: eagle3, model: m}", "no method 'eagle3'. Use ngram"),
        ("speculative_config: {method: [ngram]}", "no method"),
        ("speculative_config: {method: ngram, prompt_lookup_max: 4}", "no key 'prompt_lookup_max'. Give only"),
        ("""speculative_config: '{"method": "none", "Method": "ngram"}'""", "'method' twice"),
        ("speculative_config: {method: ngram, model: m}", "takes no model"),
        ("speculative_config: {method: draft_model}", "needs a model"),
        *[(f"speculative_config: {{model: m, num_speculative_tokens: {n}}}", "1 to 31") for n in (0, 32, 1.5, "true")],
        ("hang_timeout: 1:30", "cannot be '1:30'"),
        ("port:\xa01\nhost: a", "no-break space"),
    ],
)
def test_an_unclear_value_is_refused(tmp_path, line, cause):
    with pytest.raises(Refused, match=cause):
        read(tmp_path, line)


@pytest.mark.parametrize("given", [{"Method": "NGRAM"}, {"method": "ngram_match"}, {"model": "[ngram]"}])
def test_other_spellings_of_ngram(given):
    config = read_speculative_config(given | {"num-speculative-tokens": 3})
    assert (config.method, config.model, config.num_speculative_tokens) == ("ngram", None, 3)
