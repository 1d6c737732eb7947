"""Pack a job's splits and kept parts into shards, and make a unit of each shard that must be written."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import Part
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.units import Unit
from shardmill.tasks.planning import kept_rows
from shardmill.tasks.planning.cutting import Cuts
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.shards import (
    InputSplit,
    ReceiptIndex,
    ShardPlan,
    ShardSplit,
    files_of,
    is_reordered,
    pack,
)
from shardmill.tasks.readers.stored import select


class Shard(NamedTuple):
    """Consecutive splits, with their digests and the receipts of any runs that have written them."""

    splits: list[ShardSplit]
    ids: list[str]
    receipts: list[Receipt]


def pack_shards(
    listing: Listing, cuts: Cuts, size: int, chosen_size: int | None, done: ReceiptIndex[Receipt]
) -> Iterator[Part | Shard]:
    """Yield, in row order, each stored part that stays and each shard of about `size` bytes.

    A merge cuts up a stored part only if that is larger than the `chosen_size` of the user.
    """
    for is_split, slots in itertools.groupby(
        _slots(listing, cuts, chosen_size), lambda slot: isinstance(slot, ShardSplit)
    ):
        if not is_split:
            yield from (slot for slot in slots if isinstance(slot, Part))
            continue
        splits = [slot for slot in slots if isinstance(slot, ShardSplit)]
        ids = [records.digest(split) for split in splits]
        for chosen, receipts in pack(splits, ids, size, done):
            yield Shard(splits[chosen], ids[chosen], receipts)


def _slots(listing: Listing, cuts: Cuts, chosen_size: int | None) -> Iterator[kept_rows.Slot]:
    if not listing.repacks:
        slots = kept_rows.extend(listing, cuts.splits)
        return _sides_apart(slots) if listing.export and listing.export.has_splits else slots
    return itertools.chain(*(kept_rows.repack(dataset, chosen_size) for dataset in listing.carried))


def _sides_apart(slots: Iterator[kept_rows.Slot]) -> Iterator[kept_rows.Slot]:
    """Leave a gap, which no shard spans, after each side of the query."""
    for _, side in itertools.groupby(slots, lambda slot: isinstance(slot, InputSplit) and slot.file.sides[0]):
        yield from (*side, None)


def assign_units(
    shards: list[Part | Shard], shard_plan: ShardPlan, output: str, done: ReceiptIndex[Receipt]
) -> tuple[list[Part | str], list[tuple[Unit, list[ShardSplit]]]]:
    """Return the dataset's order, as parts that stay and ids of shards, and each shard's unit and splits."""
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
    """Number the units that share a label, as those of one big file do."""
    totals, seen = Counter(unit.label for unit, _ in work), Counter[str]()
    for unit, splits in work:
        seen[unit.label] += 1
        if totals[unit.label] > 1:
            unit = replace(unit, label=f"{unit.label} ({seen[unit.label]:,} of {totals[unit.label]:,})")
        yield unit, splits
