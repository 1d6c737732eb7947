"""Run one unit at a time in a child process, and renew its lease meanwhile.

The child may crash, hang or hold the GIL. This process only waits for it, so it can always answer to Redis.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from shardmill.tasks.jobs.units import Outcome
from shardmill.worker.pool import Pool
from shardmill.worker.queue import logs
from shardmill.worker.queue.child import RunRestart, UnitFinished, UnitRequest, UnitResult, serve
from shardmill.worker.queue.earlier_work import NextStage
from shardmill.worker.queue.ledger.changes import Lease
from shardmill.worker.queue.ledger.records import Submission
from shardmill.worker.queue.ledger.server import QueueError, Server
from shardmill.worker.retry import ADVANCE, DEATH, RESTART_NOTICE, Attempt, AttemptFailure, retry_delay

log = logging.getLogger(__name__)


class Timing(NamedTuple):
    """A worker's lease and grace period."""

    lease: float  # Seconds of silence after which a unit is given to another worker.
    grace: float  # Seconds that running units get to finish when the worker is told to stop.

    @property
    def tick(self) -> float:
        """The seconds between two renewals of a lease."""
        return min(self.lease / 6, 0.5)


class Slot:
    """One of a worker's places for a unit: claims it, runs it and records in the ledger how it went."""

    def __init__(
        self, server: Server, worker: str, timing: Timing, on_job: Callable[[Submission], None]
    ) -> None:
        self._server, self._worker, self._timing = server, worker, timing
        self._pool, self._on_job = Pool(1, serve), on_job
        self._must_hand_back = False

    def hand_back(self) -> None:
        """Return the running unit, and any that follows, to the queue. A signal handler may call this."""
        self._must_hand_back = True

    def end_child(self) -> None:
        """Kill the child. The next unit gets a new one."""
        self._pool.__exit__()
        self._pool = Pool(1, serve)

    def run(self, job_id: str, unit_id: str) -> None:
        """Run the unit that a message names, unless another slot has claimed it."""
        try:
            if lease := Lease.claim(self._server, job_id, unit_id, self._worker, self._timing.lease):
                logs.set_subject(job_id, lease.unit)
                if lease.unit == ADVANCE:
                    self._on_job(lease.job)
                self._run(lease)
        except QueueError as error:
            log.warning("the unit will be sent again: %s", error)
        finally:
            logs.set_subject()

    def _run(self, lease: Lease) -> None:
        ticket, started = lease.ticket, time.monotonic()
        attempt = Attempt(lease.unit, ticket.attempts, ticket.lost_to)
        match self._supervise(lease, attempt):
            case NextStage(due, kept):
                lease.begin(due, kept)
            case UnitFinished(rows, failures):
                for failure in failures:
                    log.warning("failed: %r", failure.cause, extra={"file": failure.file})
                log.info("%s took %.3f s", ticket.task, time.monotonic() - started)
                lease.finish(rows, failures)
            case RunRestart(run):
                log.warning(RESTART_NOTICE)
                lease.restart(run, RESTART_NOTICE)
            case Outcome() as outcome:
                _conclude(lease, outcome)
            case AttemptFailure() as failure:
                _retry(lease, attempt, failure)
            case None:
                self.end_child()
                log.info("stopped before the unit's end")
                lease.retry(attempt, "")

    def _supervise(self, lease: Lease, attempt: Attempt) -> UnitResult | None:
        """Run the attempt in the child, renewing its lease. None means that the job or the worker ended."""
        deaths = lease.ticket.deaths
        if retry_delay(DEATH, deaths) is None:
            if not attempt.unit.table:
                return Outcome("failed", f"the {lease.ticket.task} stage failed: {DEATH.cause}", 1)
            attempt = attempt._replace(lost_to=DEATH.cause)
        # Deaths use up no tries, but from the second on the unit records each file, as any retry does.
        attempt = attempt._replace(failed=attempt.failed or int(deaths > 1))
        request = UnitRequest(lease.job, attempt, lease.slots, lease.stage)
        self._pool.start(None, request, attempt.time_limit(lease.job.time_limit))
        progress, renew_at = (0, 0), time.monotonic() + self._timing.tick
        while not self._must_hand_back:
            for _, kind, value in self._pool.events(max(renew_at - time.monotonic(), 0)):
                if kind != "report":
                    return value
                progress = value
            if time.monotonic() >= renew_at:
                if not _is_wanted(lease, progress):
                    break
                renew_at = time.monotonic() + self._timing.tick
        return None


def _is_wanted(lease: Lease, progress: tuple[int, int]) -> bool:
    """Renew the lease, and return whether the unit should go on."""
    try:
        return lease.renew(*progress)
    except QueueError:  # The receipt will count, whatever Redis has missed.
        return True


def _retry(lease: Lease, attempt: Attempt, failure: AttemptFailure) -> None:
    log.warning("%s did not finish: %r", lease.ticket.task, failure.cause)
    if following := attempt.after(failure):
        lease.retry(following, ": ".join(filter(None, [lease.unit.label, failure.cause])))
    else:
        _conclude(lease, failure.outcome(lease.job.output))


def _conclude(lease: Lease, outcome: Outcome) -> None:
    log.info("job %s%s", outcome.state, f": {outcome.message!r}" if outcome.message else "")
    lease.conclude(outcome)
