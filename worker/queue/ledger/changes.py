"""Change the ledger: add and cancel jobs, and hold a unit under a lease."""

import os
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import Due, Outcome, StageName, Unit
from shardmill.worker.queue.ledger.records import NOTHING_KEPT, Kept, Submission, Ticket
from shardmill.worker.queue.ledger.server import Server
from shardmill.worker.retry import Attempt

_FAILURES_AT_ONCE = 1000


def add_job(server: Server, job: Submission) -> None:
    """Queue a run, in place of any other of the same job."""
    server.call("add", job=job, replace=True, by=server.caller)


def restore_job(server: Server, job: Submission) -> bool:
    """Queue a run unless Redis has it, a later one or an active one, and say whether this call did."""
    return bool(server.call("add", job=job, by=server.caller))


def cancel_job(server: Server, job_id: str, outcome: Outcome) -> bool:
    """End a job with this outcome, unless it has ended. False means that it is committing: ask again."""
    return bool(server.call("cancel", job=job_id, by=server.caller, **_ending(outcome)))


def _ending(outcome: Outcome) -> dict[str, Any]:
    """Return what the script needs to end a job with this outcome."""
    totals: dict[str, Any] = {"state": outcome.state, "message": outcome.message}
    if not outcome.exit_status:
        totals |= {"rows": outcome.rows, "nbytes": outcome.nbytes, "total_bytes": outcome.nbytes}
    return {"totals": totals, "outcome": msgspec.json.encode(outcome).decode()}


def _figures(due: Due, waiting: Sequence[Unit], kept: Kept) -> dict[str, Any]:
    """Total a round of units, together with the parts that its plan keeps."""
    every = [*due.finished, *waiting]
    return {
        "counted": every[0].kind if every else "convert",
        "units": kept.parts + len(every),
        "units_done": kept.parts + len(due.finished),
        "rows": kept.rows + sum(unit.rows or 0 for unit in due.finished),
        "nbytes": kept.nbytes + sum(unit.nbytes for unit in due.finished),
        "total_bytes": kept.nbytes + sum(unit.nbytes for unit in every),
        "kept_parts": kept.parts,
        "kept_rows": kept.rows,
        "kept_bytes": kept.nbytes,
    }


def misses_round(stage: StageName, due: Due) -> bool:
    """Whether a job goes from this stage to a serial one, past a planned round whose units had all ended."""
    return bool(due.plan) and not due.units[0].is_parallel and not Unit(stage, "").is_parallel


class _Claim(msgspec.Struct, frozen=True):
    job: Submission
    ticket: Ticket
    holder: str
    slots: int
    stage: StageName


class Lease:
    """The right to run one unit and to say how it went. Once it has lapsed, its calls change nothing."""

    def __init__(self, server: Server, claim: _Claim, seconds: float) -> None:
        self._server, self._holder, self._seconds = server, claim.holder, seconds
        self.job, self.ticket, self.unit = claim.job, claim.ticket, claim.ticket.unit
        self.slots = claim.slots  # Of all the workers on the job's queue.
        self.stage = claim.stage  # The latest that the job has begun.

    @classmethod
    def claim(cls, server: Server, job_id: str, unit_id: str, worker: str, seconds: float) -> Self | None:
        """Take the lease on a unit. Return None if the message was a duplicate, or its job is over."""
        holder = os.urandom(8).hex()
        claim = server.call(
            "claim", _Claim | None, job=job_id, unit=unit_id, holder=holder, worker=worker, lease=seconds
        )
        return claim and cls(server, claim, seconds)

    def renew(self, rows: int, nbytes: int) -> bool:
        """Say how far the unit is, and learn whether its run is still wanted."""
        return self._call("renew", rows=rows, nbytes=nbytes, lease=self._seconds) != "over"

    def retry(self, attempt: Attempt, message: str) -> None:
        """Hand the unit back, to be sent again after the attempt's delay."""
        self._call(
            "retry", attempts=attempt.failed, lost_to=attempt.lost_to, delay=attempt.delay, message=message
        )

    def finish(self, rows: int, failures: Sequence[Failure]) -> None:
        """Record that the unit has ended. One with failures adds no rows or bytes."""
        self._record_failures(failures)
        rows, nbytes = (0, 0) if failures else (rows, self.unit.nbytes)
        self._call("finish", rows=rows, nbytes=nbytes, has_failed=bool(failures))

    def begin(self, due: Due, kept: Kept = NOTHING_KEPT) -> None:
        """Start a stage: queue the units that an `advance` has found due."""
        first, probes, figures = due.units[0], None, None
        entries = [(-1, unit) for unit in due.units]  # Each with its place on the map, if it has one.
        if first.kind == "probe":
            probes = {"probes": len(due.finished) + len(due.units), "probes_done": len(due.finished)}
        elif first.is_parallel:
            figures = _figures(due, due.units, kept)
            entries = list(enumerate(due.units, figures["units_done"]))
        elif misses_round(self.stage, due):
            figures = _figures(due, [], kept)
        plan = None
        if due.plan:
            self._record_failures(due.plan.failures)
            plan = msgspec.json.encode(msgspec.structs.replace(due.plan, failures=[])).decode()
        units = self._server.upload_list([msgspec.json.encode(entry) for entry in entries])
        self._call("begin", stage=first.kind, units=units, probes=probes, figures=figures, plan=plan)

    def restart(self, run: str, message: str) -> None:
        """Queue another run of the job in place of this one."""
        self._call("restart", following=msgspec.structs.replace(self.job, run=run), message=message)

    def conclude(self, outcome: Outcome) -> None:
        """End the job with this outcome."""
        self._record_failures(outcome.failures)
        self._call("conclude", **_ending(outcome))

    def _record_failures(self, failures: Sequence[Failure]) -> None:
        for start in range(0, len(failures), _FAILURES_AT_ONCE):
            self._call("record_failures", failures=failures[start : start + _FAILURES_AT_ONCE])

    def _call(self, operation: str, **given: Any) -> str:
        job = self.job
        return self._server.call(
            operation, job=job.id, run=job.run, unit=self.unit.id, holder=self._holder, **given
        )
