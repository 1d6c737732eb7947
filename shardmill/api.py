"""The Python calls that run on this machine. Their keywords mirror the command line's options."""

from __future__ import annotations

import importlib
import sys
import tempfile
import threading
from typing import TYPE_CHECKING, Unpack

import shardmill
from shardmill.arguments import Inputs, Location, make_spec
from shardmill.options import takes_options
from shardmill.outcomes import raise_if_failed
from shardmill.report.progress import follow
from shardmill.storage.errors import StorageError
from shardmill.tasks.jobs.processes import has_batch_functions
from shardmill.tasks.jobs.query import Scan, calls_functions
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.verification import Verdict, verification_spec
from shardmill.worker.helper import in_fork, in_helper, is_untouched
from shardmill.worker.status import Status

if TYPE_CHECKING:
    from shardmill.dataset import Dataset
    from shardmill.keywords import ConvertKeywords, InspectKeywords, WriteKeywords


@takes_options("convert")
def convert(
    inputs: Inputs, output: Location, *, progress: bool = True, **options: Unpack[ConvertKeywords]
) -> Dataset:
    """Convert files into a dataset, on every core, and open it.

    Calling it again resumes an interrupted job, and does nothing to a finished one.

    Args:
        inputs: A file, a folder, a glob, a URL or a dataset, or a list of them.
        output: The dataset's folder or URL.
        progress: Whether to show the plan and the progress on standard error.

    Raises:
        UsageError: The call is wrong or ambiguous. Nothing was converted.
        JobError: The work failed. Its `failures` name each file and the cause.

    Example:
        ds = sm.convert("samples", "out", exclude="image", format="parquet")
    """
    return run_and_open(make_spec("convert", inputs, output, **options), progress=progress, is_frame=False)


@takes_options("write")
def merge(
    datasets: Inputs,
    output: Location,
    *,
    progress: bool = True,
    redis: str | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Combine, compact or re-encode datasets into a new one, and open it.

    It runs here, or on the workers of a `queue` if one is named.

    Args:
        datasets: Datasets or their locations, in the order that their rows are to have.
        output: The dataset's folder or URL.
        progress: Whether to show the plan and the progress on standard error.
        redis: The URL of the queue's Redis. The default is $SHARDMILL_REDIS, or else this machine's.

    Raises:
        UsageError: Rows would repeat, types conflict, or the call is wrong.
        JobError: The work failed.

    Example:
        ds = sm.merge(["out"], "packed", compression="zstd")
    """
    spec = make_spec("merge", datasets, output, **options)
    return run_and_open(spec, progress=progress, redis=redis, is_frame=False)


@takes_options("inspect")
def inspect(inputs: Inputs, **options: Unpack[InspectKeywords]) -> PlanSummary:
    """Return the plan that `convert` would follow, from the files' metadata. Nothing is written.

    The plan says what a row is (`sentence`), what becomes of each array (`roles`), and which files would
    fail (`failures`).

    Args:
        inputs: A file, a folder, a glob, a URL or a dataset, or a list of them.

    Raises:
        UsageError: The call is wrong, or the files can be read in several ways.

    Example:
        print(sm.inspect("samples").sentence)
    """
    with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        outcome = raise_if_failed(_run(make_spec("inspect", inputs, scratch, **options), False))
    assert outcome.plan
    return outcome.plan


def verify(
    dataset: Location,
    *,
    sources: bool = False,
    workers: int | None = None,
    queue: str | None = None,
    redis: str | None = None,
    progress: bool = True,
) -> Verdict:
    """Check a dataset's checksums, row counts and schema, and return the counts of what was checked.

    Args:
        dataset: A dataset or its location.
        sources: Whether also to read every input again, and compare each value with the stored one.
        workers: Processes to use. The default is one for each core.
        queue: The queue whose workers are to do the checks, in place of this machine.
        redis: The queue's Redis URL.
        progress: Whether to show the progress on standard error.

    Raises:
        StorageError: Something is wrong. The message lists every problem.

    Example:
        print(sm.verify("out", sources=True).rows)
    """
    with verification_spec(dataset, sources, workers=workers, queue=queue) as spec:
        outcome = _run(spec, progress, redis)
    verdict = Verdict.of(outcome)
    if verdict.problems:
        raise StorageError("\n  ".join([outcome.message, *verdict.problems]))
    return verdict


def run_and_open(
    spec: JobSpec, *, progress: bool, redis: str | None = None, is_frame: bool = True
) -> Dataset:
    """Run a job to its end, here or on its queue, and open its dataset."""
    raise_if_failed(_run(spec, progress, redis, is_frame))
    return shardmill.open(spec.output)


def run_to_end(spec: JobSpec, *, progress: bool, redis: str | None = None) -> Outcome:
    """Run a job that leaves no dataset, here or on its queue. Raises `UsageError` or `JobError`."""
    return raise_if_failed(_run(spec, progress, redis))


def _run(spec: JobSpec, progress: bool, redis: str | None = None, is_frame: bool = False) -> Outcome:
    """Follow a job to its end, on its queue or else in a helper process."""
    if spec.options.queue:
        from shardmill.job import submit_spec

        return follow(submit_spec(spec, redis).statuses(), visible=progress, with_changes=True)
    helper = in_fork if _must_fork(spec) or _may_fork(spec, is_frame) else in_helper
    with helper("shardmill.worker.local:run_locally", spec, Status) as statuses:
        if spec.action in ("convert", "merge"):  # While the helper starts, this process would only wait.
            importlib.import_module("shardmill.dataset")
        return follow(statuses, visible=progress, with_changes=True)


def _must_fork(spec: JobSpec) -> bool:
    """Whether the job may call batch functions of this process, which no fresh one could import."""
    inherits_steps = spec.compares_inputs or (
        spec.options.mode in ("append", "sync") and isinstance(spec.query, Scan)
    )
    return has_batch_functions() and (inherits_steps or calls_functions(spec.query))


def _may_fork(spec: JobSpec, is_frame: bool) -> bool:
    """Whether to fork, which saves loading again what this process has loaded.

    macOS's libraries do not survive a fork, and another thread may hold a lock at the moment of one. A call
    on plain files also stays clear of whatever the caller has done with h5py, and of a large caller's memory.
    """
    if is_frame or not isinstance(spec.query, Scan):
        return sys.platform == "linux" and threading.active_count() == 1
    return is_untouched()
