"""What the benchmarks share: a server under test, loaded by the code of `paddock bench`."""

import argparse
import asyncio
import atexit
import http.client
import json
import os
import random
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ipc.command import python_command
from launcher.cli.bench.load import run_load
from launcher.cli.bench.report import summarize
from launcher.cli.bench.stream import Stream
from launcher.cli.bench.workloads import WORKLOADS
from launcher.cli.endpoint import Endpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PADDOCK = shlex.join(python_command("launcher"))
TIMEOUT_S = 900
ROOT = Path(__file__).parents[1]
TINY_MODELS = ROOT / "tests/data/models"
NO_DRAFTS = """--speculative-config '{"method": "none"}'"""
ECHO = f"--runner examples.echo_runner:EchoRunner {NO_DRAFTS}"  # It computes next to nothing, and needs no Paddle.
TOY = "toy"  # a model of random weights that is written on the spot. Each word is one token, and each token has text.

for ending in (signal.SIGTERM, signal.SIGHUP):  # Unwind, or a server in a session of its own would be left running.
    signal.signal(ending, signal.default_int_handler)


def cpu_name():
    line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return f"{line.partition(': ')[2]}, {len(os.sched_getaffinity(0))} cores"


def print_machine():
    print(cpu_name(), flush=True)


def make_parser(description, model=MODEL):
    """With the options that the scripts share. `model` is the default, or None for a script that takes no model."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a short trial on a tiny model; its figures mean nothing")
    if model:
        parser.add_argument("--model", default=model, help="a hub name or a folder. Default: %(default)s")
        parser.add_argument("--flags", default="", help="more flags for `paddock serve`")
    return parser


def start(parser, **quick_defaults):
    """Prints the machine, and returns the arguments. With --quick, those not given are from `quick_defaults`."""
    if parser.parse_args().quick:
        if parser.get_default("model"):
            parser.set_defaults(model=TOY)
        parser.set_defaults(**quick_defaults)
    arguments = parser.parse_args()
    print_machine()
    if "model" in arguments:
        arguments.model = model_folder(arguments.model)
    return arguments


def spread(values, form, unit=""):
    """The median and the range, as in `131 ms (120 to 193)`."""
    median, low, high = (format(each(values), form) for each in (statistics.median, min, max))
    return f"{median}{unit} ({low} to {high})"


def model_folder(model):
    """`model` is a folder, a name on the hub, or `TOY`."""
    if Path(model).is_dir():
        return Path(model).resolve()
    # The imports are late since this process would otherwise share their pages with a server, and lower its PSS.
    if model == TOY:
        from shapes import write_random_model

        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder)
        write_random_model(folder, TOY, layers=1)
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


def fresh_prompt(length):
    return random.choices(range(1000, 30000), k=length)


def wait_until(condition, timeout_s=TIMEOUT_S, every_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(every_s)


class Server:
    """Runs a command that has `{port}` in it and serves a model named `peer`, until the `with` block ends."""

    def __init__(self, command, key=None, cwd=None):
        self._key, self._cwd = key, cwd
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._command = shlex.split(command.replace("{port}", str(self.port)))
        self.url = f"http://127.0.0.1:{self.port}"
        self._endpoint = Endpoint(self.url, key, timeout_s=TIMEOUT_S)

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            self._command, cwd=self._cwd, stdout=self._log, stderr=self._log, start_new_session=True
        )
        try:
            wait_until(self._is_healthy)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failed, *_):
        processes = self.processes()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in processes:  # Some have left the group.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        with self._log:
            self._log.seek(0)
            if failed:
                print(self._log.read()[-4000:].decode(errors="replace"), file=sys.stderr)

    def processes(self):
        """The command's own comes first."""
        if self.process.poll() is not None:
            return []
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def _is_healthy(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command[0]} ended with status {self.process.returncode}")
        with suppress(OSError), self.request("/health") as response:
            return response.status == 200

    def request(self, path, body=None, key=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if key := key or self._key:
            headers["Authorization"] = f"Bearer {key}"
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        return connection.getresponse()

    def complete(self, prompt, max_tokens, stream=None, **fields):
        """Raises unless every token arrives."""
        stream = stream or Stream()
        asyncio.run(stream.run(self._endpoint, {"model": "peer", "prompt": prompt, "max_tokens": max_tokens} | fields))
        if stream.error or (stream.prompt_tokens, stream.output_tokens) != (len(prompt), max_tokens):
            raise RuntimeError(stream.error or f"{stream.prompt_tokens} tokens in and {stream.output_tokens} out")
        return stream

    def bench(self, name, fields=None, chat=False, **changes):
        """What `paddock bench --json` prints. `changes` are to the named `Workload`. Raises if a request fails."""
        workload = replace(WORKLOADS[name], **changes)
        summary = summarize(
            asyncio.run(run_load(self._endpoint, workload, {"model": "peer"} | (fields or {}), chat=chat))
        )
        if summary["failed"]:
            raise RuntimeError(summary["errors"])
        return summary

    def run_workload(self, name, fields=None, **changes):
        """Tokens a second: of the prompts for `prefill`, of the output for the others."""
        return self.bench(name, fields, **changes)[
            "prompt_tokens_per_s" if name == "prefill" else "output_tokens_per_s"
        ]


class Paddock(Server):
    def __init__(self, flags="", model=MODEL, key=None):
        if "--speculative-config" not in flags:  # Answers to random prompts repeat themselves, which flatters drafts.
            flags += f" {NO_DRAFTS}"
        serve = f"{PADDOCK} serve {shlex.quote(str(model))} --served-model-name peer --port {{port}}"
        super().__init__(f"{serve} {flags}", key, cwd=ROOT)  # A worker looks for its runner in the working folder.

    def status(self):
        with self.request("/v1/cluster") as response:
            return json.load(response)

    def front_end(self):
        return psutil.Process(self.status()["front_ends"][0]["pid"])

    def settle(self):
        """Wait until all is ready and idle, and the spares have done their imports."""

        def is_settled():
            status = self.status()
            used = sum(pool["used_blocks"] for manager in status["cache_managers"] for pool in manager["pools"])
            spares = [*status["spares"], status["controller"]["spare"]]
            has_spares = status["spares"] and all(spare and spare["state"] == "ready" for spare in spares)
            return status["state"] == "ready" and not used and (has_spares or "--no-spares" in self._command)

        wait_until(is_settled, 120, every_s=0.2)


def serve(arguments, flags="", key=None):
    """A cluster with a script's --model and --flags."""
    return Paddock(f"{flags} {arguments.flags}", arguments.model, key)
