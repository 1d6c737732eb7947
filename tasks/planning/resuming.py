"""Keep an old job, when it is resumed, from undoing a later job's commit to the same output."""

from shardmill.storage.dataset.manifest import Manifest, find_manifest
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import RunState


def expected_generation(run: RunState) -> int:
    """Return the generation that a run left its output at. Raises `UsageError` if it has moved on."""
    if manifest := find_manifest(run.store):
        refuse_if_overtaken(run, manifest)
    return manifest.generation if manifest else 0


def refuse_if_overtaken(run: RunState, manifest: Manifest) -> None:
    """Raise `UsageError` if this manifest, the newest of the run's output, is that of a later job."""
    if run.generation:
        is_later = manifest.generation >= run.generation and manifest.change != run.goal.change
    else:  # It ended before it had looked at the output.
        is_later = manifest.run > run.spec.run
    if is_later:
        raise _overtaken(run.spec, manifest)


def check_not_overtaken(spec: JobSpec, manifest: Manifest | None) -> None:
    """Refuse a resumed job if a commit came while it waited to start."""
    if manifest and spec.expects not in (None, manifest.generation) and manifest.job != spec.id:
        raise _overtaken(spec, manifest)


def _overtaken(spec: JobSpec, manifest: Manifest) -> UsageError:
    return UsageError(
        f"job {spec.id} cannot go on, as the later job {manifest.job} has committed to {spec.output}: "
        "if you mean to change that dataset, start the job again by its own command"
    )
