"""Run a job on this machine's cores, with no server.

Only the children touch storage: a process that has used an object store cannot fork safely.
"""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import msgspec

from shardmill.tasks.faults import Watcher
from shardmill.tasks.job import Job
from shardmill.tasks.progress import Due, Outcome, Unit
from shardmill.tasks.schedule import advance, give_up, perform
from shardmill.tasks.spec import JobSpec
from shardmill.worker.pool import Pool, Report, usable_cpus
from shardmill.worker.retry import Setback, retry_delay, time_limit
from shardmill.worker.status import Status

_TICK_SECONDS = 0.1
_ADVANCE = Unit("list", "advance")


class _Call(NamedTuple):
    unit: Unit
    attempts: int = 0
    lost_to: str | None = None  # The cause to give the unit up with.
    not_before: float = 0


class _Reporter(Watcher):
    def __init__(self, report: Report) -> None:
        self._report, self._next = report, time.monotonic() + _TICK_SECONDS

    def wrote(self, rows: int, nbytes: int) -> None:
        if time.monotonic() >= self._next:
            self._report((rows, nbytes))
            self._next = time.monotonic() + _TICK_SECONDS


def run_locally(spec: JobSpec) -> Iterator[Status]:
    """Yield the job's status as it runs. The last has the outcome. This process must be safe to fork."""
    workers = spec.options.workers or usable_cpus()
    job = Job(msgspec.structs.replace(spec, options=msgspec.structs.replace(spec.options, workers=workers)))

    def serve(call: _Call, report: Report) -> Due | Outcome | None:
        if call.unit == _ADVANCE:
            return advance(job)
        if call.lost_to:
            return give_up(job, call.unit, call.lost_to)
        return perform(job, call.unit, _Reporter(report), is_retry=call.attempts > 0)

    status = Status(id=spec.id, output=spec.output)
    with Pool(workers, serve) as pool:
        result = None
        while not isinstance(result, Outcome):
            if result is None:
                result = yield from _drive(pool, spec, [_ADVANCE], _Tally(status, Due([])))
            else:
                tally = _Tally(status, result)
                result = yield from _drive(pool, spec, result.units, tally)
                status = tally.status()
    yield msgspec.structs.replace(status, outcome=result, plan=result.plan or status.plan)


def _drive(pool: Pool, spec: JobSpec, units: list[Unit], tally: "_Tally") -> Generator[Status, None, Any]:
    """Run units until all have ended or one returns something."""
    waiting = deque(map(_Call, units))
    while waiting or pool.running:
        while waiting and pool.has_room and waiting[0].not_before <= time.monotonic():
            call = waiting.popleft()
            pool.start(call, call, time_limit(spec, call.unit))
        yield tally.status()
        for call, kind, value in pool.events(_TICK_SECONDS):
            if kind == "report":
                tally.running[call.unit.id] = value
            elif kind == "result" and value is not None:
                return value
            elif kind == "result":
                tally.finish(call.unit)
            elif retry := _retry(call, value):
                waiting.append(retry)
            else:
                return Outcome("failed", f"cannot go on with {spec.output}: {value.cause}", 1)
    return None


def _retry(call: _Call, setback: Setback) -> _Call | None:
    delay = retry_delay(setback, call.attempts + 1)
    if delay is not None:
        return call._replace(attempts=call.attempts + 1, not_before=time.monotonic() + delay)
    return None if call.lost_to or call.unit == _ADVANCE else _Call(call.unit, lost_to=setback.cause)


class _Tally:
    """Counts a round's progress."""

    def __init__(self, before: Status, due: Due) -> None:
        self._before, self._done = before, Counter[str]()
        self.running: dict[str, tuple[int, int]] = {}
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
        )
