"""The commands' help, and the page of the manual that is made from it."""

import re

import pytest

from launcher.settings import help as help_texts
from launcher.settings.config import Config, flag, make_config
from launcher.settings.help import setting_help, show_value, split_help
from launcher.settings.rules import GPU, RULES, Rule, resolve, resolve_for_model
from tests.cluster.harness import paddock
from tests.make_flags_page import COMMAND, PAGE, make_page


def default_of(name):
    return split_help(setting_help(name))[1]


def test_the_page_of_flags_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == make_page(), f"{PAGE.name} is stale: run `{COMMAND}`"


def test_the_page_has_a_row_for_every_setting():
    listed = re.findall(r"^\| `--(?:\[no-\])?([a-z-]+)`", make_page().partition("## `paddock join`")[0], re.MULTILINE)
    assert {f"--{name}" for name in listed} >= {flag(name) for name in Config.model_fields if name != "model"}


def test_no_setting_states_two_defaults():
    assert [name for name in Config.model_fields if setting_help(name).count("Default:") > 1] == []


@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu"])
def test_the_help_gives_the_default_that_each_device_gets(device):
    settings = resolve_for_model(resolve(make_config({"model": "m", "device": device})), None)
    for name in {rule.setting for rule in RULES}:
        value, usual = show_value(getattr(settings, name)), default_of(name).partition(", but ")[0]
        assert usual == value or re.search(rf"{re.escape(value)} \([A-Z, ]*{device.upper()}", usual), name


def test_the_help_gives_the_exceptions_for_a_model_and_a_runner():
    assert default_of("enable_prefix_caching") == "on, but off for paddleocr_vl models on XPU"
    assert default_of("speculative_config").endswith(", but method none with a custom --runner on CPU")


def test_the_help_follows_a_change_of_the_rules(monkeypatch):
    monkeypatch.setattr(help_texts, "RULES", [Rule(GPU, "max_num_batched_tokens", 77, "a test"), *RULES])
    assert default_of("max_num_batched_tokens") == "512 (CPU) or 77 (GPU) or 2048 (XPU)"


def test_serve_prints_the_defaults_and_update_does_not():
    serve, update = (" ".join(paddock(command, "--help").stdout.split()) for command in ("serve", "update"))
    meaning, default = split_help(setting_help("max_num_batched_tokens"))
    assert f"{meaning} Default: {default}." in serve
    assert meaning in update and default not in update
