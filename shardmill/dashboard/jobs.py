"""What the dashboard tells of the queue, and what it can do to a job."""

import re
from collections import Counter
from typing import Literal, TypeAlias

import msgspec
from starlette.exceptions import HTTPException

from shardmill.job import Job, hindrance
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import PlanSummary
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import (
    Activity,
    Backlog,
    Cause,
    JobPage,
    JobStatus,
    Sample,
    WorkerStatus,
)
from shardmill.worker.queue.ledger.server import Server

Action: TypeAlias = Literal["cancel", "retry", "skip"]

UNIT_STATES = {"d": "done", "r": "running", "f": "failed", "w": "waiting"}
JOBS_PER_PAGE = 15


class BusyWorker(WorkerStatus, frozen=True):
    running: list[Activity]


class Overview(msgspec.Struct):
    page: JobPage
    rate: float  # Bytes a second, over all active jobs.
    workers: list[BusyWorker]
    queues: list[Backlog]


class JobReport(JobStatus, frozen=True, kw_only=True):
    notice: str  # What holds it up.
    actions: list[Action]
    plan: PlanSummary | None
    unit_states: str  # A letter of `UNIT_STATES` for each unit.
    samples: list[Sample]
    running_units: list[Activity]
    slowest: list[Activity]
    causes: list[Cause]


class Jobs:
    """Safe to share between threads. Raises `QueueError` while Redis is away."""

    def __init__(self, server: Server, *, is_read_only: bool) -> None:
        self._server, self._is_read_only = server, is_read_only
        self.monitor = Monitor(server)

    def overview(self, offset: int) -> Overview:
        rate = sum(job.rate for job in self.monitor.active_jobs() if job.stage == "convert")
        return Overview(
            self.monitor.jobs(offset, JOBS_PER_PAGE), rate, self.workers(), self.monitor.backlogs()
        )

    def workers(self) -> list[BusyWorker]:
        running: dict[str, list[Activity]] = {}
        for activity in self.monitor.running():
            running.setdefault(activity.worker, []).append(activity)
        return [
            BusyWorker(**msgspec.structs.asdict(worker), running=running.get(worker.name, []))
            for worker in self.monitor.workers()
        ]

    def find(self, job_id: str) -> JobStatus:
        if re.fullmatch("[0-9a-f]{12}", job_id) and (job := self.monitor.job(job_id)):
            return job
        raise HTTPException(
            404,
            "Redis knows no such job. It forgets one a week after its end, or when it loses its data: "
            "`shardmill status OUT` still finds it by its output",
        )

    def report(self, job_id: str) -> JobReport:
        job, monitor = self.find(job_id), self.monitor
        return JobReport(
            **msgspec.structs.asdict(job),
            notice=hindrance(job, is_unserved=self._handle(job).is_unserved()) if job.is_active else "",
            actions=[] if self._is_read_only else _actions(job),
            plan=monitor.plan(job_id),
            unit_states=monitor.unit_states(job_id),
            samples=monitor.samples(job_id),
            running_units=monitor.running(job_id),
            slowest=monitor.slowest(job_id),
            causes=monitor.causes(job_id),
        )

    def failures(self, job_id: str) -> list[Failure]:
        """All of them once the job has ended. Until then, the first of each cause."""
        outcome = self.monitor.outcome(self.find(job_id).id)
        if outcome and outcome.failures:
            return outcome.failures
        return [Failure(file, found.cause) for found in self.monitor.causes(job_id) for file in found.files]

    def act(self, job_id: str, action: str) -> JobStatus:
        if self._is_read_only:
            raise HTTPException(403, "this dashboard is read-only: use `shardmill cancel` or `resume`")
        job = self.find(job_id)
        if action not in (actions := _actions(job)):
            possible = " or ".join(actions) or "nothing"
            raise HTTPException(409, f"the job's state is now {job.state}, which allows {possible}")
        if action == "cancel":
            return self._handle(job).cancel()
        return self._handle(job).resume(on_error="skip" if action == "skip" else None).status()

    def _handle(self, job: JobStatus) -> Job:
        return Job(job.submission, redis=self._server)


def _actions(job: JobStatus) -> list[Action]:
    if job.is_active:
        return ["cancel"]
    if job.state in ("failed", "cancelled"):
        return ["retry", "skip"] if job.failed_files else ["retry"]
    return ["retry"] if job.failed_files and job.action == "convert" else []


def count_states(letters: str) -> Counter[str]:
    return Counter({state: letters.count(letter) for letter, state in UNIT_STATES.items()})
