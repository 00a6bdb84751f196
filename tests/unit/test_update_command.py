import json

import pytest

from launcher.cli.commands.update import with_absolute_paths


@pytest.mark.parametrize("drafts", ['{"model": "draft"}', {"Model": "./draft"}], ids=["flag", "config file"])
def test_local_paths_are_made_absolute_for_the_cluster(tmp_path, monkeypatch, drafts):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "draft"):
        (tmp_path / name).mkdir()
    sent = with_absolute_paths({"model": "model", "chat_template": "{{ messages }}", "speculative_config": drafts})
    assert (sent["model"], sent["chat_template"]) == (str(tmp_path / "model"), "{{ messages }}")
    assert json.loads(sent["speculative_config"])["model"] == str(tmp_path / "draft")


@pytest.mark.parametrize("drafts", ["none", "{broken", '{"method": "ngram"}'])
def test_other_values_reach_the_cluster_as_given(drafts):
    settings = {"model": "owner/name", "speculative_config": drafts}
    assert with_absolute_paths(settings) == settings
