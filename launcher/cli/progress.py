"""The progress bar of the commands that send many requests."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, done: int = 0, failures: int = 0) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call as each request ends, with whether it failed. Only a terminal gets the bar."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), "gone,")
    left = (progress.TimeRemainingColumn(), "left", "{task.description}")
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, *left, console=terminal, refresh_per_second=2, transient=True) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(failed: bool) -> None:
            nonlocal failures
            if failed:
                failures += 1
            bar.update(task, advance=1, description=f"[red]{failures} failed" if failures else "")

        yield advance
