"""Choose the row layout and the schema from all probes, and cut the work into shards.

A plan follows from the listing, the probes, the failures and the receipts alone. So it is revised by
making it again, which keeps every receipt that still holds.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.sizes import least_bytes
from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Origin, Part
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.errors import TransientError
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.query import loads_files, reader_name, stored_query
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import PlanSummary, Role, Unit
from shardmill.tasks.planning import kept_rows
from shardmill.tasks.planning.absences import missing_columns, unwritten_note
from shardmill.tasks.planning.cutting import Cuts, cut_inputs
from shardmill.tasks.planning.dependencies import settle_inputs, with_loaded_files
from shardmill.tasks.planning.limits import check_size
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.packing import Shard, assign_units, pack_shards
from shardmill.tasks.planning.schema import FilesBySchema, agree
from shardmill.tasks.planning.shards import (
    LARGEST_SHARD,
    ReceiptIndex,
    ShardPlan,
    ShardSplit,
    even_shard_size,
    weight,
)
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.query.workspace import ExchangeRequest, Workspace
from shardmill.tasks.readers.base import Layout, Probed, Reader
from shardmill.tasks.readers.stored import StoredForm

_SOURCE_BYTES = 4  # Of one row's index in `_source`.
_USUAL_WORKERS = 8

Exchange: TypeAlias = Callable[
    [int, ExchangeRequest], str
]  # As `Workspace.exchange`, given the size of a shard.


class Plan(NamedTuple):
    shard_plan: ShardPlan
    origin: Origin | None
    order: list[Part | str]  # The dataset's parts: those that stay, and the ids of the shards.
    work: list[tuple[Unit, list[ShardSplit]]]
    summary: PlanSummary
    workspace: Workspace


def settle_and_plan(
    job: RunState, listing: Listing, probed: list[Probed], exchange: Exchange | None = None
) -> tuple[Listing, Plan]:
    """Complete the listing with what the probes found, and make its plan."""
    while True:
        failed = job.failures()
        settled = settle_inputs(listing, probed, failed, job.spec.options)
        if refused := [failure for failure in settled.failures if failure.file not in failed]:
            job.record_failures("plan", refused)
        made = make_plan(job, settled.listing, settled.probed, exchange)
        # Stored rows must not give way to those of a file that has just failed.
        if settled.listing.gone == listing.gone or len(made.summary.failures) == len(failed):
            return with_loaded_files(settled.listing, made.workspace.needs), made


def make_plan(job: RunState, listing: Listing, probed: list[Probed], exchange: Exchange | None) -> Plan:
    """Choose the layout, the schema and the shards. Files that do not fit are recorded as failures."""
    workspace, trial = Workspace(job.workspace), job.spec.action == "inspect"
    reader = open_query(listing.query, workspace=workspace, trial=trial) if listing.fresh else None
    loads = loads_files(listing.query)  # Then only cutting tells how much there is to read.
    probed_sizes = [probe.nbytes for file in probed for probe in file.probes]
    size = LARGEST_SHARD if loads else _shard_size(job, listing, probed_sizes)

    failed, receipts = job.failures(), _load_receipts(job)
    probed = [file for file in probed if file.file.name not in failed]
    check_size(job.spec, listing, _declared_bytes(listing, probed), receipts, size)
    if exchange and probed:
        workspace.exchange = functools.partial(exchange, size)
        if not trial and not job.store.names(f"{job.workspace_key}/receipts"):
            # A mistake in a later step must show before the rows are exchanged.
            open_query(listing.query, workspace=workspace, trial=True).arrange(probed, None)
    origin, layout = _arrange(reader, listing, probed)
    if lacking := missing_columns(probed, layout):
        job.record_failures("plan", lacking)
        return make_plan(job, listing, probed, exchange)

    if reader and loads:
        found = cut_inputs(reader, probed, layout.decision, size).splits.values()
        size = _shard_size(job, listing, [split.nbytes for splits in found for split in splits])
    fixed = _stored_schemas(listing, has_new_rows=bool(probed_sizes))
    settle = reader.settle if reader else None
    cuts = cut_inputs(reader, probed, layout.decision, size, bool(fixed)) if reader else Cuts({}, {}, [])
    if cuts.failures:
        job.record_failures("plan", cuts.failures)
    while True:  # Each turn leaves out the files whose types conflict with the others'.
        is_replaced = kept_rows.replaces_whole_table(listing, cuts.splits)
        provisional, conflicts = agree({} if is_replaced else fixed, cuts.claims, settle)
        if not conflicts:
            basis = records.digest(listing.query, layout.decision, provisional, _form(listing))
            done = ReceiptIndex([receipt for receipt in receipts if receipt.basis == basis])
            shards = list(pack_shards(listing, cuts, size, job.spec.options.shard_size, done))
            reused = [receipt for shard in shards if isinstance(shard, Shard) for receipt in shard.receipts]
            schema, conflicts = agree({provisional: ["the other files"]}, _widenings(reused), settle)
        if not conflicts:
            break
        job.record_failures("plan", conflicts)
        cuts = cuts.without({failure.file for failure in conflicts})

    # Even a row of no width takes room for its source, and for the columns that other files have.
    rows = sum(each.rows or 0 for splits in cuts.splits.values() for each in splits)
    check_size(job.spec, listing, int(rows * (least_bytes(schema) + _SOURCE_BYTES)), receipts)
    if reader:
        for stored in fixed:
            reader.check_append(stored, schema)
    failures = job.failures()
    # A stale listing of a shared disk may hide a failure, and its file must not pass for converted.
    if unexplained := {file.name for file in listing.fresh} - cuts.splits.keys() - failures.keys():
        raise TransientError(f"the record of why {min(unexplained)} failed is not in sight yet")
    forms = {
        kept.location: StoredForm(kept.manifest.schema, kept.manifest.encoding) for kept in listing.carried
    }
    shard_plan = ShardPlan(
        basis,
        listing.query,
        layout.decision,
        schema,
        listing.encoding,
        forms,
        listing.repacks,
        workspace.folder,
    )
    order, work = assign_units(shards, shard_plan, job.spec.output, done)
    notes = [*layout.notes, *listing.notes, *unwritten_note(probed), *_notes_from_reading(reused)]
    summary = _summarise(listing, failures, layout, schema, [unit for unit, _ in work], notes)
    return Plan(shard_plan, origin, order, work, summary, workspace)


def _arrange(reader: Reader | None, listing: Listing, probed: list[Probed]) -> tuple[Origin | None, Layout]:
    """Decide what a row is. Rows that join stored ones keep their way of reading, if they all had one."""
    origins = [dataset.catalog.origin for dataset in listing.carried]
    origin = origins[0] if origins and all(_same_origin(origins[0], other) for other in origins) else None
    origin = listing.export.origin if listing.export else origin
    layout = msgspec.convert(origin.layout, Layout) if origin else None
    if reader and probed:
        layout = reader.arrange(probed, layout)
        origin = Origin(_plain(listing.query), _plain(layout))
    return origin, layout or Layout("Rows are copied as they are." if origins else "No file could be read.")


def _stored_schemas(listing: Listing, *, has_new_rows: bool) -> FilesBySchema:
    """Return the schemas of the rows that are kept. That of an empty dataset gives way to new rows."""
    kept = [dataset for dataset in listing.carried if dataset.manifest.rows or not has_new_rows]
    schemas = {dataset.manifest.schema: [dataset.location] for dataset in kept}
    if listing.export and listing.export.schema:
        schemas[listing.export.schema] = ["the exported rows"]
    return schemas


def _declared_bytes(listing: Listing, probed: list[Probed]) -> int:
    if listing.repacks:
        return sum(dataset.manifest.nbytes for dataset in listing.carried)
    return sum(probe.nbytes for file in probed for probe in file.probes)


def _form(listing: Listing) -> object:
    """Return what decides how a shard's rows are stored."""
    return listing.export.settings if listing.export else listing.encoding


def _plain(record: msgspec.Struct) -> dict[str, object]:
    return msgspec.json.decode(msgspec.json.encode(record))


def _same_origin(first: Origin | None, other: Origin | None) -> bool:
    if first is None or other is None:
        return False
    return (
        stored_query(first.options) == stored_query(other.options)
        and first.layout["decision"] == other.layout["decision"]
    )


def _shard_size(job: RunState, listing: Listing, sizes: list[int]) -> int:
    """Choose the size of a shard. The first run's stands, so that a resumed job cuts in the same places."""
    if listing.shard_size:
        return listing.shard_size
    total = sum(map(weight, sizes))
    workers = job.spec.options.workers or _USUAL_WORKERS
    if listing.repacks:
        return LARGEST_SHARD
    size = max(even_shard_size(total, workers), kept_rows.room_to_rewrite(listing))
    key = job.staged(f"shard-sizes/{job.spec.id}")
    return size if not total or records.save(job.store, key, size) else records.load(job.store, key, int)


def _load_receipts(job: RunState) -> list[Receipt]:
    folder = job.staged("receipts")
    return records.load_all(job.store, [f"{folder}/{name}" for name in job.store.names(folder)], Receipt)


def _notes_from_reading(receipts: list[Receipt]) -> list[str]:
    """Return the notes of finished shards. Of those that agree up to a colon, the first is kept."""
    topics: dict[str, str] = {}
    for note in (note for receipt in receipts for note in receipt.notes):
        topics.setdefault(note.partition(": ")[0], note)
    return list(topics.values())


def _widenings(receipts: list[Receipt]) -> FilesBySchema:
    """Return what reading has shown the columns to need, beyond what the probes said."""
    claims: FilesBySchema = {}
    for receipt in receipts:
        if receipt.widened_by:
            claims.setdefault(receipt.schema, []).append(receipt.widened_by)
    return claims


def _summarise(
    listing: Listing,
    failures: dict[str, str],
    layout: Layout,
    schema: Record,
    units: list[Unit],
    notes: list[str],
) -> PlanSummary:
    noted = {role.name: role.note for role in layout.roles if role.role == "column"}
    roles = [Role(name, "column", str(kind), noted.get(name, "")) for name, kind in schema.fields]
    roles = roles or [role for role in layout.roles if role.role == "column"]  # Every file has failed.
    counts = [unit.rows for unit in units]
    return PlanSummary(
        reader=reader_name(listing.query),
        sentence=layout.sentence,
        roles=roles + [role for role in layout.roles if role.role != "column"],
        notes=notes,
        files=len(listing.fresh),
        rows=None if None in counts else sum(filter(None, counts)),
        nbytes=sum(unit.nbytes for unit in units),
        shards=len(units),
        failures=[Failure(*failure) for failure in failures.items()],
    )
