"""Decide, from the receipts alone, which round of an exchange is due or what its result is.

| Step | Rounds |
|---|---|
| sort | spill the rows |
| shuffle | count the rows if metadata does not, then spill each with a key made from its number |
| unique | spill the keys, then sift them for the first row of each |
| sample | count the rows if metadata does not |

Where a spill leaves too many runs to read from at once, rounds that combine them follow it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.columns.types import Record, Schema
from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.inputs import Failure, some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.exchange.units import (
    RECEIPTS,
    SPILLS,
    Combining,
    ExchangePlan,
    ExchangeReceipt,
    Ingesting,
    Sifting,
    Task,
    ordering_of,
)
from shardmill.tasks.jobs.steps import Sample, Shuffle, Unique
from shardmill.tasks.jobs.units import ParallelStageName, Unit
from shardmill.tasks.planning.cutting import cut_inputs
from shardmill.tasks.planning.schema import FilesBySchema, agree
from shardmill.tasks.planning.shards import InputSplit, ReceiptIndex, ShardPlan, pack
from shardmill.tasks.query.columns import subset
from shardmill.tasks.query.reordering import spills
from shardmill.tasks.query.reordering.orders import sample_limit
from shardmill.tasks.query.reordering.readers import check_step_keys
from shardmill.tasks.query.reordering.results import ExchangeResult, ReadSplit
from shardmill.tasks.query.reordering.sorted_rows import make_index, open_sorted_rows, read_footer
from shardmill.tasks.query.reordering.spills import BLOCK, SpillExtent
from shardmill.tasks.query.workspace import ExchangeRequest

MOST_RUNS = 256  # That are read from at once.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _COLUMN_BLOCK_BYTES = 32 << 10, 512 << 10, 512
_SIFT_BYTES = 64 << 20
_UNUSED_ENCODING = Encoding("arrow", "none", "arrow")


class RoundDue(Exception):
    """The exchange needs these units done. Then it is planned again."""

    def __init__(self, request: ExchangeRequest, plan: ExchangePlan, work: list[tuple[Unit, Task]]) -> None:
        self.request, self.plan, self.work = request, plan, work


class InputsRefused(Exception):
    """Some inputs cannot take part, so the exchange is to be planned without them."""

    def __init__(self, request: ExchangeRequest, failures: list[Failure]) -> None:
        self.request, self.failures = request, failures


class ExchangePlanner:
    """Plans one step's exchange in a folder, in units of about `size` bytes."""

    def __init__(self, request: ExchangeRequest, folder: str, size: int) -> None:
        self._request, self._folder, self._size = request, folder, size
        self._store, self._step = open_store(folder), request.step
        self._receipts = self._load_receipts()
        self.unmatched = Counter[str]()  # Of any joins whose rows were spilled.
        cuts = cut_inputs(request.reader, request.files, request.decision, size)
        self._refuse(cuts.failures)
        self._splits = [split for splits in cuts.splits.values() for split in splits]
        self._schema = self._agreed({}, cuts.claims)

    def _load_receipts(self) -> dict[str, ExchangeReceipt]:
        """Load the receipts, and delete any whose file is no longer whole."""
        store, names = self._store, self._store.names(RECEIPTS)
        found = records.load_all(store, [f"{RECEIPTS}/{name}" for name in names], ExchangeReceipt)
        sizes = {entry.key: entry.size for entry in store.walk(SPILLS)}

        def is_whole(end: SpillExtent | None) -> bool:
            if end is None or sizes.get(end.key) == end.offset + end.size:
                return True
            entry = store.stat(end.key)  # On NFS a listing may lack a fresh file.
            return entry is not None and entry.size == end.offset + end.size

        whole = {
            name: receipt for name, receipt in zip(names, found, strict=True) if is_whole(receipt.footer)
        }
        store.delete(f"{RECEIPTS}/{name}" for name in names if name not in whole)
        return whole

    def _refuse(self, failures: list[Failure]) -> None:
        if failures:
            raise InputsRefused(self._request, failures)

    def _agreed(self, fixed: FilesBySchema, claims: FilesBySchema) -> Schema:
        """Return the schema that holds the columns of all inputs, or refuse those that conflict."""
        schema, conflicts = agree(fixed, claims, self._request.reader.settle)
        self._refuse(conflicts)
        return schema

    def result(self) -> str:
        """Return the key of the stored result. Raises `RoundDue` or `InputsRefused` until there is one."""
        step, schema = self._step, self._schema
        if any(split.rows != 0 for split in self._splits):
            check_step_keys(step, [schema])
        else:
            # With no rows there may be no key column either, so a step that needs none stands in.
            step = self._step = Shuffle(0) if step.rows == "reorders" else Sample(0, 0)
        if isinstance(step, Shuffle | Sample):
            self._count()
        if isinstance(step, Sample):
            counts = [split.rows or 0 for split in self._splits]
            rows = sum(counts)
            count = min(rows, step.amount if isinstance(step.amount, int) else round(step.amount * rows))
            limit = sample_limit(step.seed, rows, count) if count else -1
            return self._stored(ExchangeResult(schema, self._found(counts, {}), limit=limit))
        is_whole = not isinstance(step, Unique)
        read = subset(schema, step.names) if isinstance(step, Unique) else schema
        plan, receipts = self._read("spill", self._splits, read, is_whole)
        counts = [count for receipt in receipts for count in receipt.counts]
        starts = itertools.accumulate((len(receipt.splits) for receipt in receipts), initial=0)
        constants = {
            start + number: extent
            for receipt, start in zip(receipts, starts, strict=False)
            for number, extent in receipt.constants.items()
        }
        found, index = self._found(counts, constants), self._index(plan, receipts)
        if is_whole:
            for receipt in receipts:
                self.unmatched.update(receipt.unmatched)
            return self._stored(ExchangeResult(plan.input.schema, found, index))
        ranges = open_sorted_rows(self._folder, index).ranges(min(self._size, _SIFT_BYTES))
        sifted = self._over_ranges("sift", plan, [Sifting(index, *rows) for rows in ranges])
        schema = Record.of(dict(schema.fields) | dict(plan.input.schema.fields))  # A key may have widened.
        return self._stored(
            ExchangeResult(schema, found, kept=self._stored([receipt.kept for receipt in sifted]))
        )

    def _stored(self, record: object) -> str:
        """Save a record under its digest, and return that key."""
        key = f"results/{records.digest(record)}"
        if not self._store.stat(key):
            records.save(self._store, key, record)
        return key

    def _found(self, counts: list[int], constants: dict[int, SpillExtent]) -> dict[str, list[ReadSplit]]:
        """Group the splits by input, given each one's number of rows and, by its number, its constants."""
        found: dict[str, list[ReadSplit]] = {}
        starts = itertools.accumulate(counts, initial=0)
        for number, (each, start, count) in enumerate(zip(self._splits, starts, counts, strict=False)):
            found.setdefault(each.file.name, []).append(
                ReadSplit(each.split, start, count, constants.get(number))
            )
        return found

    def _count(self) -> None:
        """Fill in the number of rows of each split whose metadata does not give it."""
        unknown = [split for split in self._splits if split.rows is None]
        _, receipts = self._read("count", unknown, subset(self._schema, ()), is_whole=False)
        counts = (count for receipt in receipts for count in receipt.counts)
        self._splits = [
            replace(each, split=replace(each.split, rows=next(counts))) if each.rows is None else each
            for each in self._splits
        ]

    def _read(
        self, stage: ParallelStageName, splits: list[InputSplit], schema: Schema, is_whole: bool
    ) -> tuple[ExchangePlan, list[ExchangeReceipt]]:
        """Return the receipts of a round that reads these splits, all in the one schema that they need."""
        request, only_counts = self._request, stage == "count"
        step = None if only_counts else self._step
        basis = records.digest(step, request.query, request.reader.reference, request.decision, schema)
        starts = list(itertools.accumulate((split.rows or 0 for split in splits), initial=0))
        if not isinstance(step, Shuffle):  # Only a random key depends on the rows before a shard.
            starts = [0] * len(starts)
        ids = [records.digest(split, start) for split, start in zip(splits, starts, strict=False)]
        done = ReceiptIndex([each for each in self._receipts.values() if each.basis == basis and each.splits])
        shards = list(pack(splits, ids, self._size, done))
        widenings: FilesBySchema = {}
        for receipt in (receipt for _, receipts in shards for receipt in receipts if not only_counts):
            if receipt.widened_by:
                widenings.setdefault(receipt.schema, []).append(receipt.widened_by)
        schema = self._agreed({schema: ["the other files"]}, widenings)
        given = ShardPlan(
            basis, request.query, request.decision, schema, _UNUSED_ENCODING, {}, False, self._folder
        )
        nbytes = sum(split.nbytes for split in splits)
        runs = max(1, len(shards), math.ceil(nbytes / spills.RUN_BYTES))
        plan = ExchangePlan(
            self._step,
            replace(given, reference=request.reader.reference),
            is_whole,
            self._block_bytes(runs, schema),
        )
        found, work = [], list[tuple[Unit, Task]]()
        for chosen, receipts in shards:
            found.append(next((each for each in receipts if only_counts or each.schema == schema), None))
            if not found[-1]:
                own = splits[chosen]
                label = some_of(list(dict.fromkeys(split.file.name for split in own)), 1)
                unit_id = records.digest(basis, ids[chosen], schema)
                unit = Unit(stage, unit_id, label, sum(split.nbytes for split in own))
                work.append((unit, Ingesting(own, ids[chosen], starts[chosen.start], only_counts)))
        if work:
            raise RoundDue(request, plan, work)
        return plan, list(filter(None, found))

    def _block_bytes(self, runs: int, schema: Schema) -> int:
        """Choose a size at which little is read in vain: about two blocks of every run, for each range."""
        wanted = spills.RUN_BYTES // (16 * min(runs, MOST_RUNS))
        smallest = max(_SMALLEST_BLOCK, len(schema.fields) * _COLUMN_BLOCK_BYTES)
        return max(1, min(max(min(wanted, _LARGEST_BLOCK), smallest), self._size // 8))

    def _over_ranges(
        self, stage: ParallelStageName, plan: ExchangePlan, tasks: Sequence[Combining | Sifting]
    ) -> list[ExchangeReceipt]:
        """Return the receipts of a round that reads ranges of sorted rows."""
        ids, work = [records.digest(task) for task in tasks], list[tuple[Unit, Task]]()
        for unit_id, task in zip(ids, tasks, strict=True):
            if unit_id not in self._receipts:
                nbytes = open_sorted_rows(self._folder, task.index).nbytes(task.start, task.stop)
                label = f"sorted rows from {task.start:,}"
                work.append((Unit(stage, unit_id, label, nbytes, task.stop - task.start), task))
        if work:
            raise RoundDue(self._request, plan, work)
        return [self._receipts[unit_id] for unit_id in ids]

    def _index(self, plan: ExchangePlan, receipts: list[ExchangeReceipt]) -> str:
        """Return the key of the index of these spills, combining their runs until there are few enough."""
        store, ordering = self._store, ordering_of(self._step, plan.input.schema)
        footers = [receipt.footer for receipt in receipts if receipt.footer]

        def outline(footer: SpillExtent) -> tuple[int, list[str]]:
            found = read_footer(store, footer)
            return int(np.frombuffer(found.blocks, BLOCK)["begins_run"].sum()), found.sources

        def stored(files: Iterable[tuple[SpillExtent, int]], sources: Sequence[str] = ()) -> str:
            extents, first_tags = zip(*files, strict=True)
            key = f"indexes/{records.digest(extents, first_tags, sources)}"
            if not store.stat(key):
                records.save(store, key, make_index(store, ordering, extents, first_tags, sources))
            return key

        outlines = store.for_each(outline, footers)
        sources = [source for _, own in outlines for source in own]
        if isinstance(self._step, Unique):
            tag_counts = [sum(receipt.counts) for receipt in receipts]
        else:
            tag_counts = [len(own) for _, own in outlines]
        tagged = zip(footers, itertools.accumulate(tag_counts, initial=0), strict=False)
        # Each holds whole runs: their number, and its spills with the first tag of each.
        pieces = [(runs, [file]) for (runs, _), file in zip(outlines, tagged, strict=True)]
        while (total := sum(runs for runs, _ in pieces)) > MOST_RUNS:
            count = min(math.ceil(total / MOST_RUNS), len(pieces))
            edges = [len(pieces) * number // count for number in range(count + 1)]
            keys = [
                stored(file for _, files in pieces[a:b] for file in files)
                for a, b in itertools.pairwise(edges)
            ]
            groups = [
                [Combining(key, *rows) for rows in open_sorted_rows(self._folder, key).ranges(self._size)]
                for key in keys
            ]
            plan = replace(plan, block_bytes=self._block_bytes(count, plan.input.schema))
            ends = (each.footer for each in self._over_ranges("combine", plan, [*itertools.chain(*groups)]))
            pieces = [
                (1, [(end, 0) for end in itertools.islice(ends, len(group)) if end])
                for group in groups
                if group
            ]
        return stored((file for _, files in pieces for file in files), sources)
