"""Show a running job on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from shardmill.report.outcomes import (
    change_lines,
    count,
    printable,
    short_plan,
    size,
    skipped_lines,
    unmatched_lines,
)
from shardmill.report.stages import STAGES
from shardmill.tasks.jobs.units import Outcome, ParallelStageName
from shardmill.worker.status import Status

_BAR_AFTER_SECONDS = 0.3  # A quicker job is over before the bar's library would have loaded.
_LINE_EVERY_SECONDS = 5


def say(*lines: str) -> None:
    """Print lines on standard error, with control characters escaped."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def follow(
    statuses: Iterable[Status], *, visible: bool = True, with_plan: bool = True, with_changes: bool = False
) -> Outcome:
    """Show a job's statuses until one has the outcome, and return that."""
    with _Display(with_plan) as display:
        for status in statuses:
            if visible:
                display.show(status)
            if status.outcome:
                if visible and with_changes and (lines := change_lines(status.outcome)):
                    say(*lines)
                return status.outcome
    raise AssertionError("a job's last status has its outcome")


class _Display(contextlib.ExitStack):
    def __init__(self, with_plan: bool) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (_BAR_AFTER_SECONDS if self._is_terminal else _LINE_EVERY_SECONDS)
        self._draw: Callable[[str, float | None], None] | None = None
        self._owes_plan, self._notice = with_plan, ""
        self._notes_said: set[str] | None = None
        self._stage, self._began, self._bytes_before = "", 0.0, 0

    def show(self, status: Status) -> None:
        now, outcome = time.monotonic(), status.outcome
        if status.stage != self._stage:
            self._stage, self._began, self._bytes_before = status.stage, now, status.nbytes
        if status.plan and status.plan.shards and self._owes_plan:
            self._owes_plan = False
            self._say(short_plan(status.plan))
            self._notes_said = set(status.plan.notes)
        if outcome and outcome.plan and self._notes_said is not None:  # Some are only found while reading.
            self._say([note for note in outcome.plan.notes if note not in self._notes_said])
        if status.notice != self._notice:
            self._notice = status.notice
            self._say([status.notice] if status.notice else [])
        if outcome:
            self._say(skipped_lines(outcome.failures) if outcome.state in ("committed", "unchanged") else [])
            self._say(unmatched_lines(outcome.unmatched))
        elif now >= self._due and (self._is_terminal or status.units or not status.notice):
            text = describe(status, (status.nbytes - self._bytes_before) / max(now - self._began, 1e-3))
            if self._is_terminal:
                self._draw = self._draw or self.enter_context(_bar())
                self._draw(text, status.nbytes / status.total_bytes if status.total_bytes else None)
            else:
                say(text)
            self._due = now + (0.1 if self._is_terminal else _LINE_EVERY_SECONDS)

    def _say(self, lines: list[str]) -> None:
        if lines:
            self.close()  # Takes the bar off the screen until the next status.
            self._draw = None
            say(*lines)


def describe(status: Status, bytes_per_second: float) -> str:
    """Say in one line what a job is doing and how far it is."""
    text = STAGES[status.stage].doing
    if status.stage == "probe":
        return f"{text}: {status.units_done:,} of {status.units:,} batches of files"
    if status.stage not in get_args(ParallelStageName):
        return text
    text += f": {status.units_done:,}/{count(status.units, STAGES[status.stage].unit)}, "
    text += f"{count(status.rows, 'row')}, {size(status.nbytes)}"
    if bytes_per_second <= 0:
        return text
    left = datetime.timedelta(seconds=round((status.total_bytes - status.nbytes) / bytes_per_second))
    return f"{text}, {bytes_per_second / 1e6:,.0f} MB/s, {left} left"


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[str, float | None], None]]:
    """Show a progress bar, and give the function that draws it with a text and a share."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    # No refreshing thread, because this process may yet have to fork.
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda text, share: bar.update(task, description=text, completed=share or 0, refresh=True)
