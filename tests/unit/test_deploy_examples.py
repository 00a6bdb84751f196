"""What the examples for schedulers must say, which their validators do not check."""

import re

import yaml

from tests.cluster.harness import ROOT

FOLDER = ROOT / "examples/deploy"


def test_kubernetes_runs_the_image_that_the_dockerfile_builds_without_pulling_it():
    [built] = re.findall(r"docker build .* -t (\S+:\S+)", (FOLDER / "Dockerfile").read_text())
    objects = yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
    images = [(each["image"], each["imagePullPolicy"]) for pod in pods for each in pod["containers"]]
    assert images == [(built, "IfNotPresent")] * 2


def test_systemd_restarts_after_any_exit_however_long_an_outage_lasts():
    settings = dict(re.findall(r"^(\w+)=(.*)", (FOLDER / "paddock.service").read_text(), re.M))
    assert (settings["Restart"], settings["StartLimitIntervalSec"]) == ("always", "0")
    assert "RestartPreventExitStatus" not in settings
