"""Progress with time left: a bar on a terminal, occasional lines in a batch job's log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from flowsiege._utils.messages import format_message

LOG_INTERVAL_SECONDS = 30


def log_message(text: str, *, quiet: bool) -> None:
    """Print `text` on standard error, unless `quiet`."""
    Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False).print(
        format_message(text), soft_wrap=True
    )


@contextmanager
def track_progress(
    label: str, total: int | None, done: int = 0, *, quiet: bool
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each finished unit of work.

    Args:
        label: Describes the work.
        total: The number of units, if it is known.
        done: The number of units that were finished before.
        quiet: Whether to show nothing.
    """
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(label, total=total, completed=done)
    started_at = logged_at = time.monotonic()
    count = done

    def advance_progress() -> None:
        nonlocal count, logged_at
        count += 1
        bar.advance(task)
        now = time.monotonic()
        if total and not is_interactive and (count == total or now - logged_at > LOG_INTERVAL_SECONDS):
            remaining = timedelta(seconds=round((now - started_at) / (count - done) * (total - count)))
            note = f"{remaining} left" if count < total else f"took {now - started_at:.0f} s"
            console.print(f"{label}: {count}/{total}, {note}", soft_wrap=True)
            logged_at = now

    if is_interactive and not quiet:
        with bar:
            yield advance_progress
    else:
        yield advance_progress
