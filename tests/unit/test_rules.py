"""What the table of rules logs and sets aside. tests/cluster/test_device_plans.py has its values."""

import logging

from launcher.model.files import prepare_model
from launcher.settings.config import Config, make_config
from launcher.settings.rules import reserved_bytes, resolve
from tests.cluster.harness import DATA


def resolved(**settings):
    return resolve(make_config({"model": str(DATA / "models/tiny-paddleocr_vl")} | settings))


def test_the_log_says_why_paddleocr_vl_has_no_prefix_cache_on_xpu(caplog):
    with caplog.at_level(logging.INFO, "launcher"):
        assert prepare_model(resolved(device="xpu")).settings.enable_prefix_caching is False
    (line,) = [message for message in caplog.messages if "prefix" in message]
    assert "--no-enable-prefix-caching: it is unproven for PaddleOCR-VL on XPU" in line


def test_another_host_reaches_the_same_settings_from_their_plain_values():
    settings = prepare_model(resolved(device="xpu")).settings.model_dump()
    assert prepare_model(Config(**settings)).settings.model_dump() == settings


def test_a_card_keeps_room_for_each_thing_that_will_need_it():
    bare = reserved_bytes(resolved(device="gpu", use_cudagraph=False))
    assert reserved_bytes(resolved(device="cpu", tensor_parallel_size=2)) == 0 < bare
    assert reserved_bytes(resolved(device="gpu")) > bare
    assert reserved_bytes(resolved(device="xpu", tensor_parallel_size=2)) > bare
    assert reserved_bytes(resolved(device="xpu", prefill=1, decode=1)) == 2 * bare
