"""Real clusters for tests, started through the command line."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from ipc.command import python_command

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
TINY = DATA / "models/tiny-llama"
HASH_RUNNER = "tests.cluster.runners:HashRunner"
GATED_PADDLE_RUNNER = "tests.cluster.gated_paddle:GatedPaddleRunner"
PADDOCK = python_command("launcher")
DEADLINE_S = 120
HTTP = httpx.Client(timeout=DEADLINE_S, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def wait_for(condition, what="a condition", timeout_s=DEADLINE_S):
    """Return the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started
        assert waited_s < timeout_s, f"timed out waiting for {what}"
        time.sleep(min(0.02 + waited_s / 10, 0.1))  # Asking takes the cores from what is awaited.
    return value


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def prompt(length, seed=0):
    """Ordinary tokens of the tiny models."""
    return random.Random(seed).choices(range(10, 380), k=length)


def flags(**settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if value is not None:
            words.append(f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name}={value}")
    return words


def paddock(*words, cwd=ROOT, env=None, command=PADDOCK):
    command = [*command, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=240)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def children(status):
    """The processes that have a name."""
    return [status["controller"], *status["front_ends"], *status["cache_managers"], *status["workers"]]


@dataclass
class Answer:
    """Two answers are equal when all that a client sees of them is, but for how much was cached."""

    choices: dict = field(default_factory=dict)
    usage: dict = field(default_factory=dict)
    cached_tokens: int = field(default=0, compare=False)
    comments: int = field(default=0, compare=False)

    @property
    def token_ids(self):
        return self.choices[0]["token_ids"]


class RequestFailed(Exception):
    pass


class Server:
    """`with Server(model, **flags) as server:` runs `paddock serve`. `wait=False` returns before it is ready."""

    def __init__(self, model=TINY, *, wait=True, env=None, cwd=ROOT, command=PADDOCK, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self.control = Path(self._folder.name)
        self._wait, self._cwd, self.url = wait, cwd, None
        self._command = [*command, "serve", str(model), *flags(**{"port": 0, "served_model_name": "m"} | settings)]
        self._env = os.environ | {"PADDOCK_TEST_CONTROL": str(self.control)} | (env or {})

    def __enter__(self):
        with (self.control / "log").open("w") as log:
            self.process = subprocess.Popen(self._command, cwd=self._cwd, env=self._env, stdout=log, stderr=log)
        try:
            if self._wait:
                self.wait_started()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failed, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if failed else DEADLINE_S)
        self.process.kill()
        self.process.wait()
        print(self.log)  # pytest shows it after a failure
        self._folder.cleanup()

    @property
    def log(self):
        return (self.control / "log").read_text()

    def wait_started(self):
        def announced():
            assert self.process.poll() is None, f"the launcher ended with status {self.process.returncode}"
            return re.search(r"ready: (http\S+)\n", self.log)

        self.url = wait_for(announced, "the cluster to start", 240)[1]

    def wait_exit(self):
        return self.process.wait(DEADLINE_S)

    def run(self, *words):
        return paddock(*words, "--url", self.url)

    # State

    def status(self):
        return HTTP.get(f"{self.url}/v1/cluster").raise_for_status().json()

    def child(self, name):
        return next(each for each in children(self.status()) if each["name"] == name)

    def total(self, counter, role=None):
        workers = self.status()["workers"]
        return sum(each[counter] for each in workers if each["rank"] == 0 and role in (None, each["role"]))

    def pools(self):
        return [pool for manager in self.status()["cache_managers"] for pool in manager["pools"]]

    def wait_state(self, state):
        wait_for(lambda: self.status()["state"] == state, f"the cluster to be {state}")

    def wait_idle(self):
        self.wait_state("ready")
        wait_for(lambda: not any(pool["used_blocks"] for pool in self.pools()), "used_blocks to be 0")

    def wait_restarts(self, name, count):
        wait_for(lambda: self.child(name)["restarts"] >= count, f"{name} to restart")
        self.wait_state("ready")

    # Faults

    def kill(self, name, number=signal.SIGKILL):
        os.kill(self.child(name)["pid"], number)

    def set(self, name, value):
        (self.control / "draft").write_text(json.dumps(value))
        (self.control / "draft").replace(self.control / name)

    @contextmanager
    def gate(self, position=0, *, place="step", rank=0, manner="patient"):
        """Hold the first worker that computes this position. Yields a function that waits for it, and gives its pid."""
        held = self.control / "held"
        held.unlink(missing_ok=True)
        self.set("gate", {"place": place, "position": position, "rank": rank, "manner": manner})
        try:
            yield lambda: int(wait_for(lambda: held.is_symlink() and os.readlink(held), "a worker at the gate"))
        finally:
            (self.control / "gate").unlink()

    # Requests

    def stream(self, prompt, **fields):
        body = {"model": "m", "prompt": prompt, "max_tokens": 24, "temperature": 0, "logprobs": 2, "ignore_eos": True}
        body |= {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
        return HTTP.stream("POST", f"{self.url}/v1/completions", json=body | fields)

    def ask(self, prompt, *, into=None, **fields):
        """One streamed completion. `into` is an `Answer` to watch while it grows."""
        answer = into or Answer()
        with self.stream(prompt, **fields) as response:
            if response.status_code != 200:
                raise RequestFailed(f"{response.status_code} {response.read().decode()}")
            for line in response.iter_lines():
                answer.comments += line.startswith(":")
                if line == "data: [DONE]":
                    return answer
                if line.startswith("data: "):
                    _add_event(answer, json.loads(line[6:]))
        raise RequestFailed("the stream was cut")

    def ask_all(self, requests):
        """Start each `(prompt, fields)` at once. Returns a function that waits for the answers."""
        futures = [in_background(self.ask, each, **fields) for each, fields in requests]
        return lambda: [future.result(DEADLINE_S) for future in futures]


def _add_event(answer, event):
    if "error" in event:
        raise RequestFailed(event["error"]["message"])
    if usage := event.get("usage"):
        answer.cached_tokens = usage.pop("prompt_tokens_details")["cached_tokens"]
        answer.usage = usage
    for delta in event["choices"]:
        empty = {"text": "", "token_ids": [], "token_logprobs": [], "top_logprobs": []}
        choice = answer.choices.setdefault(delta["index"], empty)
        choice["text"] += delta["text"]
        choice["token_ids"] += delta.get("token_ids") or []
        choice["finish_reason"] = delta["finish_reason"]
        for name in ("token_logprobs", "top_logprobs"):
            choice[name] += (delta.get("logprobs") or {}).get(name, [])


def varied_requests(count, prompt_len=100, max_tokens=60):
    """Greedy and sampled requests that between them use every kind of state that must survive a fault."""
    kinds = [
        {},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.8, "n": 2, "top_k": 40, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"temperature": 1.2, "repetition_penalty": 1.3, "logit_bias": {"50": 2}, "stop": ["never seen"]},
    ]
    fields = [{"seed": i, "max_tokens": max_tokens} | kinds[i % len(kinds)] for i in range(count)]
    return [(prompt(prompt_len + i % 7, seed=i), fields[i]) for i in range(count)]


def assert_conforms(url, reference_name):
    """Greedy answers are the reference's, with log-probabilities close to it. A near tie may flip, and ends a case."""
    model = HTTP.get(f"{url}/v1/models").json()["data"][0]["id"]
    errors = []
    for case in json.loads((DATA / f"{reference_name}.json").read_bytes())["cases"]:
        body = {"model": model, "temperature": 0, "max_tokens": len(case["token_ids"]), "return_token_ids": True}
        if "prompt" in case:
            reply = HTTP.post(f"{url}/v1/completions", json=body | {"prompt": case["prompt"], "logprobs": 0}).json()
            reply = choice = reply["choices"][0]
            logprobs = choice["logprobs"]["token_logprobs"]
        else:
            body |= {"messages": case["messages"], "logprobs": True}
            reply = HTTP.post(f"{url}/v1/chat/completions", json=body).json()
            choice = reply["choices"][0]
            logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert reply["prompt_token_ids"] == case["prompt_token_ids"], case["name"]
        for step, wanted in enumerate(case["token_ids"]):
            token, top = choice["token_ids"][step], dict(case["top5"][step])
            assert token in top and top[wanted] - top[token] <= 0.25, (case["name"], step)
            errors.append(abs(logprobs[step] - top[token]))
            if token != wanted:
                break
    assert max(errors) <= 0.25 and sum(errors) / len(errors) <= 0.06
