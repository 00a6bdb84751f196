"""What the benchmarks share: a server under test, a streaming client, and the four workloads."""

import http.client
import json
import math
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT_S = 900


class Workload(NamedTuple):
    clients: int
    requests: int
    shared_tokens: int
    own_tokens: int
    output_tokens: int


WORKLOADS = {
    "single": Workload(1, 4, 0, 32, 128),
    "batch": Workload(32, 64, 0, 128, 128),
    "prefill": Workload(4, 12, 0, 2048, 1),
    "shared": Workload(8, 32, 1536, 64, 32),
}


def print_machine():
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    print(f"{cpu.partition(': ')[2]}, {len(os.sched_getaffinity(0))} cores", flush=True)


def fresh_prompt(length):
    return random.choices(range(1000, 30000), k=length)


def percentile(values, percent):
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def wait_until(condition, timeout_s=TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


@dataclass
class Stream:
    sent: float = 0.0
    arrivals: list = field(default_factory=list)  # `time.perf_counter()` at each chunk
    tokens: list = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def first_token_s(self):
        return self.arrivals[0] - self.sent


class Server:
    """Runs a command that has `{port}` in it and serves a model named `peer`, until the `with` block ends."""

    def __init__(self, command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._command = shlex.split(command.replace("{port}", str(self.port)))

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        self.started = time.perf_counter()
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, start_new_session=True)
        try:
            wait_until(self._is_healthy)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failed, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with self._log:
            self._log.seek(0)
            if failed:
                print(self._log.read()[-4000:].decode(errors="replace"), file=sys.stderr)

    def _is_healthy(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command[0]} ended with status {self.process.returncode}")
        with suppress(OSError), self.request("/health") as response:
            return response.status == 200

    def request(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        return connection.getresponse()

    def complete(self, prompt, max_tokens, stream=None, **fields):
        """Raises unless every token arrives."""
        stream, usage = stream or Stream(), {}
        body = {"model": "peer", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | fields
        stream.sent = time.perf_counter()
        with self.request("/v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    usage = event.get("usage") or usage
                    for choice in event["choices"]:
                        stream.arrivals.append(time.perf_counter())
                        stream.tokens += choice.get("token_ids") or []
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), max_tokens):
            raise RuntimeError(f"HTTP {response.status}, with the usage {usage}")
        stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return stream

    def run_workload(self, name):
        """Tokens a second: of the prompts for `prefill`, of the output for the others."""
        workload = WORKLOADS[name]
        prefix = fresh_prompt(workload.shared_tokens)
        prompts = [prefix + fresh_prompt(workload.own_tokens) for _ in range(workload.requests)]
        start = time.perf_counter()
        with ThreadPoolExecutor(workload.clients) as pool:
            list(pool.map(lambda prompt: self.complete(prompt, workload.output_tokens), prompts))
        tokens = workload.own_tokens if name == "prefill" else workload.output_tokens
        return workload.requests * tokens / (time.perf_counter() - start)


class Paddock(Server):
    def __init__(self, flags=""):
        python = shlex.quote(sys.executable)
        super().__init__(f"{python} -P -m launcher serve {MODEL} --served-model-name peer --port {{port}} {flags}")

    def status(self):
        with self.request("/v1/cluster") as response:
            return json.load(response)

    def settle(self):
        """Wait until all is ready and idle, and the spares have done their imports."""

        def is_settled():
            status = self.status()
            used = sum(pool["used_blocks"] for manager in status["cache_managers"] for pool in manager["pools"])
            spares = {spare["state"] for spare in status["spares"]}
            return status["state"] == "ready" and not used and (spares == {"ready"} or "--no-spares" in self._command)

        wait_until(is_settled, 120)
