"""Keep an old job, when it is resumed, from undoing a later job's commit to the same output."""

from shardmill.storage.dataset.manifest import Manifest, find_manifest
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import RunState


def expected_generation(run: RunState) -> int:
    """Return the generation that a run left its output at. Raises `UsageError` if it has moved on."""
    manifest = find_manifest(run.store)
    if manifest is None:
        return 0
    if run.generation:
        is_later = manifest.generation >= run.generation and manifest.change != run.goal.change
    else:  # It ended before it had looked at the output.
        is_later = manifest.run > run.spec.run
    if is_later:
        raise _overtaken(run.spec, manifest)
    return manifest.generation


def check_not_overtaken(spec: JobSpec, manifest: Manifest | None) -> None:
    """Refuse a resumed job if a commit came while it waited to start."""
    if manifest and spec.expects not in (None, manifest.generation) and manifest.job != spec.id:
        raise _overtaken(spec, manifest)


def _overtaken(spec: JobSpec, manifest: Manifest) -> UsageError:
    return UsageError(
        f"job {spec.id} cannot go on, as the later job {manifest.job} has committed to {spec.output}: "
        "if you mean to change that dataset, start the job again by its own command"
    )
