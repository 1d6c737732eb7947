"""Choose the row layout and the schema from all probes, and cut the work into shards.

A plan follows from the listing, the probes, the failures and the receipts alone. So it is revised by
making it again, which keeps every receipt that still holds.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.sizes import least_bytes
from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Origin, Part
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.errors import TransientError
from shardmill.storage.inputs import Failure, some_of
from shardmill.storage.stores import is_url
from shardmill.tasks.jobs.query import Scan, loads_files, reader_name, stored_query
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import PlanSummary, Role, Unit
from shardmill.tasks.planning import kept_rows
from shardmill.tasks.planning.absences import missing_columns, unwritten_note
from shardmill.tasks.planning.cutting import Cuts, cut_inputs
from shardmill.tasks.planning.dependencies import (
    settle_inputs,
    with_loaded_files,
)
from shardmill.tasks.planning.limits import check_expansion, check_free_space, check_shard_count
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.schema import FilesBySchema, agree
from shardmill.tasks.planning.shards import (
    LARGEST_SHARD,
    InputSplit,
    ReceiptIndex,
    ShardPlan,
    ShardSplit,
    even_shard_size,
    files_of,
    is_reordered,
    pack,
    weight,
)
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.query.workspace import Request, Workspace
from shardmill.tasks.readers.base import Layout, Probed
from shardmill.tasks.readers.stored import StoredForm, select

_SOURCE_BYTES = 4  # Of one row's index in `_source`.
_USUAL_WORKERS = 8

Exchange: TypeAlias = Callable[[int, Request], str]  # As `Workspace.exchange`, given the size of a shard.


class Shard(NamedTuple):
    splits: list[ShardSplit]
    ids: list[str]
    receipts: list[Receipt]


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
    settle = reader.settle if reader else None
    origins = [dataset.catalog.origin for dataset in listing.carried]
    origin = origins[0] if origins and all(_same_origin(origins[0], other) for other in origins) else None
    origin = listing.export.origin if listing.export else origin
    layout = msgspec.convert(origin.layout, Layout) if origin else None
    forms = {
        kept.location: StoredForm(kept.manifest.schema, kept.manifest.encoding) for kept in listing.carried
    }
    fixed = {
        kept.manifest.schema: [kept.location] for kept in listing.carried if kept.manifest.rows or not probed
    }
    if listing.export and listing.export.schema:
        fixed[listing.export.schema] = ["the exported rows"]
    loads = loads_files(listing.query)  # Then only cutting tells how much there is to read.
    probed_sizes = [probe.nbytes for file in probed for probe in file.probes]
    size = LARGEST_SHARD if loads else _shard_size(job, listing, probed_sizes)

    failed = job.failures()
    probed = [file for file in probed if file.file.name not in failed]
    receipts = _load_receipts(job)
    _check_size(job, listing, _declared_bytes(listing, probed), receipts, size)
    if exchange and probed:
        workspace.exchange = functools.partial(exchange, size)
        if not trial and not job.store.names(f"{job.workspace_key}/receipts"):
            # A mistake in a later step must show before the rows are exchanged.
            open_query(listing.query, workspace=workspace, trial=True).arrange(probed, None)
    if reader and probed:
        layout = reader.arrange(probed, layout)
        origin = Origin(_plain(listing.query), _plain(layout))
    layout = layout or Layout("Rows are copied as they are." if origins else "No file could be read.")
    if lacking := missing_columns(probed, layout):
        job.record_failures("plan", lacking)
        return make_plan(job, listing, probed, exchange)
    listing = msgspec.structs.replace(listing, notes=[*listing.notes, *unwritten_note(probed)])
    if reader and loads:
        found = cut_inputs(reader, probed, layout.decision, size).splits.values()
        size = _shard_size(job, listing, [split.nbytes for splits in found for split in splits])
    cuts = cut_inputs(reader, probed, layout.decision, size, bool(fixed)) if reader else Cuts({}, {}, [])
    if cuts.failures:
        job.record_failures("plan", cuts.failures)
    while True:
        is_replaced = kept_rows.replaces_whole_table(listing, cuts.splits)
        provisional, conflicts = agree({} if is_replaced else fixed, cuts.claims, settle)
        if not conflicts:
            basis = records.digest(listing.query, layout.decision, provisional, _form(listing))
            done = ReceiptIndex([receipt for receipt in receipts if receipt.basis == basis])
            slots = list(_slots(job, listing, cuts))
            shards = list(_shards(slots, size, done))
            schema, conflicts = agree({provisional: ["the other files"]}, _widenings(shards), settle)
        if not conflicts:
            break
        job.record_failures("plan", conflicts)
        cuts = cuts.without({failure.file for failure in conflicts})

    # Even a row of no width takes room for its source, and for the columns that other files have.
    rows = sum(each.split.rows or 0 for splits in cuts.splits.values() for each in splits)
    _check_size(job, listing, int(rows * (least_bytes(schema) + _SOURCE_BYTES)), receipts)
    if reader:
        for stored in fixed:
            reader.check_append(stored, schema)
    listing = msgspec.structs.replace(listing, notes=[*listing.notes, *_notes_from_reading(shards)])
    failures = job.failures()
    # A stale listing of a shared disk may hide a failure, and its file must not pass for converted.
    if unexplained := {file.name for file in listing.fresh} - cuts.splits.keys() - failures.keys():
        raise TransientError(f"the record of why {min(unexplained)} failed is not in sight yet")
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
    order, work = _assign(shards, shard_plan, job.spec.output, done)
    return Plan(
        shard_plan,
        origin,
        order,
        work,
        _summarise(listing, failures, layout, schema, [unit for unit, _ in work]),
        workspace,
    )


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


def _declared_bytes(listing: Listing, probed: list[Probed]) -> int:
    if listing.repacks:
        return sum(dataset.manifest.nbytes for dataset in listing.carried)
    return sum(probe.nbytes for file in probed for probe in file.probes)


def _check_size(job: RunState, listing: Listing, nbytes: int, receipts: list[Receipt], size: int = 0) -> None:
    """Refuse a job that would write about `nbytes`, in shards of `size`, if that is past a limit."""
    writes = job.spec.action != "inspect"
    # Compression, or a step that filters, leaves the output's size unknown.
    is_known = (
        listing.encoding.compression == "none" and isinstance(listing.query, Scan) and not listing.export
    )
    if writes and is_known:
        check_free_space(job.spec.output, nbytes - sum(receipt.part.file.nbytes for receipt in receipts))
    if size:
        check_shard_count(nbytes, size)
    if writes and listing.fresh and (not is_known or is_url(job.spec.output)):
        check_expansion(listing.query, listing.fresh, nbytes)


def _load_receipts(job: RunState) -> list[Receipt]:
    folder = job.staged("receipts")
    return records.load_all(job.store, [f"{folder}/{name}" for name in job.store.names(folder)], Receipt)


def _slots(job: RunState, listing: Listing, cuts: Cuts) -> Iterator[kept_rows.Slot]:
    if not listing.repacks:
        slots = kept_rows.extend(listing, cuts.splits)
        return _sides_apart(slots) if listing.export and listing.export.has_splits else slots
    return itertools.chain(
        *(kept_rows.repack(dataset, job.spec.options.shard_size) for dataset in listing.carried)
    )


def _sides_apart(slots: Iterator[kept_rows.Slot]) -> Iterator[kept_rows.Slot]:
    """Leave a gap, which no shard spans, after each side of the query."""
    for _, side in itertools.groupby(slots, lambda slot: isinstance(slot, InputSplit) and slot.file.sides[0]):
        yield from (*side, None)


def _shards(slots: list[kept_rows.Slot], size: int, done: ReceiptIndex[Receipt]) -> Iterator[Part | Shard]:
    for is_split, group in itertools.groupby(slots, lambda slot: isinstance(slot, ShardSplit)):
        run = list(group)
        if not is_split:
            yield from (slot for slot in run if isinstance(slot, Part))
            continue
        splits = [slot for slot in run if isinstance(slot, ShardSplit)]
        ids = [records.digest(split) for split in splits]
        for chosen, receipts in pack(splits, ids, size, done):
            yield Shard(splits[chosen], ids[chosen], receipts)


def _notes_from_reading(shards: list[Part | Shard]) -> list[str]:
    """The notes of the shards that are done. Of those that agree up to a colon, the first is kept."""
    topics: dict[str, str] = {}
    for receipt in (receipt for shard in shards if isinstance(shard, Shard) for receipt in shard.receipts):
        for note in receipt.notes:
            topics.setdefault(note.partition(": ")[0], note)
    return list(topics.values())


def _widenings(shards: list[Part | Shard]) -> FilesBySchema:
    """What reading has shown the columns to need, beyond what the probes said."""
    claims: FilesBySchema = {}
    for receipt in (receipt for shard in shards if isinstance(shard, Shard) for receipt in shard.receipts):
        if receipt.widened_by:
            claims.setdefault(receipt.schema, []).append(receipt.widened_by)
    return claims


def _assign(
    shards: list[Part | Shard], shard_plan: ShardPlan, output: str, done: ReceiptIndex[Receipt]
) -> tuple[list[Part | str], list[tuple[Unit, list[ShardSplit]]]]:
    order: list[Part | str] = []
    work = []
    for shard in shards:
        if (
            isinstance(shard, Shard)
            and (kept := shard_plan.unchanged(shard.splits))
            and kept.dataset == output
        ):
            shard = kept.part
        if isinstance(shard, Part):
            if shard_plan.forms[output].schema == shard_plan.schema:
                order.append(shard)
                continue
            whole = select(output, shard, 0, shard.spans)
            ids = [records.digest(whole)]
            shard = Shard([whole], ids, done.starting_at(ids, 0))
        finished = (receipt.shard for receipt in shard.receipts if receipt.schema == shard_plan.schema)
        shard_id = next(finished, None) or records.digest(shard_plan.basis, shard.ids, shard_plan.schema)
        counts = [split.rows for split in shard.splits]
        rows = None if None in counts else sum(filter(None, counts))
        nbytes = sum(split.nbytes for split in shard.splits)
        order.append(shard_id)
        label = (
            "reordered rows" if any(map(is_reordered, shard.splits)) else some_of(files_of(shard.splits), 1)
        )
        work.append((Unit("convert", shard_id, label, nbytes, rows), shard.splits))
    return order, list(_told_apart(work))


def _told_apart(work: list[tuple[Unit, list[ShardSplit]]]) -> Iterator[tuple[Unit, list[ShardSplit]]]:
    """Shards that share a label, as those of one big file do, are numbered among themselves."""
    totals, seen = Counter(unit.label for unit, _ in work), Counter[str]()
    for unit, splits in work:
        seen[unit.label] += 1
        place = f" ({seen[unit.label]:,} of {totals[unit.label]:,})"
        yield (
            msgspec.structs.replace(unit, label=unit.label + place) if totals[unit.label] > 1 else unit,
            splits,
        )


def _summarise(
    listing: Listing, failures: dict[str, str], layout: Layout, schema: Record, units: list[Unit]
) -> PlanSummary:
    noted = {role.name: role.note for role in layout.roles if role.role == "column"}
    roles = [Role(name, "column", str(kind), noted.get(name, "")) for name, kind in schema.fields]
    roles = roles or [role for role in layout.roles if role.role == "column"]  # Every file has failed.
    counts = [unit.rows for unit in units]
    return PlanSummary(
        reader=reader_name(listing.query),
        sentence=layout.sentence,
        roles=roles + [role for role in layout.roles if role.role != "column"],
        notes=[*layout.notes, *listing.notes],
        files=len(listing.fresh),
        rows=None if None in counts else sum(filter(None, counts)),
        nbytes=sum(unit.nbytes for unit in units),
        shards=len(units),
        failures=[Failure(*failure) for failure in failures.items()],
    )
