"""Gather what the dashboard shows of the queue, and cancel or resume its jobs."""

import re
import time
from collections import Counter
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException

from shardmill.dashboard.outputs import Holding, find_holding
from shardmill.job import Job, hindrance
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import PlanSummary, StageName
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import (
    Activity,
    Backlog,
    Cause,
    Figures,
    JobEvent,
    JobPage,
    JobStatus,
    LedgerState,
    ProgressSample,
    StageStart,
    WorkerStatus,
)
from shardmill.worker.queue.ledger.server import Server

Action: TypeAlias = Literal["cancel", "retry", "skip"]

UNIT_STATES = {"d": "done", "r": "running", "f": "failed", "w": "waiting"}
JOBS_PER_PAGE = 15
FAILURES_PER_PAGE = 200


class JobSearch(msgspec.Struct, frozen=True):
    """Which jobs, or which failed files, a request asks for."""

    offset: Annotated[int, msgspec.Meta(ge=0, le=1 << 31)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50
    q: Annotated[str, msgspec.Meta(max_length=1000)] = ""
    state: LedgerState | None = None


class BusyWorker(WorkerStatus, frozen=True, kw_only=True):
    running: list[Activity]


class QueueOverview(msgspec.Struct):
    """All that the front page shows."""

    page: JobPage
    everything: JobPage  # For its counts, which no search narrows.
    rate: float  # Bytes a second, over all active jobs.
    workers: list[BusyWorker]
    lost_workers: list[WorkerStatus]
    queues: list[Backlog]


class StageTime(msgspec.Struct):
    stage: StageName
    seconds: float


class JobReport(JobStatus, frozen=True, kw_only=True):
    """All that a job's page shows."""

    notice: str  # What holds it up.
    actions: list[Action]
    holding: Holding
    plan: PlanSummary | None  # Its totals include what the output keeps, as the job's figures do.
    stages: list[StageTime]
    events: list[JobEvent]
    unit_states: str  # A letter of `UNIT_STATES` for each unit.
    samples: list[ProgressSample]
    running_units: list[Activity]
    slowest: list[Activity]
    causes: list[Cause]


class Jobs:
    """The queue's jobs and workers, for any thread. Raises `QueueError` while Redis is away."""

    def __init__(self, server: Server, *, is_read_only: bool) -> None:
        self._server, self._is_read_only = server, is_read_only
        self.monitor = Monitor(server)

    def page(self, search: JobSearch) -> JobPage:
        return self.monitor.jobs(search.offset, search.limit, search=search.q, state=search.state or "")

    def overview(self, search: JobSearch) -> QueueOverview:
        return QueueOverview(
            self.page(replace(search, limit=JOBS_PER_PAGE)),
            self.monitor.jobs(limit=0),
            sum(job.rate for job in self.monitor.active_jobs()),
            self.workers(),
            self.monitor.lost_workers(),
            self.monitor.backlogs(),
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
        return self._figures(job_id).status

    def dataset_of(self, job_id: str) -> str:
        """Return the location of the dataset that a job writes or checks."""
        job = self.find(job_id)
        if job.sink:
            raise HTTPException(409, f"this job exports to {job.sink}, so its output is no dataset to show")
        return job.place

    def _figures(self, job_id: str) -> Figures:
        if re.fullmatch("[0-9a-f]{12}", job_id) and (figures := self.monitor.figures(job_id)):
            return figures
        raise HTTPException(
            404,
            "Redis knows no such job. It forgets one a week after its end, or when it loses its data: "
            "`shardmill status OUT` still finds it by its output",
        )

    def report(self, job_id: str) -> JobReport:
        figures, monitor = self._figures(job_id), self.monitor
        job, actions = figures.status, _actions(figures.status)
        holding = find_holding(job, may_resume="retry" in actions)
        is_unserved = job.is_active and Job(job.submission, redis=self._server).is_unserved()
        return JobReport(
            **msgspec.structs.asdict(job),
            notice=hindrance(job, is_unserved=is_unserved) if job.is_active else "",
            actions=[] if self._is_read_only or holding.refusal else actions,
            holding=holding,
            plan=figures.plan and _whole_plan(figures.plan, job),
            stages=_stage_times(monitor.stages(job_id), job),
            events=monitor.events(job_id),
            unit_states=figures.unit_states,
            samples=monitor.samples(job_id),
            running_units=monitor.running(job_id),
            slowest=monitor.slowest(job_id),
            causes=monitor.causes(job_id),
        )

    def failures(self, job_id: str) -> list[Failure]:
        """Return every file that has failed so far."""
        job = self.find(job_id)
        if (outcome := self.monitor.outcome(job_id)) and outcome.failures:
            return outcome.failures
        offsets = range(0, job.failed_files, FAILURES_PER_PAGE)
        return [
            each for offset in offsets for each in self.monitor.failures(job_id, offset, FAILURES_PER_PAGE)
        ]

    def act(self, job_id: str, action: str, visitor: str) -> JobStatus:
        """Cancel or resume a job. Its log names the visitor's address."""
        if self._is_read_only:
            raise HTTPException(403, "this dashboard is read-only: use `shardmill cancel` or `resume`")
        job = self.find(job_id)
        if action not in (actions := _actions(job)):
            possible = " or ".join(actions) or "nothing"
            raise HTTPException(409, f"the job's state is now {job.state}, which allows {possible}")
        if refusal := action != "cancel" and find_holding(job, may_resume=True).refusal:
            raise HTTPException(409, refusal)
        handle = Job(job.submission, redis=self._server.acting_for(f"a dashboard visitor at {visitor}"))
        if action == "cancel":
            return handle.cancel()
        return handle.resume(on_error="skip" if action == "skip" else None).status()


def _whole_plan(plan: PlanSummary, job: JobStatus) -> PlanSummary:
    """Add what the output keeps to a plan's totals."""
    rows = None if plan.rows is None else plan.rows + job.kept_rows
    return replace(plan, rows=rows, nbytes=plan.nbytes + job.kept_bytes, shards=plan.shards + job.kept_parts)


def _stage_times(starts: list[StageStart], job: JobStatus) -> list[StageTime]:
    """Total the time in each stage, in the order that the stages were first begun."""
    seconds: dict[StageName, float] = {}
    ends = [*(start.time for start in starts[1:]), job.ended or time.time()]
    for start, end in zip(starts, ends, strict=False):
        seconds[start.stage] = seconds.get(start.stage, 0) + max(end - start.time, 0)
    return [StageTime(*entry) for entry in seconds.items()]


def _actions(job: JobStatus) -> list[Action]:
    """Return the actions that a job's state allows."""
    if job.is_active:
        return ["cancel"]
    if job.state in ("failed", "cancelled"):
        return ["retry", "skip"] if job.failed_files and job.action != "verify" else ["retry"]
    return ["retry"] if job.failed_files and job.action in ("convert", "export") else []


def count_states(letters: str) -> Counter[str]:
    """Count the units in each state, from their letters."""
    return Counter({state: letters.count(letter) for letter, state in UNIT_STATES.items()})
