"""The stages of a verification: list the checks, run them in parallel, and report what they found."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import (
    DATA,
    Catalog,
    Manifest,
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
from shardmill.tasks.planning.comparison import Comparison, depends_on_all_inputs, splits_of_files
from shardmill.tasks.planning.shards import even_shard_size, weight
from shardmill.tasks.readers.stored import StoredDataset, StoredForm
from shardmill.tasks.verify.parts import PartCheck
from shardmill.tasks.verify.reordered import RangeComparison, range_comparisons

Check: TypeAlias = PartCheck | Comparison | RangeComparison


class _Verified(msgspec.Struct, frozen=True):
    """What all the checks need to know of the dataset."""

    form: StoredForm
    origin: Origin | None


def list_checks(job: RunState) -> None:
    """Start the round with the checks, or first have a shuffled dataset's rows exchanged again."""
    (dataset,) = job.spec.inputs
    manifest = load_manifest(store := open_store(dataset))
    catalog = load_catalog(store, manifest)
    if job.spec.compares_inputs and catalog.origin is None:
        raise UsageError(
            f"the rows of {dataset} were not all read from files in one way: leave out --sources"
        )
    job.begin(CommitGoal(1))
    if not job.spec.compares_inputs:
        _start_checks(job, 1, manifest, catalog, [])
    elif depends_on_all_inputs(catalog):
        records.save(job.store, job.own("dataset"), StoredDataset(dataset, manifest, catalog))
        job.add_round(1, [], None, "compare")
    else:
        _start_checks(
            job, 1, manifest, catalog, _comparisons(dataset, catalog, job.spec.options.workers or 1)
        )


def plan_comparison(job: RunState, last: Round) -> None:
    """Start the next round of a shuffled dataset's exchange, or the round with the checks."""
    from shardmill.tasks.exchange.running import JobExchanges

    dataset, number = records.load(job.store, job.own("dataset"), StoredDataset), last.number + 1
    exchanges = JobExchanges(job, dataset.catalog.files)
    checks = exchanges.attempt(lambda: range_comparisons(job, dataset.catalog, exchanges), number, "compare")
    if checks is not None:
        _start_checks(job, number, dataset.manifest, dataset.catalog, checks)


def _start_checks(
    job: RunState, number: int, manifest: Manifest, catalog: Catalog, comparisons: Iterable[Check]
) -> None:
    """Check the manifest against the folder and the catalog, and start a round with the other checks."""
    store = open_store(job.spec.inputs[0])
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
    failures += itertools.starmap(Failure, job.failures().items())
    totals = Outcome("verified", "", 0, failures, manifest.rows, len(manifest.parts), manifest.nbytes)
    if job.spec.compares_inputs:
        checks += comparisons
        totals = replace(totals, compared=len(catalog.files))
    work = [(_unit(place, check), check) for place, check in enumerate(checks)]
    shared = _Verified(StoredForm(manifest.schema, manifest.encoding), catalog.origin)
    job.add_round(number, work, shared, "report", for_next=totals)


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
