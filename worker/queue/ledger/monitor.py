"""Read the state of jobs, workers and queues. Any call raises `QueueError` while Redis is away."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.worker.queue.ledger.records import (
    ACTIVE_STATES,
    LEDGER_STATES,
    Activity,
    Backlog,
    Cause,
    Figures,
    JobEvent,
    JobPage,
    JobStatus,
    ProgressSample,
    StageStart,
    Ticket,
    WorkerStatus,
)
from shardmill.worker.queue.ledger.server import Server

T = TypeVar("T")

_AT_ONCE = 1000


class _StoredFigures(msgspec.Struct):
    status: JobStatus | None = None
    plan: str = "null"
    letters: str = ""
    running: list[int] = []


class Monitor:
    """A read-only view of the ledger, safe to share between threads. An unknown job gives None or nothing."""

    def __init__(self, server: Server) -> None:
        self._call = server.call

    def jobs(self, offset: int = 0, limit: int = 50, *, search: str = "", state: str = "") -> JobPage:
        """List the active jobs and then the ended ones, each newest first.

        Each word of `search` must be in a job's id, output, first inputs, action, sink or queue, in any case.
        """
        if not search and not state:
            counts = self._call("count_jobs", dict[str, int], states=LEDGER_STATES)
            return _page(counts, "", self._list("jobs", JobStatus, offset=offset, limit=limit))
        found = dict(self._search(search.casefold().split()))
        ids = [job_id for job_id in found if state in ("", found[job_id])]
        shown = self._list("jobs", JobStatus, ids=ids[offset : offset + limit])
        return _page(Counter(found.values()), state, shown)

    def _search(self, words: list[str]) -> Iterator[tuple[str, str]]:
        """Yield the id and state of each match. Redis serves others between two stretches of the list."""
        for offset in itertools.count(0, _AT_ONCE):
            if not (entries := self._list("index", list[Any], offset=offset, limit=_AT_ONCE)):
                return
            for job_id, state, *fields in entries:
                text = " ".join(filter(None, [job_id, *fields])).casefold()
                if all(word in text for word in words):
                    yield job_id, state

    def active_jobs(self) -> list[JobStatus]:
        return self._list("jobs", JobStatus, offset=0)

    def job(self, job_id: str) -> JobStatus | None:
        return self._call("job", JobStatus | None, job=job_id)

    def plan(self, job_id: str) -> PlanSummary | None:
        """Return a job's plan without its failures, which `causes` has."""
        return self._record(job_id, "plan", PlanSummary)

    def outcome(self, job_id: str) -> Outcome | None:
        return self._record(job_id, "outcome", Outcome)

    def figures(self, job_id: str) -> Figures | None:
        found = self._call("figures", _StoredFigures, job=job_id)
        letters = bytearray(found.letters, "ascii")
        for index in found.running:
            letters[index] = ord("r")
        plan = msgspec.json.decode(found.plan, type=PlanSummary | None)
        return Figures(found.status, plan, letters.decode()) if found.status else None

    def samples(self, job_id: str) -> list[ProgressSample]:
        """Return up to 240 samples of a job's progress, evenly spread over the stage so far."""
        return self._list("series", ProgressSample, job=job_id, suffix="samples")

    def stages(self, job_id: str) -> list[StageStart]:
        """Return the stages that the latest run has begun, in order. A new plan repeats some."""
        return self._list("series", StageStart, job=job_id, suffix="stages")

    def events(self, job_id: str) -> list[JobEvent]:
        """Return the latest hundred events of all the job's runs, oldest first."""
        found = self._list("events", tuple[float, Any, str, str], job=job_id)
        return [JobEvent(*entry) for entry in sorted(set(found))]

    def slowest(self, job_id: str) -> list[Activity]:
        """Return the twenty finished shards that took longest, slowest first."""
        return self._activities("slowest", job_id)

    def running(self, job_id: str | None = None) -> list[Activity]:
        """Return the running units of one job or of all, oldest first."""
        return self._activities("running", job_id)

    def causes(self, job_id: str, limit: int = 50) -> list[Cause]:
        """Return why files have failed so far, the commonest cause first."""
        return self._list("causes", Cause, job=job_id, limit=limit)

    def failures(self, job_id: str, offset: int, limit: int) -> list[Failure]:
        """Return a page of the files that have failed so far. Those of one cause lie together."""
        return self._list("failures", Failure, job=job_id, offset=offset, limit=limit)

    def lost_workers(self) -> list[WorkerStatus]:
        """Return the workers that stopped answering in the last day, the latest first."""
        lost = self._list("lost_workers", WorkerStatus)
        return sorted(lost, key=lambda worker: (-worker.seen, worker.name))

    def workers(self) -> list[WorkerStatus]:
        """Return the live workers, by name."""
        workers = self._call("workers", dict[str, WorkerStatus])
        return [workers[name] for name in sorted(workers)]

    def backlogs(self) -> list[Backlog]:
        """Return the backlog of each queue that has a job or a worker."""
        queues: dict[str, Backlog] = {}
        for job in self.active_jobs():
            backlog = queues.setdefault(job.queue, Backlog(job.queue))
            backlog.jobs += 1
            backlog.units += max(job.units_left, 1) - job.running
            backlog.nbytes += job.total_bytes - job.nbytes
        for worker in self.workers():
            for queue in worker.queues:
                backlog = queues.setdefault(queue, Backlog(queue))
                backlog.workers += 1
                backlog.slots += worker.slots
        return [queues[name] for name in sorted(queues)]

    def _list(self, operation: str, item: type[T], **given: Any) -> list[T]:
        """Run an operation that answers with a list. Lua has no empty list, and sends null instead."""
        return self._call(operation, list[item] | None, **given) or []  # type: ignore[valid-type]

    def _record(self, job_id: str, suffix: str, kind: type[T]) -> T | None:
        text = self._call("text", job=job_id, suffix=suffix)
        return msgspec.json.decode(text, type=kind) if text else None

    def _activities(self, operation: str, job_id: str | None) -> list[Activity]:
        found = self._list(operation, tuple[str, Ticket, float], job=job_id)
        return sorted((_activity(*entry) for entry in found), key=lambda activity: -activity.seconds)


def _page(counts: Mapping[str, int], chosen: str, jobs: list[JobStatus]) -> JobPage:
    counts = {state: counts.get(state, 0) for state in LEDGER_STATES}
    shown = {state: many for state, many in counts.items() if chosen in ("", state)}
    return JobPage(sum(shown.get(state, 0) for state in ACTIVE_STATES), sum(shown.values()), counts, jobs)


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
