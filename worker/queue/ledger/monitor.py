"""Read the state of jobs, workers and queues. Any call raises `QueueError` while Redis is away."""

from typing import TypeVar

import msgspec

from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.worker.queue.ledger.records import (
    Activity,
    Backlog,
    Cause,
    JobPage,
    JobStatus,
    Sample,
    Ticket,
    WorkerStatus,
)
from shardmill.worker.queue.ledger.server import Server

T = TypeVar("T")


class Monitor:
    """A read-only view of the ledger, safe to share between threads. An unknown job gives None or nothing."""

    def __init__(self, server: Server) -> None:
        self._call = server.call

    def jobs(self, offset: int = 0, limit: int = 50) -> JobPage:
        """The active jobs and then the ended ones, each newest first."""
        return self._call("jobs", JobPage, offset=offset, limit=limit)

    def active_jobs(self) -> list[JobStatus]:
        return self._call("jobs", JobPage, offset=0).jobs

    def job(self, job_id: str) -> JobStatus | None:
        return self._call("job", JobStatus | None, job=job_id)

    def plan(self, job_id: str) -> PlanSummary | None:
        """The plan, less its failures, which `causes` has."""
        return self._record(job_id, "plan", PlanSummary)

    def outcome(self, job_id: str) -> Outcome | None:
        return self._record(job_id, "outcome", Outcome)

    def unit_states(self, job_id: str) -> str:
        """A letter for each unit that `JobStatus.units` counts: waiting, running, done or failed."""
        return self._call("part", job=job_id, part="states") or ""

    def samples(self, job_id: str) -> list[Sample]:
        """Up to 240, evenly spread over the conversion so far."""
        return self._call("samples", list[Sample] | None, job=job_id) or []

    def slowest(self, job_id: str) -> list[Activity]:
        """The twenty finished shards that took longest, slowest first."""
        return self._activities("slowest", job_id)

    def running(self, job_id: str | None = None) -> list[Activity]:
        """The running units of one job or of all, oldest first."""
        return self._activities("running", job_id)

    def causes(self, job_id: str, limit: int = 50) -> list[Cause]:
        """Why files have failed so far, the commonest cause first."""
        return self._call("causes", list[Cause] | None, job=job_id, limit=limit) or []

    def workers(self) -> list[WorkerStatus]:
        """The live workers. Each `Activity` of `running` names its own."""
        workers = self._call("workers", dict[str, WorkerStatus])
        return [workers[name] for name in sorted(workers)]

    def backlogs(self) -> list[Backlog]:
        """One for each queue that has a job or a worker."""
        queues: dict[str, Backlog] = {}
        for job in self.active_jobs():
            backlog = queues.setdefault(job.queue, Backlog(job.queue))
            backlog.jobs += 1
            backlog.units += max(job.units - job.units_done, 1) - job.running
            backlog.nbytes += job.total_bytes - job.nbytes
        for worker in self.workers():
            for queue in worker.queues:
                backlog = queues.setdefault(queue, Backlog(queue))
                backlog.workers += 1
                backlog.slots += worker.slots
        return [queues[name] for name in sorted(queues)]

    def _record(self, job_id: str, part: str, kind: type[T]) -> T | None:
        text = self._call("part", job=job_id, part=part)
        return msgspec.json.decode(text, type=kind) if text else None

    def _activities(self, operation: str, job_id: str | None) -> list[Activity]:
        found = self._call(operation, list[tuple[str, Ticket, float]] | None, job=job_id) or []
        return sorted((_activity(*entry) for entry in found), key=lambda activity: -activity.seconds)


def _activity(job_id: str, ticket: Ticket, seconds: float) -> Activity:
    unit = ticket.unit
    return Activity(
        job=job_id,
        unit=unit.id,
        task=ticket.task,
        label=unit.label,
        worker=ticket.worker,
        seconds=seconds,
        rows=ticket.rows,
        nbytes=ticket.nbytes,
        total_bytes=unit.nbytes,
        attempt=ticket.attempts + ticket.deaths + 1,
    )
