"""Read the metadata of the input files, a batch to a unit."""

import math
from collections.abc import Sequence

import msgspec

from shardmill.storage import records
from shardmill.storage.inputs import Failure, InputFile, some_of
from shardmill.tasks.inputs.prefetch import fetching_ahead
from shardmill.tasks.jobs.faults import Watcher, blame
from shardmill.tasks.jobs.query import Query
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Unit
from shardmill.tasks.planning.dependencies import has_stale_needs, with_checksums
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.readers.base import Probe, Probed

_MOST_FILES_IN_A_UNIT = 256
_FEWEST_UNITS = 16  # Fixed, so that a resumed job finds the same batches on any number of cores.


class Target(msgspec.Struct, array_like=True):
    """An input to probe, or one section of it."""

    file: InputFile
    section: bytes | None = None


Work = list[tuple[Unit, list[Target]]]


def first_probes(job: RunState, files: Sequence[InputFile], query: Query) -> Work:
    """Group the inputs into the units that probe them."""
    count = min(_MOST_FILES_IN_A_UNIT, max(1, math.ceil(len(files) / _FEWEST_UNITS)))
    batches = [
        [Target(file) for file in files[start : start + count]] for start in range(0, len(files), count)
    ]
    return _units(job, batches, query)


def section_probes(job: RunState, files: Sequence[Probed], query: Query) -> Work:
    """Make a unit for each section that the first probes asked for."""
    batches = [[Target(file, section)] for file, probes in files for section in probes[0].sections]
    return _units(job, batches, query) if batches else []


def _units(job: RunState, batches: list[list[Target]], query: Query) -> Work:
    # What failed may have been mended outside the file, by installing a filter, so it is probed anew.
    suspects = job.failed_before()
    work = []
    for batch in batches:
        names = [target.file.name for target in batch]
        salt = "" if suspects.isdisjoint(names) else job.spec.run
        nbytes = sum(target.file.size for target in batch)
        work.append((Unit("probe", records.digest(query, batch) + salt, some_of(names, 1), nbytes), batch))
    return work


def probe_files(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Run a probe unit, and store its probes and failures."""
    reader = open_query(job.shared(unit.table, Query))
    given_up = {failure.file for failure in job.failures_of(unit.id)}
    probes: dict[str, Probe] = {}
    failures: list[Failure] = []
    for target in fetching_ahead(job.instructions(unit, list[Target]), lambda target: (target.file, 0)):
        if target.file.name not in given_up:
            watcher.reading(target.file.name)
            with blame(target.file, failures):
                probe = reader.probe(target.file, target.section)
                probes[target.file.name] = probe if target.section else with_checksums(target.file, probe)
    if failures:
        job.record_failures(unit.id, failures)
    records.save(job.store, job.staged(f"probes/{unit.id}"), probes)


def forget_stale_probes(job: RunState, work: Work) -> None:
    """Delete the probes that an earlier run left, if a file that they needed has changed since."""
    done = set(job.store.names(job.staged("probes")))
    for unit, batch in (entry for entry in work if entry[0].id in done):
        probes = records.find(job.store, key := job.staged(f"probes/{unit.id}"), dict[str, Probe]) or {}
        found = (
            Probed(target.file, [probes[target.file.name]]) for target in batch if target.file.name in probes
        )
        if any(has_stale_needs(each) for each in found):
            job.store.delete([key])


def collect(job: RunState, work: Work, found: dict[str, Probed]) -> None:
    """Add the stored results of finished probe units to `found`."""
    stored = records.load_all(
        job.store, [job.staged(f"probes/{unit.id}") for unit, _ in work], dict[str, Probe]
    )
    for (unit, batch), probes in zip(work, stored, strict=True):
        for file in (target.file for target in batch):
            if file.name in probes:
                found.setdefault(file.name, Probed(file, [])).probes.append(probes[file.name])
            elif not any(failure.file == file.name for failure in job.failures_of(unit.id)):
                job.record_failures(unit.id, [Failure(file.name, "it failed in another run of this job")])
