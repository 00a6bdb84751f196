"""Paddock serves when installed away from its checkout, from a folder that holds a user's own worker.py and ipc.py."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.cluster.harness import ROOT, Server, assert_conforms

SOURCES = ["launcher", "worker", "cache_manager", "ipc"]
PROJECT_FILES = ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command, **options):
    subprocess.run(command, check=True, timeout=280, **options)


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "clone"
    for name in SOURCES:
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, clone)
    return clone


def install(tmp_path, requirement, env=None):
    """Into a new environment that borrows this one's dependencies, but not its Paddock."""
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", "--no-deps", requirement, env=env
    )
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(tmp_path / "clone")
    (tmp_path / "home").mkdir()
    for name in ("worker.py", "ipc.py"):
        (tmp_path / "home" / name).write_text("raise SystemExit('this is a file of the user')")
    return venv / "bin"


def test_from_a_wheel(tmp_path, clone):
    # This is about what a wheel holds. Every other test runs the optimized build, which takes eight times as long.
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, clone]
    run(*build, env=os.environ | {"CC": str(compiler)})
    programs = install(tmp_path, next(tmp_path.glob("*.whl")))
    with Server(command=[programs / "paddock"], cwd=tmp_path / "home", spares=False) as server:
        assert_conforms(server.url, "tiny-llama")
        assert "profile: native" in server.log


def test_from_a_git_url_without_a_compiler(tmp_path, clone):
    run("git", "init", "-q", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "test", cwd=clone)
    programs = install(tmp_path, f"git+file://{clone}", env=os.environ | {"CC": "/no/compiler"})
    with Server(command=[programs / "python", "-m", "launcher"], cwd=tmp_path / "home", spares=False) as server:
        assert_conforms(server.url, "tiny-llama")
        assert "profile: Paddle's own ops" in server.log and "compiler" in server.log
