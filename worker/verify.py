"""Verify a dataset on this machine's cores."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from shardmill.storage.errors import ShardmillError
from shardmill.tasks.jobs.verdict import Verdict, VerifyRequest
from shardmill.tasks.verify.checks import Check, plan_checks
from shardmill.worker.pool import Pool, Report, usable_cpus


def verify_locally(request: VerifyRequest) -> Iterator[Verdict]:
    """Yield the verdict as it grows; the last is whole. This process must be safe to fork."""
    workers = request.workers or usable_cpus()

    def serve(check: Check | None, _: Report) -> Any:
        try:
            return check.run() if check else plan_checks(request, workers)
        except (ShardmillError, OSError) as error:
            return [f"{check.label}: {error}"] if check else error

    waiting: deque[Check | None] = deque([None])  # None plans the others, in a child, which may use a store.
    verdict = Verdict(0, 0, 0, [])
    with Pool(workers, serve) as pool:
        while waiting or pool.running:
            while waiting and pool.has_room:
                check = waiting.popleft()
                pool.start(check.label if check else request.dataset, check, float("inf"))
            for label, kind, value in pool.events(1):
                if isinstance(value, Exception):
                    raise value
                if kind == "failure":
                    verdict.problems.append(f"{label}: {value.cause}")
                elif isinstance(value, list):
                    verdict.problems.extend(value)
                else:
                    verdict, checks = value
                    waiting.extend(checks)
            yield msgspec.structs.replace(verdict, problems=sorted(set(verdict.problems)))
