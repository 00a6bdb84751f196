"""`paddock run-batch`."""

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from setproctitle import setproctitle

from ipc.errors import Refused
from launcher.cli.commands.common import DEFAULT_URL, check_positive, leave
from launcher.cli.commands.settings import ConfigFile, gather_config, with_settings_as_flags
from launcher.log.console import printable

if TYPE_CHECKING:
    from launcher.cli.batch.results import OutputFile

_INTERRUPTED = 130  # the exit status, as a shell gives for Ctrl-C


@with_settings_as_flags
def run_batch(
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="The requests, in OpenAI's batch JSONL format.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="The results. Requests that it already answers are skipped.")
    ],
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Start a cluster with this model for the batch.")
    ] = None,
    url: Annotated[str | None, typer.Option(help=f"A running cluster's address. Default: {DEFAULT_URL}.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            help="The most requests to keep open at once. Default: enough to fill the cluster.", min=1, max=10_000
        ),
    ] = None,
    request_timeout: Annotated[
        float, typer.Option(help="The seconds that a request may take, and for which a 429 is retried.")
    ] = 3600,
    retry_timeout: Annotated[
        float, typer.Option(help="The seconds for which a 502, 503, 504 or broken connection is retried.")
    ] = 60,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Run a file of requests. It uses a running cluster, or starts one from MODEL and the flags of serve."""
    setproctitle("paddock: run-batch")  # At once, to take any key or password out of `ps`.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    import asyncio

    from launcher.cli.batch.requests import open_input
    from launcher.cli.batch.results import BatchStopped, open_output
    from launcher.cli.batch.sender import Sender
    from launcher.cli.batch.session import Batch
    from launcher.cli.endpoint import Endpoint
    from launcher.client.cluster import Cluster

    settings = {name: value for name, value in (flags | {"model": model}).items() if value is not None}
    key = (os.environ.get("PADDOCK_API_KEY") or os.environ.get("PADDOCK_ADMIN_KEY", "")).strip()
    output = None
    try:
        check_positive(request_timeout=request_timeout, retry_timeout=retry_timeout)
        if (settings or config) and (url or not (model or config)):
            raise Refused(
                "Give either MODEL and the flags of serve, or the --url of a running cluster. "
                "That one's key goes in PADDOCK_API_KEY."
            )
        own = gather_config(config, settings) if settings or config else None
        with ExitStack() as stack:
            output = stack.enter_context(open_output(output_file, stack.enter_context(open_input(input_file))))
            if 0 < output.done < output.total:
                print(f"Going on after {output.done} of {output.total} requests.", file=sys.stderr)
            if output.done < output.total:
                if own:
                    url = stack.enter_context(Cluster(**settings | {"model": own.model}, config=config)).url
                    key = own.api_key[0] if own.api_key else ""
                endpoint = Endpoint(url or DEFAULT_URL, key)
                endpoint.prepare()
                asyncio.run(Batch(output, Sender(endpoint, request_timeout, retry_timeout), concurrency).run())
    except BatchStopped as stop:
        leave(1, f"{stop} {_how_to_go_on(output)}")
    except KeyboardInterrupt:
        leave(_INTERRUPTED, f"Interrupted. {_how_to_go_on(output)}")
    summary = f"{output.done - output.failed} of {output.total} requests succeeded. The results are in {output.path}."
    failures = f"\n{output.failed} failed, the first with this error. {output.first_error}" if output.failed else ""
    print(printable(summary + failures), file=sys.stderr)


def _how_to_go_on(output: "OutputFile | None") -> str:
    done = f"{output.done} of {output.total} requests have their result. " if output else ""
    return f"{done}Run the same command again to go on."
