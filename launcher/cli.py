"""The `paddock` command."""

import inspect
import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from setproctitle import setproctitle

from ipc.errors import Refused
from launcher.client import ClusterError, call
from launcher.config import Config, flag, make_config, read_config_file
from launcher.console import printable

app = typer.Typer(
    help="Paddock runs a language model on a cluster of workers, and keeps it serving when one dies.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
Url = Annotated[str, typer.Option(help="The cluster's address.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Count = Annotated[int | None, typer.Option(help="The new number of replicas.")]
_DEFAULT_URL = "http://127.0.0.1:8000"
_CHANGE_TIMEOUT_S = 3600.0  # The launcher keeps the closer deadlines.


def serve(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags win over it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")] = False,
    as_json: Json = False,
    owner_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    **flags: Any,
) -> None:
    """Start a cluster, and serve the OpenAI API."""
    for number in (signal.SIGINT, signal.SIGTERM):  # until there is something to drain
        signal.signal(number, lambda *_: os._exit(0))
    setproctitle("paddock: launcher")  # At once, to take any key or password out of `ps`.
    # Imported here, so that the other commands start without them.
    from cache_manager.stores.registry import check_store
    from launcher import serve as server
    from launcher.plan import resolve

    try:
        settings = {name: value for name, value in (flags | {"model": model}).items() if value is not None}
        if owner_fd is not None:
            with open(owner_fd, "rb", closefd=False) as line:
                settings = json.loads(line.readline())
            config = Path(settings.pop("config")) if "config" in settings else None
        from_environment = {"api_key": key} if (key := os.environ.get("PADDOCK_API_KEY")) else {}
        resolved = resolve(make_config((read_config_file(config) if config else {}) | from_environment | settings))
        if resolved.kvcache_storage_backend:
            sys.path.append(os.getcwd())  # as in the children
            check_store(resolved.kvcache_storage_backend, resolved.kvcache_storage_url)
        if dry_run:
            _print_plan(resolved, as_json)
        elif as_json:
            raise Refused("--json is for the plan: add --dry-run.")
        else:
            server.serve(resolved, owner_fd)
    except (Refused, server.Failed) as error:
        if owner_fd is not None:
            with suppress(OSError):
                os.write(owner_fd, json.dumps({"error": str(error)}).encode() + b"\n")
        _exit(2 if isinstance(error, Refused) else 1, str(error))
    _exit(0)


def _add_settings_as_flags() -> None:
    """Each field of `Config` is a flag. Values go on as text, so that flags and files get the same checks."""
    own = list(inspect.signature(serve).parameters.values())[:-1]
    for name, field in Config.model_fields.items():
        if name == "model":
            continue
        is_switch = field.annotation is bool
        names = f"{flag(name)}/{flag('no_' + name)}" if is_switch else flag(name)
        default = "" if field.default in (None, "") else f" Default: {'on' if is_switch else field.default}."
        option = typer.Option(None, names, help=f"{field.description}{default}", metavar="VALUE", show_default=False)
        kind = bool | None if is_switch else str | None
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        serve.__annotations__[name] = kind
    serve.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]


_add_settings_as_flags()
app.command()(serve)


def _print_plan(config: Config, as_json: bool) -> None:
    from launcher.machine import allowed_cores
    from launcher.model_files import load_served_model, prepare_model
    from launcher.plan import lay_out, list_devices
    from launcher.reports import describe_plan, format_plan

    cores = allowed_cores()
    plans = lay_out(config, list_devices(config, cores), cores)
    files = prepare_model(config, weights=False)
    load_served_model(config, files)  # It refuses a bad tokenizer or template, as a real start would.
    plan = describe_plan(config.model_copy(update={"max_model_len": files.max_model_len}), plans)
    print(json.dumps(plan, indent=2) if as_json else format_plan(plan))


@app.command()
def status(url: Url = _DEFAULT_URL, as_json: Json = False) -> None:
    """Show a cluster's processes and pools. The exit status is 0 only if it is ready."""
    snapshot = _call(url, "", None, 10)
    _print_status(snapshot, as_json)
    _exit(0 if snapshot["state"] == "ready" else 1)


@app.command()
def stop(url: Url = _DEFAULT_URL) -> None:
    """Let open requests finish, then stop a cluster."""
    _call(url, "/stop", {}, 10)
    deadline = time.monotonic() + _CHANGE_TIMEOUT_S
    with suppress(ClusterError):
        while _call(url, "", None, 10)["state"] == "draining":
            if time.monotonic() > deadline:
                _exit(1, f"The cluster at {url} is still draining.")
            time.sleep(0.05)
    print("Stopped.")


@app.command()
def restart(
    name: Annotated[str | None, typer.Argument(help="A replica, such as mixed-0. Default: each in turn.")] = None,
    url: Url = _DEFAULT_URL,
) -> None:
    """Replace replicas one at a time, with no failed request. This also brings back one that was given up."""
    _print_status(_call(url, "/restart", {"name": name}, _CHANGE_TIMEOUT_S), False)


@app.command()
def scale(
    data_parallel_size: Count = None, prefill: Count = None, decode: Count = None, url: Url = _DEFAULT_URL
) -> None:
    """Change the number of replicas in a running cluster."""
    body = {"data_parallel_size": data_parallel_size, "prefill": prefill, "decode": decode}
    _print_status(_call(url, "/scale", body, _CHANGE_TIMEOUT_S), False)


def _call(url: str, path: str, body: dict[str, Any] | None, timeout_s: float) -> dict[str, Any]:
    key = os.environ.get("PADDOCK_ADMIN_KEY") or os.environ.get("PADDOCK_API_KEY")
    return call(url, f"/v1/cluster{path}", body, key=key, timeout_s=timeout_s)


def _print_status(snapshot: dict[str, Any], as_json: bool) -> None:
    from launcher.reports import format_status

    print(json.dumps(snapshot, indent=2) if as_json else format_status(snapshot))


def _exit(status: int, error: str | None = None) -> NoReturn:
    logging.shutdown()
    if error:
        print(f"paddock: {printable(error)}", file=sys.stderr)
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    os._exit(status)  # A download's threads must not keep a stopped launcher alive.


def _print_version(asked: bool) -> None:
    if asked:
        print(f"paddock {metadata.version('paddock')}")
        _exit(0)


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Typer takes the options that come before a command from here."""


def main() -> None:
    if not sys.platform.startswith("linux"):
        _exit(2, "Paddock runs on Linux only.")
    try:
        _exit(app(sys.argv[1:] or ["--help"], prog_name="paddock", standalone_mode=False) or 0)
    except ClusterError as error:
        _exit(2 if error.http_status == 400 else 1, str(error))
    except typer.TyperException as error:
        _exit(2, f"{error.format_message()} (see --help)")
