"""All that a runner needs: which units are due, how to perform one, and how to give one up.

Every runner does this::

    while isinstance(due := advance(job), Due):
        for unit in due.units:  # in parallel, in any order
            perform(job, unit, watcher)
"""

import contextlib
import logging

from shardmill.storage import records
from shardmill.storage.errors import ShardmillError, SnapshotLost, TransientError
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.faults import Watcher, is_transient
from shardmill.tasks.jobs.state import Round, RunState
from shardmill.tasks.jobs.units import Due, Outcome, Unit
from shardmill.tasks.sinks.registry import open_sink
from shardmill.tasks.stages import result_folders, run_parallel, run_serial

log = logging.getLogger(__name__)

COMMIT = Unit("commit", "commit")  # Finishes a commit that has been decided.


def advance(job: RunState) -> Due | Outcome:
    """Read from storage alone what is left to do. It takes time in proportion to the round's size."""
    try:
        return job.outcome() or _due(job)
    except Exception as error:
        return _fail(job, error)


def _standing(job: RunState) -> tuple[bool, Round | None]:
    """Read whether the run's commit is decided, and its latest round."""
    if not job.generation:
        return False, None
    is_decided, last = job.store.together(open_sink(job).is_decided, job.last_round)
    return is_decided, last


def _due(job: RunState) -> Due:
    is_decided, last = _standing(job)
    if is_decided:
        return Due([COMMIT])
    if last is None:
        return Due([Unit("list", "0")])
    folders = result_folders(job, last.units[0].kind) if last.units else []
    ended = {
        name.removesuffix(".json") for names in job.store.for_each(job.store.names, folders) for name in names
    }
    if waiting := [unit for unit in last.units if unit.id not in ended]:
        return Due(waiting, [unit for unit in last.units if unit.id in ended], last.plan)
    return Due(
        [Unit(last.then, str(last.number), nbytes=sum(unit.nbytes for unit in last.units))], plan=last.plan
    )


def perform(job: RunState, unit: Unit, watcher: Watcher, *, is_retry: bool = False) -> Outcome | None:
    """Run a unit, and return the run's outcome if that ended it. Raises only `TransientError`."""
    try:
        if outcome := job.outcome():  # Another process may have cancelled the run.
            return outcome
        if unit.is_parallel:
            run_parallel(job, unit, _Trail(job, unit, watcher) if is_retry else watcher)
            return None
        outcome = _perform_serial(job, unit)
        return outcome and job.conclude(outcome)
    except Exception as error:
        return _fail(job, error)


def finish_commit(job: RunState) -> Outcome | None:
    """Complete the run's commit and end the run, if that commit has been decided."""
    return perform(job, COMMIT, Watcher()) if open_sink(job).is_decided() else None


def _perform_serial(job: RunState, unit: Unit) -> Outcome | None:
    is_decided, last = _standing(job)
    if is_decided:
        return open_sink(job).finish()
    if last and unit.id != str(last.number):  # A repeat of a stage that is over.
        return None
    return run_serial(job, last)


class _Trail(Watcher):
    """Stores the name of each file before it is read, so that a crash or a hang can be blamed on it."""

    def __init__(self, job: RunState, unit: Unit, watcher: Watcher) -> None:
        self._job, self._key, self._watcher = job, job.own(f"trails/{unit.id}"), watcher

    def reading(self, file: str) -> None:
        self._job.store.write(self._key, records.encode(self._key, file))
        self._watcher.reading(file)

    def wrote(self, rows: int, nbytes: int) -> None:
        self._watcher.wrote(rows, nbytes)


def give_up(job: RunState, unit: Unit, cause: str) -> Outcome | None:
    """Fail the file that the unit's last retry was reading, or the run if no file is to blame."""
    try:
        file = records.find(job.store, job.own(f"trails/{unit.id}"), str) if unit.is_parallel else None
        if not file:
            raise ShardmillError(f"the {unit.kind} stage failed: {cause}")
        job.record_failures(unit.id, [Failure(file, cause)])
        job.store.delete([job.own(f"trails/{unit.id}")])
    except Exception as error:
        return _fail(job, error)
    return None


def _fail(job: RunState, error: Exception) -> Outcome:
    """End the run for this error, or raise `TransientError` if trying again may help."""
    if is_transient(error):
        raise TransientError(str(error) or type(error).__name__) from error
    if isinstance(error, ShardmillError):
        outcome = Outcome(
            "failed", str(error), error.exit_status, is_snapshot_lost=isinstance(error, SnapshotLost)
        )
    elif isinstance(error, OSError) and error.strerror:
        place = error.filename or job.spec.output
        outcome = Outcome("failed", f"cannot use {place} ({error.strerror}): mend that and run again", 1)
    else:
        log.error("unexpected error", exc_info=error)
        outcome = Outcome("failed", f"unexpected {type(error).__name__}: {error}", 1)
    with contextlib.suppress(OSError, ShardmillError):  # The output may be the very thing that failed.
        # Another writer's commit clears the staging from under this run.
        if job.generation and (sink := open_sink(job)).is_published():
            outcome = sink.finish()
        return job.conclude(outcome)
    return outcome
