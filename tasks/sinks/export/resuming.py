"""Look up, for a job that has run before, what its export's journal now says."""

from shardmill.storage.stores import Store
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.sinks.export.publications import latest_publication, overtaken
from shardmill.tasks.sinks.registry import sink_named


def open_journal(run: RunState) -> Store:
    """Return the store that holds the journal of a run's export."""
    assert run.spec.export
    return sink_named(run.spec.export.sink)(run).journal


def expected_export_generation(run: RunState) -> int:
    """Return the generation that a run left its export at. Raises `UsageError` if it has moved on."""
    latest = latest_publication(open_journal(run))
    if latest is None:
        return 0
    # A run has no generation if it ended before it had looked at the output.
    is_later = latest.generation >= run.generation if run.generation else latest.run > run.spec.run
    if is_later and latest.job != run.spec.id:
        raise overtaken(run.spec, latest)
    return latest.generation
