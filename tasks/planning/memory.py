"""List the one input of `shardmill.write`: rows in memory, under a source name that is still free."""

import itertools

from shardmill.storage.dataset.manifest import Manifest
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.planning.listing import Listing, kept_by_mode, new_listing

_USUAL_SOURCE = "memory"


def list_memory(spec: JobSpec, manifest: Manifest | None) -> Listing:
    """Make the listing. The spec's input, if it has one, is the name that the user gave to the rows."""
    kept = kept_by_mode(spec, manifest)
    taken = {file.name for file in kept.catalog.files} if kept else set()
    usual = itertools.chain([_USUAL_SOURCE], (f"{_USUAL_SOURCE}-{number}" for number in itertools.count(2)))
    source = spec.inputs[0] if spec.inputs else next(name for name in usual if name not in taken)
    if source in taken:
        raise UsageError(f"{spec.output} already holds the source {source!r}: choose another name")
    # A root of its own tells these rows from those of any other call, when datasets are merged.
    file = InputFile(f"/{_USUAL_SOURCE}/{spec.run}", source, 0, spec.run)
    return new_listing(spec, manifest, kept, spec.run, Scan(), fresh=[file])
