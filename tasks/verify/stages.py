"""The stages of a verification: list the checks, run them in parallel, and report what they found."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import DATA, Origin, Part, load_catalog, load_manifest
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import Failure, InputFile, some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.faults import Watcher, is_transient
from shardmill.tasks.jobs.state import CommitGoal, Round, RunState
from shardmill.tasks.jobs.units import Outcome, Unit
from shardmill.tasks.planning.comparison import Comparison, depends_on_all_inputs, splits_of_files
from shardmill.tasks.planning.shards import even_shard_size, weight
from shardmill.tasks.readers.stored import StoredDataset, StoredForm
from shardmill.tasks.verify.packing import decoded_bytes, packed
from shardmill.tasks.verify.parts import PartCheck
from shardmill.tasks.verify.reordered import ProbeCheck, RangeComparison, range_comparisons

Check: TypeAlias = PartCheck | ProbeCheck | Comparison | RangeComparison


_FILES_IN_A_PROBE = 128
_PART_COST_BYTES = 2 << 20  # Opening a part takes about as long as hashing this much.


class _CheckContext(msgspec.Struct, frozen=True):
    """What all the checks need to know of the dataset."""

    form: StoredForm
    origin: Origin | None

    @classmethod
    def of(cls, dataset: StoredDataset) -> Self:
        return cls(StoredForm(dataset.manifest.schema, dataset.manifest.encoding), dataset.catalog.origin)


class _Group(NamedTuple):
    """The checks of one unit."""

    checks: Sequence[Check]
    label: str
    nbytes: int
    rows: int = 0


def list_checks(job: RunState) -> None:
    """Start the round with the checks. For a shuffled dataset, first probe the inputs for its exchange."""
    (dataset,) = job.spec.inputs
    manifest = load_manifest(store := open_store(dataset))
    catalog = load_catalog(store, manifest)
    if job.spec.compares_inputs and catalog.origin is None:
        raise UsageError(
            f"the rows of {dataset} were not all read from files in one way: leave out --sources"
        )
    job.begin(CommitGoal(1))
    stored = StoredDataset(dataset, manifest, catalog)
    if not job.spec.compares_inputs:
        _start_checks(job, 1, stored, [])
    elif depends_on_all_inputs(catalog):
        records.save(job.store, job.own("dataset"), stored)
        job.add_round(1, _units("probe", _probe_checks(catalog.files)), _CheckContext.of(stored), "compare")
    else:
        _start_checks(job, 1, stored, _comparisons(stored, job.spec.options.workers or 1))


def plan_comparison(job: RunState, last: Round) -> None:
    """Start the next round of a shuffled dataset's exchange, or the round with the checks."""
    from shardmill.tasks.exchange.running import JobExchanges

    dataset, number = records.load(job.store, job.own("dataset"), StoredDataset), last.number + 1
    exchanges = JobExchanges(job, dataset.catalog.files)
    checks = exchanges.attempt(lambda: range_comparisons(job, dataset, exchanges), number, "compare")
    if checks is not None:
        _start_checks(job, number, dataset, (_Group([each], each.label, each.nbytes) for each in checks))


def _start_checks(job: RunState, number: int, dataset: StoredDataset, comparisons: Iterable[_Group]) -> None:
    """Start the round that checks the parts and makes these comparisons."""
    manifest, catalog = dataset.manifest, dataset.catalog
    groups = [*_part_checks(dataset, job.spec.options.workers or 1), *comparisons]
    failures = [*_check_listing(dataset), *itertools.starmap(Failure, job.failures().items())]
    totals = Outcome("verified", "", 0, failures, manifest.rows, len(manifest.parts), manifest.nbytes)
    if job.spec.compares_inputs:
        totals = replace(totals, compared=len(catalog.files))
    job.add_round(number, _units("check", groups), _CheckContext.of(dataset), "report", for_next=totals)


def _units(prefix: str, groups: Iterable[_Group]) -> list[tuple[Unit, Sequence[Check]]]:
    """Make a unit of each group. The prefix keeps its id apart from those of other rounds."""
    return [
        (Unit("check", f"{prefix}{place}", group.label, group.nbytes, group.rows), group.checks)
        for place, group in enumerate(groups)
    ]


def _check_listing(dataset: StoredDataset) -> Iterator[Failure]:
    """Check that the data folder and the catalog have the parts that the manifest lists, and no others."""
    listed, found = dataset.manifest.parts, open_store(dataset.location).names(DATA)
    for path in sorted({f"{DATA}/{name}" for name in found} - {file.path for file in listed}):
        yield Failure(path, f"{path} is no part of the dataset, but other readers will see it: move it away")
    catalogued = [part.file for part in dataset.catalog.parts if part.file.rows]
    if catalogued != [file for file in listed if file.rows]:
        cause = "it lists other parts than the manifest: restore both from a copy"
        yield Failure(dataset.manifest.catalog, cause)


def _part_checks(dataset: StoredDataset, workers: int) -> Iterator[_Group]:
    """Check small parts together, since a unit costs more than checking one of them."""
    schema_only = [Part(file, [], [], None) for file in dataset.manifest.parts if not file.rows]
    checks = [PartCheck(part) for part in [*dataset.catalog.parts, *schema_only]]

    def cost(check: PartCheck) -> int:
        return max(check.nbytes, _PART_COST_BYTES)

    for group in packed(checks, cost, even_shard_size(sum(map(cost, checks)), workers)):
        label, files = some_of([check.label for check in group], 1), [check.part.file for check in group]
        yield _Group(group, label, sum(file.nbytes for file in files), sum(file.rows for file in files))


def _probe_checks(files: list[InputFile]) -> Iterator[_Group]:
    for number, start in enumerate(range(0, len(files), _FILES_IN_A_PROBE)):
        check = ProbeCheck(files[start : start + _FILES_IN_A_PROBE], number)
        yield _Group([check], check.label, sum(file.size for file in check.files))


def _comparisons(dataset: StoredDataset, workers: int) -> Iterator[_Group]:
    """Compare small files together, and a large one in a share for each worker."""
    files = {file.name: file for file in dataset.catalog.files}
    held = splits_of_files(dataset.location, dataset.catalog)
    weights = {
        name: weight(sum(decoded_bytes(dataset.manifest.schema, each.rows, each.nbytes) for each in splits))
        for name, splits in held.items()
    }
    size = even_shard_size(sum(weights.values()), workers)
    for names in packed(held, weights.__getitem__, size):
        nbytes = sum(weights[name] for name in names)
        shares = min(workers, math.ceil(nbytes / size))
        for share in range(shares):
            comparison = Comparison([(files[name], held[name]) for name in names], share, shares)
            # If the file's splits do not count their rows, the first share needs the time to read them all.
            yield _Group([comparison], comparison.label, nbytes // shares if share else nbytes)


def run_check(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Run a unit's checks and store what they found, even if that is nothing."""
    context, failures = job.shared(unit.table, _CheckContext), []
    for check in job.instructions(unit, list[Check]):
        try:
            if isinstance(check, PartCheck):
                failures += check.run(job.spec.inputs[0], context.form, watcher)
            elif isinstance(check, ProbeCheck):
                failures += check.run(job, context.origin, watcher)
            else:
                failures += check.run(context.origin, context.form.schema, watcher)
        except (ShardmillError, OSError) as error:
            if is_transient(error):
                raise
            failures.append(Failure(check.label, str(error)))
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
