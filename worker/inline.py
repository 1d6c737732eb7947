"""Run a job or a verification in the calling process, one unit at a time.

For functions that only the caller has, once it has used an object store and so cannot be forked.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from shardmill.storage.errors import TransientError
from shardmill.tasks.faults import Watcher
from shardmill.tasks.job import Job
from shardmill.tasks.progress import Due, Outcome
from shardmill.tasks.schedule import advance, perform
from shardmill.tasks.spec import JobSpec
from shardmill.tasks.verdict import Verdict, VerifyRequest
from shardmill.tasks.verify import plan_checks
from shardmill.worker.retry import Setback, retry_delay
from shardmill.worker.status import Status

T = TypeVar("T")


def run_inline(spec: JobSpec) -> Iterator[Status]:
    job, status = Job(spec), Status(id=spec.id, output=spec.output)
    result: Due | Outcome | None = None
    while not isinstance(result, Outcome):
        result = due = _retrying(advance, job)
        if isinstance(due, Due):
            for done, unit in enumerate(due.units):
                counts = {"units": len(due.units), "units_done": done}
                yield (status := msgspec.structs.replace(status, stage=unit.kind, plan=due.plan, **counts))
                if result := _retrying(perform, job, unit, Watcher()):
                    break
    yield msgspec.structs.replace(status, outcome=result, plan=result.plan or status.plan)


def verify_inline(request: VerifyRequest) -> Verdict:
    verdict, checks = _retrying(plan_checks, request, 1)
    verdict.problems.extend(problem for check in checks for problem in _retrying(check.run))
    return verdict


def _retrying(function: Callable[..., T], *arguments: Any) -> T:
    attempts = itertools.count(1)
    while True:
        try:
            return function(*arguments)
        except TransientError as error:
            if (delay := retry_delay(Setback("transient", str(error)), next(attempts))) is None:
                raise
            time.sleep(delay)
