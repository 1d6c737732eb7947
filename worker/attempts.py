"""Make one attempt at a unit, in a child process of either runner."""

import errno
import time

import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.errors import TransientError
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due, Outcome
from shardmill.tasks.schedule import advance, give_up, perform
from shardmill.worker.pool import Report
from shardmill.worker.retry import ADVANCE, Attempt, AttemptFailure

REPORT_SECONDS = 0.1


def with_workers(spec: JobSpec, workers: int) -> RunState:
    """Return the job's state, set to cut its shards for this many processes."""
    return RunState(replace(spec, options=replace(spec.options, workers=workers)))


def make_attempt(job: RunState, attempt: Attempt, reporter: Watcher) -> Due | Outcome | AttemptFailure | None:
    """Run a unit, give it up, or ask storage what is due, as the attempt says.

    An outage raises `TransientError`. Lack of memory and EIO, which one file may cause, are returned as
    failures of other kinds, so that in the end that file fails and the job goes on.
    """
    # The parent kills its children, and Arrow's handlers cost a quarter of the parsing of a small CSV file.
    pa.enable_signal_handlers(False)
    try:
        if attempt.unit == ADVANCE:
            return advance(job)
        if attempt.lost_to:
            return give_up(job, attempt.unit, attempt.lost_to)
        return perform(job, attempt.unit, reporter, is_retry=attempt.failed > 0)
    except TransientError as error:
        if isinstance(error.__cause__, MemoryError):
            return AttemptFailure("crash", "reading it needs more memory than there is")
        if getattr(error.__cause__, "errno", None) == errno.EIO:
            return AttemptFailure("io", f"reading it keeps failing ({error}): check its disk")
        raise


class Reporter(Watcher):
    """Passes a unit's rows and bytes to the parent now and then."""

    def __init__(self, report: Report) -> None:
        self._report, self._next = report, time.monotonic() + REPORT_SECONDS
        self.rows = 0

    def wrote(self, rows: int, nbytes: int) -> None:
        self.rows = rows
        if time.monotonic() >= self._next:
            self._report((rows, nbytes))
            self._next = time.monotonic() + REPORT_SECONDS
