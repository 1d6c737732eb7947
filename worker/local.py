"""Run a job on this machine's cores, with no server."""

import contextlib
import os
import pkgutil
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from typing import Any

import msgspec

import shardmill.tasks.sinks.dataset  # noqa: F401  Loaded once here, or each child would load it.
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.stores import is_url
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.inputs.recognition import likely_reader
from shardmill.tasks.jobs.processes import importing
from shardmill.tasks.jobs.query import scans_in
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Due, Outcome, Unit
from shardmill.worker.attempts import REPORT_SECONDS, Reporter, make_attempt, with_workers
from shardmill.worker.pool import Pool, usable_cpus
from shardmill.worker.retry import ADVANCE, RESTART_NOTICE, Attempt, AttemptFailure, restart_of
from shardmill.worker.status import Status

_MOST_WAITING_PROCESSES = 32


def run_locally(spec: JobSpec) -> Iterator[Status]:
    """Yield the job's status as it runs. The last has the outcome. This process must be safe to fork."""
    _import_likely_readers(spec)
    last = yield from _run_once(spec)
    while last.outcome and (following := restart_of(spec, last.outcome)):
        yield Status(id=spec.id, output=spec.output, notice=RESTART_NOTICE)
        last = yield from _run_once(spec := following)
    yield last


def _import_likely_readers(spec: JobSpec) -> None:
    """Import the readers once, or each child would. Where there is an output already, none may be needed."""
    for scan in scans_in(spec.query) if spec.inputs and not os.path.exists(spec.output) else ():
        if (reader := likely_reader(scan.inputs[0])) and scan.read.reader in (None, reader):
            with importing(), contextlib.suppress(Exception):  # If it matters, a child will report it.
                pkgutil.resolve_name(FORMATS[reader].reader)


def _run_once(spec: JobSpec) -> Generator[Status, None, Status]:
    workers = spec.options.workers or _usual_workers(spec)
    job = with_workers(spec, workers)
    status = Status(id=spec.id, output=spec.output)
    with Pool(workers, lambda attempt, report: make_attempt(job, attempt, Reporter(report))) as pool:
        result = None
        while not isinstance(result, Outcome):
            if result is None:
                result = yield from _run_units(pool, spec, [ADVANCE], _StageProgress(status, Due([])))
            else:
                progress = _StageProgress(status, result)
                result = yield from _run_units(pool, spec, result.units, progress)
                status = progress.status()
    if result.exit_status == UsageError.exit_status:
        with contextlib.suppress(OSError, ShardmillError):  # The refusal is what the user needs to hear.
            job.discard()
    return msgspec.structs.replace(status, outcome=result, plan=result.plan or status.plan)


def _usual_workers(spec: JobSpec) -> int:
    """Choose how many processes to run: one a core, or several if they mostly wait for an object store."""
    cores = usable_cpus()
    return max(cores, min(4 * cores, _MOST_WAITING_PROCESSES)) if any(map(is_url, spec.inputs)) else cores


def _run_units(
    pool: Pool, spec: JobSpec, units: list[Unit], progress: "_StageProgress"
) -> Generator[Status, None, Any]:
    """Run units until all have ended or one returns something."""
    waiting = deque((0.0, Attempt(unit)) for unit in units)  # Each with the time before which it must wait.
    while waiting or pool.running:
        while waiting and pool.has_room and waiting[0][0] <= time.monotonic():
            _, attempt = waiting.popleft()
            pool.start(attempt, attempt, attempt.time_limit(spec.options.time_limit))
        yield progress.status()
        for attempt, kind, value in pool.events(REPORT_SECONDS):
            if kind == "report":
                progress.running[attempt.unit.id] = value
            elif value is None:
                progress.finish(attempt.unit)
            elif not isinstance(value, AttemptFailure):
                return value
            elif retry := attempt.after(value):
                waiting.append((time.monotonic() + retry.delay, retry))
                if value.kind in ("crash", "hang"):
                    progress.notice = _replacement_notice(attempt, value)
            else:
                return value.outcome(spec.output)
    return None


def _replacement_notice(attempt: Attempt, failure: AttemptFailure) -> str:
    subject = attempt.unit.label or f"the {attempt.unit.kind} stage"
    return f"Replaced the process that had {subject}, on try {attempt.failed + 1}: {failure.cause}."


class _StageProgress:
    """Counts the units, rows and bytes of one stage."""

    def __init__(self, before: Status, due: Due) -> None:
        self._before, self._done = before, Counter[str]()
        self.running: dict[str, tuple[int, int]] = {}
        self.notice = ""
        if due.units:
            every = [*due.units, *due.finished]
            total = sum(unit.nbytes for unit in every)
            self._before = Status(
                id=before.id,
                output=before.output,
                stage=every[0].kind,
                units=len(every),
                total_bytes=total,
                plan=due.plan,
            )
        for unit in due.finished:
            self.finish(unit)

    def finish(self, unit: Unit) -> None:
        rows, _ = self.running.pop(unit.id, (0, 0))
        self._done.update(units=1, rows=rows if unit.rows is None else unit.rows, nbytes=unit.nbytes)

    def status(self) -> Status:
        before, running = self._before, self.running.values()
        nbytes = before.nbytes + self._done["nbytes"] + sum(nbytes for _, nbytes in running)
        return msgspec.structs.replace(
            before,
            units_done=before.units_done + self._done["units"],
            rows=before.rows + self._done["rows"] + sum(rows for rows, _ in running),
            nbytes=min(nbytes, before.total_bytes),
            notice=self.notice,
        )
