"""Choose the row layout and the schema from all probes, and cut the work into shards.

A plan follows from the listing, the probes, the failures and the receipts alone. So it is revised by
making it again, which keeps every receipt that still holds.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from shardmill.storage import records
from shardmill.storage.errors import InputError
from shardmill.storage.files import Failure, some_of
from shardmill.storage.manifest import Origin, Part
from shardmill.storage.receipts import Receipt
from shardmill.storage.types import Record, arrow_schema
from shardmill.tasks import carry
from shardmill.tasks.agreement import Claims, agree, check_columns
from shardmill.tasks.job import Job
from shardmill.tasks.limits import check_free_space, check_shard_count
from shardmill.tasks.listing import Listing
from shardmill.tasks.progress import PlanSummary, Role, Unit
from shardmill.tasks.shards import (
    LARGEST_SHARD,
    FileRange,
    Piece,
    ReceiptIndex,
    Recipe,
    even_shard_size,
    files_of,
    pack,
    weight,
)
from shardmill.tasks.sources import open_source
from shardmill.tasks.sources.base import Layout, Probed, Source
from shardmill.tasks.stored import StoredForm, select

_USUAL_WORKERS = 8


class Shard(NamedTuple):
    pieces: list[Piece]
    ids: list[str]
    receipts: list[Receipt]


class Plan(NamedTuple):
    recipe: Recipe
    origin: Origin | None
    order: list[Part | str]  # The dataset's parts: those that stay, and the ids of the shards.
    work: list[tuple[Unit, list[Piece]]]
    summary: PlanSummary


class _Cuts(NamedTuple):
    ranges: dict[str, list[FileRange]]
    claims: Claims


def make_plan(job: Job, listing: Listing, probed: list[Probed]) -> Plan:
    """Files that turn out not to fit are recorded as failures of the run, and have no say."""
    source = open_source(listing.read) if listing.fresh else None
    settle = source.settle if source else None
    origins = [dataset.catalog.origin for dataset in listing.carried]
    origin = origins[0] if origins and all(_same_origin(origins[0], other) for other in origins) else None
    layout = msgspec.convert(origin.layout, Layout) if origin else None
    forms = {
        kept.location: StoredForm(kept.manifest.schema, kept.manifest.encoding) for kept in listing.carried
    }
    fixed = {
        kept.manifest.schema: [kept.location] for kept in listing.carried if kept.manifest.rows or not probed
    }
    size = _shard_size(job, listing, probed)

    failed = job.failures()
    probed = [file for file in probed if file.file.name not in failed]
    receipts = _load_receipts(job)
    _check_limits(job, listing, probed, size, receipts)
    if source and probed:
        layout = source.arrange(probed, layout)
        origin = Origin(_plain(listing.read), _plain(layout))
    layout = layout or Layout("Rows are copied as they are." if origins else "No file could be read.")
    cuts = _cut_files(job, source, probed, layout, size, bool(fixed)) if source else _Cuts({}, {})
    while True:
        provisional, conflicts = agree(fixed, cuts.claims, settle)
        if not conflicts:
            basis = records.digest(listing.read, layout.decision, provisional, listing.encoding)
            done = ReceiptIndex([receipt for receipt in receipts if receipt.basis == basis])
            items = list(_items(job, listing, cuts))
            shards = list(_shards(items, size, done))
            schema, conflicts = agree({provisional: ["the other files"]}, _widenings(shards), settle)
        if not conflicts:
            break
        job.record_failures("plan", conflicts)
        cuts = _without(cuts, {failure.file for failure in conflicts})

    if listing.encoding.format == "parquet":
        from shardmill.storage.parquet import check_types

        check_types(arrow_schema(schema))
    recipe = Recipe(basis, listing.read, layout.decision, schema, listing.encoding, forms)
    order, work = _assign(shards, recipe, job.spec.output, done)
    return Plan(
        recipe, origin, order, work, _summarise(job, listing, layout, schema, [unit for unit, _ in work])
    )


def _plain(record: msgspec.Struct) -> dict[str, object]:
    return msgspec.json.decode(msgspec.json.encode(record))


def _same_origin(first: Origin | None, other: Origin | None) -> bool:
    if first is None or other is None:
        return False
    return first.options == other.options and first.layout["decision"] == other.layout["decision"]


def _shard_size(job: Job, listing: Listing, probed: list[Probed]) -> int:
    """The first run's choice stands, so that a resumed job cuts its files in the same places."""
    if listing.shard_size:
        return listing.shard_size
    total = sum(weight(probe.nbytes) for file in probed for probe in file.probes)
    workers = job.spec.options.workers or _USUAL_WORKERS
    if job.spec.action == "merge":
        return LARGEST_SHARD
    size = max(even_shard_size(total, workers), carry.room_to_rewrite(listing))
    key = job.staged(f"shard-sizes/{job.spec.id}")
    return size if not total or records.save(job.store, key, size) else records.load(job.store, key, int)


def _check_limits(
    job: Job, listing: Listing, probed: list[Probed], size: int, receipts: list[Receipt]
) -> None:
    nbytes = sum(probe.nbytes for file in probed for probe in file.probes)
    if job.spec.action == "merge":
        nbytes = sum(dataset.manifest.nbytes for dataset in listing.carried)
    # Compression, or a step that filters, leaves the output's size unknown.
    is_known = listing.encoding.compression == "none" and not (listing.read.steps or listing.read.sides)
    if job.spec.action != "inspect" and is_known:
        check_free_space(job.spec.output, nbytes - sum(receipt.part.file.nbytes for receipt in receipts))
    check_shard_count(nbytes, size)


def _cut_files(
    job: Job, source: Source, probed: list[Probed], layout: Layout, size: int, has_schema: bool
) -> _Cuts:
    cuts, failures = _Cuts({}, {}), []
    empty: Claims = {}
    for file in probed:
        try:
            schema, splits = source.cut(file, layout.decision, size)
            if schema not in cuts.claims:
                check_columns(schema)
        except InputError as error:
            failures.append(Failure(file.file.name, str(error)))
            continue
        cuts.ranges[file.file.name] = [FileRange(file.file, split) for split in splits]
        has_say = any(split.rows != 0 for split in splits)
        (cuts.claims if has_say else empty).setdefault(schema, []).append(file.file.name)
    if failures:
        job.record_failures("plan", failures)
    # With no rows anywhere, the fullest of the empty files still gives the dataset its columns.
    fullest = sorted(empty.items(), key=lambda claim: (-len(claim[0].fields), min(claim[1])))[:1]
    return cuts if cuts.claims or has_schema else cuts._replace(claims=dict(fullest))


def _without(cuts: _Cuts, files: set[str]) -> _Cuts:
    claims = {schema: [name for name in names if name not in files] for schema, names in cuts.claims.items()}
    ranges = {name: ranges for name, ranges in cuts.ranges.items() if name not in files}
    return _Cuts(ranges, {schema: names for schema, names in claims.items() if names})


def _load_receipts(job: Job) -> list[Receipt]:
    folder = job.staged("receipts")
    return records.load_all(job.store, [f"{folder}/{name}" for name in job.store.names(folder)], Receipt)


def _items(job: Job, listing: Listing, cuts: _Cuts) -> Iterator[carry.Item]:
    if job.spec.action != "merge":
        return carry.extend(listing, cuts.ranges)
    return itertools.chain(
        *(carry.repack(dataset, job.spec.options.shard_size) for dataset in listing.carried)
    )


def _shards(items: list[carry.Item], size: int, done: ReceiptIndex) -> Iterator[Part | Shard]:
    for is_piece, group in itertools.groupby(items, lambda item: isinstance(item, Piece)):
        run = list(group)
        if not is_piece:
            yield from (item for item in run if isinstance(item, Part))
            continue
        pieces = [item for item in run if isinstance(item, Piece)]
        ids = [records.digest(piece) for piece in pieces]
        for chosen, receipts in pack(pieces, ids, size, done):
            yield Shard(pieces[chosen], ids[chosen], receipts)


def _widenings(shards: list[Part | Shard]) -> Claims:
    """What reading has shown the columns to need, beyond what the probes said."""
    claims: Claims = {}
    for receipt in (receipt for shard in shards if isinstance(shard, Shard) for receipt in shard.receipts):
        if receipt.widened_by:
            claims.setdefault(receipt.schema, []).append(receipt.widened_by)
    return claims


def _assign(
    shards: list[Part | Shard], recipe: Recipe, output: str, done: ReceiptIndex
) -> tuple[list[Part | str], list[tuple[Unit, list[Piece]]]]:
    order: list[Part | str] = []
    work = []
    for shard in shards:
        if isinstance(shard, Shard) and (kept := recipe.unchanged(shard.pieces)) and kept.dataset == output:
            shard = kept.part
        if isinstance(shard, Part):
            if recipe.forms[output].schema == recipe.schema:
                order.append(shard)
                continue
            whole = select(output, shard, 0, shard.spans)
            ids = [records.digest(whole)]
            shard = Shard([whole], ids, done.starting_at(ids, 0))
        finished = (receipt.shard for receipt in shard.receipts if receipt.schema == recipe.schema)
        shard_id = next(finished, None) or records.digest(recipe.basis, shard.ids, recipe.schema)
        counts = [piece.rows for piece in shard.pieces]
        rows = None if None in counts else sum(filter(None, counts))
        nbytes = sum(piece.nbytes for piece in shard.pieces)
        order.append(shard_id)
        work.append(
            (Unit("convert", shard_id, some_of(files_of(shard.pieces), 1), nbytes, rows), shard.pieces)
        )
    return order, list(_told_apart(work))


def _told_apart(work: list[tuple[Unit, list[Piece]]]) -> Iterator[tuple[Unit, list[Piece]]]:
    """Shards that share a label, as those of one big file do, are numbered among themselves."""
    totals, seen = Counter(unit.label for unit, _ in work), Counter[str]()
    for unit, pieces in work:
        seen[unit.label] += 1
        place = f" ({seen[unit.label]:,} of {totals[unit.label]:,})"
        yield (
            msgspec.structs.replace(unit, label=unit.label + place) if totals[unit.label] > 1 else unit,
            pieces,
        )


def _summarise(job: Job, listing: Listing, layout: Layout, schema: Record, units: list[Unit]) -> PlanSummary:
    noted = {role.name: role.note for role in layout.roles if role.role == "column"}
    roles = [Role(name, "column", str(kind), noted.get(name, "")) for name, kind in schema.fields]
    roles = roles or [role for role in layout.roles if role.role == "column"]  # Every file has failed.
    notes = list(layout.notes)
    if listing.passed_over:
        notes.append(
            f"Passed over, as they are not {listing.read.reader} files: {some_of(listing.passed_over)}."
        )
    counts = [unit.rows for unit in units]
    return PlanSummary(
        reader=listing.read.reader or "",
        sentence=layout.sentence,
        roles=roles + [role for role in layout.roles if role.role != "column"],
        notes=notes,
        files=len(listing.fresh),
        rows=None if None in counts else sum(filter(None, counts)),
        nbytes=sum(unit.nbytes for unit in units),
        shards=len(units),
        failures=[Failure(*failure) for failure in job.failures().items()],
    )
