"""The stages of a verification: list the checks, run them in parallel, and report what they found."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import (
    DATA,
    Catalog,
    Origin,
    Part,
    load_catalog,
    load_manifest,
)
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import Failure
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.faults import Watcher, is_transient
from shardmill.tasks.jobs.state import CommitGoal, Round, RunState
from shardmill.tasks.jobs.units import Outcome, Unit
from shardmill.tasks.planning.comparison import Comparison, splits_of_files
from shardmill.tasks.planning.shards import even_shard_size, weight
from shardmill.tasks.readers.stored import StoredForm
from shardmill.tasks.verify.parts import PartCheck

Check: TypeAlias = PartCheck | Comparison


class _Verified(msgspec.Struct, frozen=True):
    """What all the checks need to know of the dataset."""

    form: StoredForm
    origin: Origin | None


def list_checks(job: RunState) -> None:
    """Check the manifest against the folder and the catalog, and start a round with the other checks."""
    (dataset,) = job.spec.inputs
    store = open_store(dataset)
    manifest = load_manifest(store)
    catalog = load_catalog(store, manifest)
    strangers = {f"{DATA}/{name}" for name in store.names(DATA)} - {file.path for file in manifest.parts}
    cause = "is no part of the dataset, but other readers will see it: move it away"
    failures = [Failure(path, f"{path} {cause}") for path in sorted(strangers)]
    if [file for file in manifest.parts if file.rows] != [
        part.file for part in catalog.parts if part.file.rows
    ]:
        failures.append(
            Failure(manifest.catalog, "it lists other parts than the manifest: restore both from a copy")
        )
    schema_only = [Part(file, [], [], None) for file in manifest.parts if not file.rows]
    checks: list[Check] = [PartCheck(part) for part in [*catalog.parts, *schema_only]]
    totals = Outcome("verified", "", 0, failures, manifest.rows, len(manifest.parts), manifest.nbytes)
    if job.spec.compares_inputs:
        checks += _comparisons(dataset, catalog, job.spec.options.workers or 1)
        totals = replace(totals, compared=len(catalog.files))
    work = [(_unit(number, check), check) for number, check in enumerate(checks)]
    job.begin(CommitGoal(1))
    shared = _Verified(StoredForm(manifest.schema, manifest.encoding), catalog.origin)
    job.add_round(1, work, shared, "report", for_next=totals)


def _unit(number: int, check: Check) -> Unit:
    rows = check.part.file.rows if isinstance(check, PartCheck) else 0
    return Unit("check", f"check{number}", check.label, check.nbytes, rows)


def run_check(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Run one check and store what it found, even if that is nothing."""
    shared, check = job.shared(unit.table, _Verified), job.instructions(unit, Check)
    try:
        if isinstance(check, PartCheck):
            failures = check.run(job.spec.inputs[0], shared.form, watcher)
        else:
            failures = check.run(shared.origin, shared.form.schema, watcher)
    except (ShardmillError, OSError) as error:
        if is_transient(error):
            raise
        failures = [Failure(check.label, str(error))]
    job.record_failures(unit.id, failures)


def report(job: RunState, last: Round) -> Outcome:
    """End the run with all that its checks found. It passes only if every check has stored a result."""
    totals = records.load(job.store, f"{last.table}.then", Outcome)
    results = records.load_all(
        job.store, [job.own(f"failures/{unit.id}") for unit in last.units], list[Failure]
    )
    if failures := list(dict.fromkeys(itertools.chain(totals.failures, *results))):
        message = f"{job.spec.inputs[0]} failed verification:"
        totals = replace(totals, state="failed", message=message, exit_status=1, failures=failures)
    outcome = job.conclude(totals)
    job.store.delete_folder(job.own("").rstrip("/"))
    return outcome


def _comparisons(dataset: str, catalog: Catalog, workers: int) -> Iterator[Comparison]:
    """Compare small files together, and a large one in a share for each worker."""
    if catalog.origin is None or catalog.is_reordered:
        raise UsageError(
            f"the rows of {dataset} were not all read from files in one way: leave out --sources"
        )
    ranges = splits_of_files(dataset, catalog)
    files = {file.name: file for file in catalog.files}
    weights = {name: weight(sum(stored.nbytes for stored in held)) for name, held in ranges.items()}
    size = even_shard_size(sum(weights.values()), workers)
    groups: list[list[str]] = []
    filled = size
    for name in ranges:
        if (filled := filled + weights[name]) > size:
            groups.append([])
            filled = weights[name]
        groups[-1].append(name)
    for group in groups:
        shares = min(workers, math.ceil(weights[group[0]] / size))
        for share in range(shares):
            yield Comparison([(files[name], ranges[name]) for name in group], share, shares)
