"""The process of a slot that reads and writes storage. It knows nothing of Redis."""

import functools
import os
import re
import socket
from typing import NamedTuple

import msgspec

from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.inputs import Failure
from shardmill.storage.stores import is_url
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due, Outcome, StageName
from shardmill.worker.attempts import Reporter, make_attempt, with_workers
from shardmill.worker.pool import Report
from shardmill.worker.queue import logs
from shardmill.worker.queue.earlier_work import NextStage, add_earlier_work
from shardmill.worker.queue.ledger.records import Submission
from shardmill.worker.retry import Attempt, AttemptFailure, restart_of


class UnitRequest(NamedTuple):
    """What a slot asks its child to do."""

    job: Submission
    attempt: Attempt
    slots: int
    stage: StageName  # The latest that the job has begun.


class UnitFinished(NamedTuple):
    """A unit has ended, and the job goes on."""

    rows: int
    failures: list[Failure]


class RunRestart(NamedTuple):
    """The job must start again as another run, whose spec is stored."""

    run: str


UnitResult = NextStage | Outcome | UnitFinished | RunRestart | AttemptFailure


def serve(request: UnitRequest, report: Report) -> UnitResult:
    """Load the job from its output, and make one attempt at the unit."""
    unit, reporter = request.attempt.unit, Reporter(report)
    logs.set_subject(request.job.id, unit)
    try:
        job = _load(request.job, request.slots)
    except StorageError as error:
        return Outcome("failed", f"{_this_worker()} cannot take the job: {error}", 1)
    except UsageError:
        return _cannot_see(f"the output {request.job.output}")
    except OSError as error:
        return _cannot_see(f"the output {request.job.output} ({error.strerror or error})")
    result = make_attempt(job, request.attempt, reporter)
    if unit.kind == "list" and isinstance(result, Outcome) and (folder := _missing_folder(job, result)):
        hint = f"({_this_worker()} cannot see {folder}: is it mounted there?)"
        return msgspec.structs.replace(result, message=f"{result.message} {hint}")
    try:
        if isinstance(result, Due):
            return add_earlier_work(job, result, request.stage)
        if isinstance(result, Outcome) and (following := restart_of(_spec(request.job), result)):
            RunState(following).save()
            return RunRestart(following.run)
        if result:
            return result
        failures = job.failures_of(unit.id) if unit.is_parallel else []
    except OSError as error:
        raise TransientError(str(error)) from error
    return UnitFinished(reporter.rows if unit.rows is None else unit.rows, failures)


@functools.lru_cache(maxsize=16)
def _spec(submission: Submission) -> JobSpec:
    return RunState.load(submission.output, submission.id, submission.run).spec


@functools.lru_cache(maxsize=16)
def _load(submission: Submission, slots: int) -> RunState:
    spec = _spec(submission)
    return with_workers(spec, spec.options.workers or slots)


def _missing_folder(job: RunState, outcome: Outcome) -> str | None:
    """Return the folder of an input that the outcome complains of, if this machine lacks it."""
    paths = (path for path in job.spec.inputs if path in outcome.message and not is_url(path))
    folders = (os.path.dirname(re.split(r"[*?\[]", path)[0]) for path in paths)
    return next((folder for folder in folders if not os.path.isdir(folder)), None)


def _this_worker() -> str:
    return f"the worker on {socket.gethostname()}"


def _cannot_see(what: str) -> AttemptFailure:
    """Describe a place that this worker cannot see as a passing failure, since another worker may."""
    return AttemptFailure(
        "transient", f"{_this_worker()} cannot see {what}: every worker needs it at that same place"
    )
