"""The Python calls that run on this machine. Their keywords mirror the command line's options."""

from __future__ import annotations

import importlib
import sys
import tempfile
import threading
from typing import TYPE_CHECKING, Any

import shardmill
from shardmill.arguments import Inputs, Location, make_spec
from shardmill.outcomes import raise_if_failed
from shardmill.report.progress import follow
from shardmill.storage.errors import StorageError
from shardmill.storage.stores import absolute
from shardmill.tasks.jobs.processes import has_batch_functions
from shardmill.tasks.jobs.query import Scan, calls_functions
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.tasks.jobs.verdict import Verdict, VerifyRequest
from shardmill.worker.helper import in_fork, in_helper
from shardmill.worker.status import Status

if TYPE_CHECKING:
    from shardmill.dataset import Dataset


def convert(inputs: Inputs, output: Location, *, progress: bool = True, **options: Any) -> Dataset:
    """Convert files into a dataset, on every core. Calling it again resumes, or does nothing.

    `inputs` is a file, a folder, a glob or a URL, or a list of them. Raises `UsageError` for a wrong or
    ambiguous call, and `JobError` if the work fails.
    """
    return run_and_open(make_spec("convert", inputs, output, **options), progress=progress)


def merge(
    datasets: Inputs, output: Location, *, progress: bool = True, redis: str | None = None, **options: Any
) -> Dataset:
    """Combine, compact or re-encode datasets into a new one: here, or on the workers of a named `queue`."""
    return run_and_open(make_spec("merge", datasets, output, **options), progress=progress, redis=redis)


def inspect(inputs: Inputs, **options: Any) -> PlanSummary:
    """What `convert` would do, from the files' metadata. Files that would fail are in its `failures`."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        outcome = _run(make_spec("inspect", inputs, scratch, **options), progress=False)
    assert outcome.plan
    return outcome.plan


def verify(dataset: Location, *, sources: bool = False, workers: int | None = None) -> Verdict:
    """Check a dataset's files and, with `sources`, every value against its input.

    Raises `StorageError` with all that is wrong.
    """
    request = VerifyRequest(absolute(dataset), sources, workers)
    helper = in_fork if sources and has_batch_functions() else in_helper
    with helper("shardmill.worker.verify:verify_locally", request, Verdict) as verdicts:
        *_, verdict = verdicts
    if verdict.problems:
        raise StorageError("\n  ".join([f"{request.dataset} failed verification:", *verdict.problems]))
    return verdict


def run_and_open(spec: JobSpec, *, progress: bool, redis: str | None = None) -> Dataset:
    if spec.options.queue:
        from shardmill.job import submit_spec

        return submit_spec(spec, redis).wait(progress=progress)
    _run(spec, progress=progress, then_import="shardmill.dataset")
    return shardmill.open(spec.output)


def _run(spec: JobSpec, *, progress: bool, then_import: str = __name__) -> Outcome:
    helper = in_fork if _must_fork(spec) or _is_quicker_forked(spec) else in_helper
    with helper("shardmill.worker.local:run_locally", spec, Status) as statuses:
        importlib.import_module(then_import)  # While the helper starts, this process would only wait.
        return raise_if_failed(follow(statuses, visible=progress))


def _must_fork(spec: JobSpec) -> bool:
    """Whether the job may call batch functions of this process, which no fresh one could import."""
    inherits_steps = spec.options.mode in ("append", "sync") and isinstance(spec.query, Scan)
    return has_batch_functions() and (inherits_steps or calls_functions(spec.query))


def _is_quicker_forked(spec: JobSpec) -> bool:
    """Whether to fork for a frame's job, which saves loading NumPy and Arrow again.

    macOS's libraries do not survive a fork. Nor may a pool of threads that each start jobs: one would be
    copied while another holds a lock.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return not isinstance(spec.query, Scan) and sys.platform == "linux" and is_main
