"""Submit jobs to the queue, and follow and steer them. Celery, Arrow and NumPy stay unloaded."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

import msgspec
from msgspec.structs import replace

import shardmill
from shardmill.arguments import Inputs, Location, make_spec, parse_options
from shardmill.options import takes_options
from shardmill.outcomes import raise_if_failed
from shardmill.report.progress import follow
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.stores import absolute
from shardmill.tasks.jobs.spec import JobSpec, new_run
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Outcome
from shardmill.worker.queue.ledger.changes import add_job, cancel_job, restore_job
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import DEFAULT_QUEUE, JobStatus, Submission, check_queue
from shardmill.worker.queue.ledger.server import QueueError, Server
from shardmill.worker.status import Status

if TYPE_CHECKING:
    from shardmill.dataset import Dataset
    from shardmill.keywords import ConvertKeywords

_POLL_SECONDS = 0.05
_CHECK_WORKERS_SECONDS = 2
_RESTORE_SECONDS = 1.5  # Enough for a worker to put back a job that Redis has just lost.


@takes_options("convert")
def submit(
    inputs: Inputs, output: Location, *, redis: str | None = None, **options: Unpack[ConvertKeywords]
) -> Job:
    """Queue a conversion for the workers, and return its `Job` at once.

    Workers list and read the inputs, so they must see them, and the output, at the same places.

    Args:
        inputs: A file, a folder, a glob, a URL or a dataset, or a list of them.
        output: The dataset's folder or URL.
        redis: The URL of the queue's Redis. The default is $SHARDMILL_REDIS, or else this machine's.

    Raises:
        UsageError: An option is wrong. Faults in the inputs are raised later, by `Job.wait`.
        ShardmillError: Redis does not answer.

    Example:
        ds = sm.submit("s3://lab/raw", "s3://lab/out", queue="big").wait()
    """
    return submit_spec(make_spec("convert", inputs, output, **options), redis)


def submit_spec(spec: JobSpec, redis: str | Server | None = None) -> Job:
    """Queue any job. It takes over from a run of the same job, whose finished work it keeps."""
    server = _connect(redis)
    spec = replace(
        spec, options=replace(spec.options, queue=check_queue(spec.options.queue or DEFAULT_QUEUE))
    )
    server.check()
    RunState(spec).save()
    add_job(server, _submission(spec))
    return Job(_submission(spec), redis=server)


class Job:
    """A handle on a queued job. The job goes on without this object and this process.

    Args:
        job: The job's id, or its output.
        redis: The URL of the queue's Redis. The default is $SHARDMILL_REDIS, or else this machine's.

    Raises:
        UsageError: There is no such job.

    Example:
        job = sm.Job("s3://lab/out")
        if job.status().state == "failed":
            job.resume(on_error="skip").wait()
    """

    def __init__(self, job: Location | Submission, *, redis: str | Server | None = None) -> None:
        self._server = _connect(redis)
        self._monitor = Monitor(self._server)
        self._known = job if isinstance(job, Submission) else self._find(os.fspath(job))
        self.id, self.action, self.output = self._known.id, self._known.action, self._known.output

    def _find(self, name: str) -> Submission:
        if not re.fullmatch("[0-9a-f]{12}", name) or os.path.exists(name):
            return _submission(RunState.load(absolute(name)).spec)
        deadline = time.monotonic() + _RESTORE_SECONDS
        while time.monotonic() < deadline:
            if status := self._monitor.job(name):
                return status.submission
            time.sleep(_POLL_SECONDS)
        raise UsageError(
            f"Redis at {self._server.address} knows no job {name}: name it by its output instead"
        )

    def __repr__(self) -> str:
        return f"Job({self.id!r}, output={self.output!r})"

    def status(self) -> JobStatus:
        """Return the job's `state`, `stage`, counts, rate and times, from Redis or else from storage."""
        return self._look()[0]

    def outcome(self) -> Outcome | None:
        """Return how the job ended, with every failure, or None if it has not ended."""
        return self._look()[1]

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Dataset:
        """Wait for the job to end, and open its dataset. An export has none, and gives its outcome.

        Args:
            timeout: The most seconds to wait. By default there is no limit.
            progress: Whether to show the plan and the progress on standard error.

        Raises:
            JobError: The job failed or was cancelled. Its `failures` name each file and the cause.
            UsageError: A worker found the call wrong or ambiguous.
            TimeoutError: The time is up. The job goes on.
        """
        outcome = raise_if_failed(follow(self.statuses(timeout), visible=progress, with_changes=True))
        if self.action == "export":
            return outcome  # type: ignore[return-value]
        return shardmill.open(self._known.place)

    def cancel(self) -> JobStatus:
        """Stop the job and keep its finished work. A commit that has begun is completed."""
        cancelled = Outcome(
            "cancelled", f"the job was cancelled: `shardmill resume {self.output}` goes on", 1
        )
        while True:
            outcome = self._finish_commit() or cancelled
            if not self._known.queue or cancel_job(self._server, self.id, outcome):
                break
            time.sleep(_POLL_SECONDS)
        if self.status().state in ("cancelled", "interrupted"):
            with contextlib.suppress(UsageError):  # The output is gone, or is not mounted here.
                self._stored().conclude(outcome)  # Or a worker could restore it after a loss of Redis.
        return self.status()

    def _finish_commit(self) -> Outcome | None:
        """Complete a commit that has begun, since it cannot be undone and its process may be dead."""
        with contextlib.suppress(OSError, ShardmillError):  # The output is gone, or is not mounted here.
            if not self.outcome() and (run := self._stored()).generation:
                from shardmill.tasks.schedule import finish_commit

                return finish_commit(run)
        return None

    def resume(self, **changes: Any) -> Job:
        """Queue a job that was interrupted or cancelled, or try again the files that failed.

        With `on_error="skip"` it commits without those that fail again. `queue` and `time_limit` may be
        changed too. A job that is running or has nothing left to do is left alone.
        """
        if spec := self.next_run(**changes):
            self._known = submit_spec(spec, self._server)._known
        elif self.status().state == "interrupted":
            restore_job(self._server, self._known)
        return self

    def next_run(self, **changes: Any) -> JobSpec | None:
        """Return the spec that `resume` would start, or None if the present run will do or is done."""
        outcome, run = self.outcome(), self._stored()
        spec = run.spec
        changes = {name: value for name, value in changes.items() if value is not None}
        if unknown := changes.keys() - {"on_error", "queue", "time_limit"}:
            raise UsageError(f"resume can change on_error, queue and time_limit, but not {min(unknown)}")
        if outcome:
            changes.setdefault("on_error", "fail")  # Permission to skip files lasts for one run.
        if outcome and not outcome.exit_status:
            if not outcome.failures or spec.action not in ("convert", "export"):
                return None
            changes["mode"] = "sync" if spec.options.mode == "sync" else "append"  # Adds the skipped files.
        options = parse_options(msgspec.structs.asdict(spec.options) | changes)[-1]
        if not outcome and options == spec.options and options.queue:
            return None
        from shardmill.tasks.planning.resuming import expected_generation  # These load Arrow.
        from shardmill.tasks.sinks.export.resuming import expected_export_generation

        expects = expected_export_generation(run) if spec.export else expected_generation(run)
        return replace(spec, run=new_run(), options=options, expects=expects, restarts=0)

    def statuses(self, timeout: float | None = None) -> Iterator[Status]:
        """Yield the status until it has the outcome, through any outage or loss of Redis."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        status = Status(id=self.id, output=self.output)
        check_at, is_unserved = time.monotonic() + _CHECK_WORKERS_SECONDS, False
        while True:
            try:
                job, outcome = self._look()
                if job.state == "interrupted":
                    self._restore()
                if time.monotonic() >= check_at:
                    check_at, is_unserved = time.monotonic() + _CHECK_WORKERS_SECONDS, self.is_unserved()
                plan = status.plan or (self._monitor.plan(self.id) if _has_own_plan(job) else None)
                notice = "" if outcome else hindrance(job, is_unserved=is_unserved)
                status = replace(as_status(job), plan=plan, outcome=outcome, notice=notice)
            except QueueError as error:
                if not self._server.has_answered:
                    raise
                status = replace(status, notice=f"Still waiting: {error}")
                time.sleep(0.5)
            yield status
            if status.outcome:
                return
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} has not ended after {timeout:g} s, and goes on")
            time.sleep(_POLL_SECONDS)

    def is_unserved(self) -> bool:
        """Whether no live worker takes units from the job's queue."""
        return not any(self._known.queue in worker.queues for worker in self._monitor.workers())

    def _restore(self) -> None:
        if not self._known.queue:
            raise UsageError(
                f"the job in {self.output} was not started on the queue: if it has stopped, "
                f"run `shardmill resume {self.output}`"
            )
        restore_job(self._server, self._known)

    def _stored(self) -> RunState:
        return RunState.load(self.output, self.id, self._known.run)

    def _stored_outcome(self) -> Outcome | None:
        try:
            return self._stored().outcome()
        except UsageError:  # The output is gone, or is not mounted here.
            return None

    def _look(self) -> tuple[JobStatus, Outcome | None]:
        """Read the job's status and outcome from Redis, or from storage if Redis has lost them."""
        try:
            status = self._monitor.job(self.id) if self._known.queue else None
        except QueueError:
            if self._stored_outcome() is None:
                raise
            status = None
        # Storage may hold a later run, made through another Redis.
        if status and (status.is_active or status.run >= self._known.run):
            self._known = status.submission
            if status.is_active:
                return status, None
            if outcome := self._monitor.outcome(self.id):
                return status, outcome
        outcome = self._stored_outcome()
        status = JobStatus(**msgspec.structs.asdict(self._known), state="interrupted")
        if outcome:
            totals = {"rows": outcome.rows, "nbytes": outcome.nbytes, "total_bytes": outcome.nbytes}
            failed = len(outcome.failures)
            status = replace(
                status, state=outcome.state, message=outcome.message, failed_files=failed, **totals
            )
        return status, outcome


def as_status(job: JobStatus) -> Status:
    """Turn the queue's record of a job into the status that progress displays take."""
    status = msgspec.convert(job, Status, from_attributes=True)
    if job.stage == "probe":
        done, units = job.probes_done, job.probes
        return replace(status, units_done=done, units=units, nbytes=done, total_bytes=units)
    return status


def _has_own_plan(job: JobStatus) -> bool:
    """Whether the plan in Redis is this run's. A resumed job shows its last one until it has planned."""
    return job.stage not in ("list", "probe", "plan")


def hindrance(job: JobStatus, *, is_unserved: bool) -> str:
    """Say what holds up an active job, if anything does."""
    return no_worker(job.queue) if is_unserved else job.message and f"Trying again: {job.message}"


def no_worker(queue: str) -> str:
    option = "" if queue == DEFAULT_QUEUE else f" --queue {queue}"
    return f"No worker serves the queue {queue}: start one with `shardmill worker{option}`."


def _connect(redis: str | Server | None) -> Server:
    return redis if isinstance(redis, Server) else Server(redis)


def _submission(spec: JobSpec) -> Submission:
    is_check = spec.action == "verify"
    return Submission(
        id=spec.id,
        run=spec.run,
        action=spec.action,
        inputs=some_of(spec.inputs),
        output=spec.output,
        queue=spec.options.queue or "",
        time_limit=spec.options.time_limit,
        target=spec.export.location if spec.export else spec.inputs[0] if is_check else "",
        sink=spec.export.sink if spec.export else "",
        mode="" if is_check else spec.options.mode,
        is_resumed=spec.expects is not None,
    )
