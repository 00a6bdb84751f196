"""Run a cluster from Python."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, overload

from typing_extensions import Self

from launcher.client.calls import ClusterError, StartFailed, call

# This takes the working folder off the path, as ipc/command.py does. This package may not import that module.
_RUN_PADDOCK = "import sys; sys.path[:] = filter(None, sys.path); import launcher.__main__"
_CALL_TIMEOUT_S = 3600.0
_EXIT_GRACE_S = 20.0


class Cluster:
    """`with Cluster(model, data_parallel_size=2) as cluster:` runs `paddock serve` until the block ends.

    The keywords are the flags of `paddock serve`, with underscores; the port defaults to a free one. A cluster that
    cannot start, and a request that fails, raise `RuntimeError` with the cause. The cluster ends with this process.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = {name: value for name, value in settings.items() if value is not None}
        self._settings: dict[str, Any] = {"model": model, "port": 0} | given
        self._url: str | None = None

    @property
    def url(self) -> str:
        if self._url is None:
            raise ClusterError("The cluster is not running: use it in a `with` block.")
        return self._url

    def __enter__(self) -> Self:
        settings = json.dumps(self._settings, default=os.fspath).encode() + b"\n"
        self._line, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", _RUN_PADDOCK, "serve", "--owner-fd", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        try:
            self._line.sendall(settings)
            with self._line.makefile("rb") as replies:  # The launcher keeps the start-up's deadlines.
                reply = json.loads(replies.readline() or b"{}")
        except BaseException:
            self.__exit__()
            raise
        if "url" not in reply:
            self.__exit__()
            cause = reply.get("error", "The launcher ended before the cluster was ready.")
            raise StartFailed(cause, self._process.returncode)
        self._url = reply["url"]
        return self

    def __exit__(self, *_exception: object) -> None:
        self._url = None
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)  # unlike `close`, also when a forked process holds a copy
        self._line.close()
        try:
            self._process.wait(float(self._settings.get("drain_timeout", 30)) + _EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    @overload
    def generate(self, prompt: str | list[int], **fields: Any) -> str: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **fields: Any) -> list[str]: ...

    def generate(self, prompt: str | list[Any], **fields: Any) -> str | list[str]:
        """The text that continues a prompt, which is a string or token ids. A list of prompts gives a list of texts.

        `fields` are those of `/v1/completions`, such as `max_tokens`.
        """
        texts = [str(choice["text"]) for choice in self._complete("/v1/completions", fields | {"prompt": prompt})]
        return texts[0] if isinstance(prompt, str) or isinstance(prompt[0], int) else texts

    def chat(self, messages: str | list[dict[str, Any]], **fields: Any) -> str:
        """The assistant's answer. A string stands for one message from the user."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        [choice] = self._complete("/v1/chat/completions", fields | {"messages": messages})
        return str(choice["message"]["content"] or "")

    def status(self) -> dict[str, Any]:
        """The body of `/v1/cluster`."""
        return self._call("/v1/cluster", None)

    def _complete(self, path: str, body: dict[str, Any]) -> Any:
        if body.get("stream") or body.get("n", 1) != 1 or body.get("tools"):
            raise ValueError(
                "This returns one whole text: for `stream`, `n` or `tools`, point an OpenAI client at `url`."
            )
        return self._call(path, {"model": self.status()["model"]} | body)["choices"]

    def _call(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        keys = self._settings.get("api_key")
        key = keys[0] if isinstance(keys, list | tuple) else keys
        return call(self.url, path, body, key=key, timeout_s=_CALL_TIMEOUT_S)
