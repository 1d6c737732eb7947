"""Read a split as batches of rows and as constants."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import array_of
from shardmill.tasks.layout.assignment import Assignment, assign
from shardmill.tasks.layout.blocks import source_name, unpack_items
from shardmill.tasks.layout.cutting import TreeSplit, chunk_rows
from shardmill.tasks.layout.decision import decode_decision
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.nesting import nest
from shardmill.tasks.layout.variables import Variable
from shardmill.tasks.readers.base import Constant, Reading, Rows
from shardmill.tasks.readers.batches import RunQueue
from shardmill.tasks.readers.tree import StepTooLong, Tree

_LEAST_SKIPPED_BYTES = 64 << 10  # Reading through a shorter stretch costs less than skipping it.
_LEAST_COLUMN_BYTES, _WIDE_BATCH_BYTES = 32 << 10, 16 << 20


class _Item(NamedTuple):
    """An item that is being read."""

    source: str
    variables: list[Variable]
    assignment: Assignment
    rows: int
    nbytes: int

    def column(self, name: str) -> Variable | None:
        place = self.assignment.columns.get(name)
        return None if place is None else self.variables[place]

    def attached(self, name: str) -> Variable | None:
        place = self.assignment.attached.get(name)
        return None if place is None else self.variables[place]

    def has(self, name: str) -> bool:
        return name in self.assignment.columns or name in self.assignment.attached


class _Field(NamedTuple):
    """A column, or a struct of columns, while `--nest` gathers them."""

    column: pa.Array
    is_held: arrays.Mask  # For each item.


def _struct(lengths: list[int], fields: dict[str, _Field]) -> _Field:
    """Make a struct column for `--nest`, which is null for each item that has none of its fields."""
    is_held = np.logical_or.reduce([field.is_held for field in fields.values()])
    absent = None if is_held.all() else np.repeat(~is_held, lengths)
    columns = {name: field.column for name, field in fields.items()}
    return _Field(arrays.record(columns, sum(lengths), absent), is_held)


def _repeated(row: pa.Array, count: int) -> pa.Array:
    return arrays.take(row, np.zeros(count, np.int64))


class TreeSplitRows:
    """Reads one split from an open tree."""

    def __init__(self, tree: Tree, reading: Reading, *, nested: bool, reference: bool) -> None:
        self._tree, self._decision, self._wanted = tree, decode_decision(reading.decision), reading.columns
        self._reading = reading
        self._row = 0  # Of the split, at which the next item starts.
        self._nested, self._reference = nested, reference
        self._outside: dict[str, pa.Array] = {}  # What is attached from outside the items.

    def read(self, file: str, tree_split: TreeSplit) -> Iterator[Rows | Constant]:
        block = tree_split.block
        assignments = [assign(form, self._decision, not tree_split.is_outside) for form in block.forms]
        items = []
        for item, (path, variables) in zip(block.items, unpack_items(block), strict=True):
            assignment = assignments[item.form]
            rows = item.sizes[assignment.rows_slot]
            repeated = sum(variables[place].nbytes for place in assignment.attached.values())
            items.append(
                _Item(source_name(file, path), variables, assignment, rows, item.nbytes + rows * repeated)
            )
        if tree_split.attached:
            wanted = [
                each for each in unpack_items(tree_split.attached)[0].variables if self._is_wanted(each.name)
            ]
            self._outside = {variable.name: self._values().whole(variable) for variable in wanted}
        for run in self._runs(items):
            if not (tree_split.rows and tree_split.rows[0]):
                yield from self._constants(run)
            filled = [item for item in run if item.rows]
            if len(filled) == 1 and not self._decision.whole:
                batches = self._needed_ranges(filled[0], *(tree_split.rows or (0, filled[0].rows)))
                if tree_split.runs:  # The rows are the steps of episodes.
                    sources = RunQueue(tree_split.runs)
                    batches = (Rows(rows.batch, sources.take(len(rows.batch))) for rows in batches)
                yield from batches
            elif filled:
                yield from self._needed_items(filled)

    def _needed_ranges(self, item: _Item, start: int, stop: int) -> Iterator[Rows]:
        """Yield these rows of one item, with no columns for the chunks in which a filter keeps none."""
        first, self._row = self._row, self._row + stop - start
        ranges = [range(start, stop)]
        if self._reading.rows is not None:
            chunk = chunk_rows(self._chosen(item, item.assignment.columns).values())
            least = _LEAST_SKIPPED_BYTES * item.rows // max(1, item.nbytes)
            ranges = []
            for rows in self._reading.rows:
                low, high = rows.start - first + start, rows.stop - first + start
                if low < stop and high > start:
                    low, high = max(start, low - low % chunk), min(stop, high + -high % chunk)
                    low = ranges.pop().start if ranges and low <= ranges[-1].stop + least else low
                    ranges.append(range(low, high))
        for rows in [*ranges, range(stop, stop)]:
            if rows.start > start:
                yield self._rows({}, [item], [rows.start - start])
            if rows:
                yield from self._stream(item, rows.start, rows.stop)
            start = rows.stop

    def _needed_items(self, items: list[_Item]) -> Iterator[Rows]:
        """Yield the rows of small items, with no columns for those of which a filter keeps none."""
        edges = list(itertools.accumulate((item.rows for item in items), initial=self._row))
        self._row = edges[-1]
        marked = zip(itertools.starmap(self._reading.needs, itertools.pairwise(edges)), items, strict=True)
        for is_needed, group in itertools.groupby(marked, lambda pair: pair[0]):
            run = [item for _, item in group]
            yield self._gather(run) if is_needed else self._rows({}, run, [item.rows for item in run])

    def _values(self) -> Values:
        return Values(self._tree, self._decision.standard, reference=self._reference)

    def _is_wanted(self, name: str) -> bool:
        wanted = self._wanted
        return wanted is None or name in wanted or (self._nested and name.partition("/")[0] in wanted)

    def _runs(self, items: list[_Item]) -> Iterator[list[_Item]]:
        """Divide items into runs that each fill a batch. A larger item is a run by itself."""
        outside = sum(value.nbytes for value in self._outside.values())
        start = filled = 0
        for stop, item in enumerate(items):
            nbytes = item.nbytes + item.rows * outside
            if stop > start and filled + nbytes > self._reading.batch_bytes:
                yield items[start:stop]
                start, filled = stop, 0
            filled += nbytes
        yield items[start:]

    def _constants(self, items: list[_Item]) -> Iterator[Constant]:
        """Yield the items' constants, reading together those that have one name, type and shape."""
        alike: dict[tuple[str, object, object], list[tuple[str, Variable]]] = {}
        for item in items:
            for place in item.assignment.constants:
                variable, name = item.variables[place], item.assignment.form[place].name
                alike.setdefault((name, variable.element, variable.shape), []).append((item.source, variable))
        for (name, *_), found in alike.items():
            values, first = self._values(), found[0][1]
            rows = values.whole_column([variable for _, variable in found])
            # One value that is not UTF-8 must not turn the others into bytes.
            is_sound = len(found) == 1 or type_of(rows) == array_of(first.element, first.shape or ())
            for row, (source, variable) in enumerate(found):
                yield Constant(source, name, rows.slice(row, 1) if is_sound else values.whole(variable))

    def _stream(self, item: _Item, start: int, stop: int) -> Iterator[Rows]:
        """Yield rows `start` to `stop` of one item, a batch at a time."""
        columns = self._chosen(item, item.assignment.columns)
        attached = {name: row for name, row in self._outside.items() if name not in columns}
        for name, variable in self._chosen(item, item.assignment.attached).items():
            attached[name] = self._values().whole(variable)
        row_bytes = sum(each.nbytes for each in columns.values()) / item.rows
        row_bytes += sum(row.nbytes for row in attached.values())
        # With hundreds of columns, what each costs in every batch would swamp a small one.
        batch_bytes = max(
            self._reading.batch_bytes, min(_LEAST_COLUMN_BYTES * len(columns), _WIDE_BATCH_BYTES)
        )
        step, chunk = max(1, int(batch_bytes / max(1, row_bytes))), chunk_rows(columns.values())
        while start < stop:
            rows = range(start, stop, step - step % chunk or step)  # Whole chunks, where a batch holds one.
            try:
                for batch, count in self._batches(columns, attached, rows):
                    start += count
                    yield self._rows(batch, [item], [count])
            except StepTooLong as error:
                step = error.step

    def _chosen(self, item: _Item, places: dict[str, int]) -> dict[str, Variable]:
        return {name: item.variables[place] for name, place in places.items() if self._is_wanted(name)}

    def _batches(
        self, columns: dict[str, Variable], attached: dict[str, pa.Array], rows: range
    ) -> Iterator[tuple[dict[str, pa.Array], int]]:
        """Yield the columns of each batch of one item's rows, with its number of rows."""
        values, longest = self._values(), min(rows.step, rows.stop - rows.start)
        streams = {name: values.slices(variable, rows) for name, variable in columns.items()}
        repeated = {name: _repeated(row, longest) for name, row in attached.items()}
        for start in rows:
            count = min(rows.step, rows.stop - start)
            batch = {name: next(stream) for name, stream in streams.items()}
            yield batch | {name: column.slice(0, count) for name, column in repeated.items()}, count

    def _gather(self, items: list[_Item]) -> Rows:
        """Read several small items, or one whole item, as a single batch."""
        values, lengths = self._values(), [item.rows for item in items]
        assignments = {id(item.assignment): item.assignment for item in items}.values()
        batch: dict[str, pa.Array] = {}
        for name in filter(self._is_wanted, {name: None for each in assignments for name in each.columns}):
            variables = [item.column(name) for item in items]
            if self._decision.whole:
                batch[name] = values.whole_column(variables)
            else:
                batch[name] = values.sliced_column(variables, lengths)
        owners = np.repeat(np.arange(len(items)), lengths)
        for name in filter(self._is_wanted, {name: None for each in assignments for name in each.attached}):
            batch[name] = arrays.take(values.whole_column([item.attached(name) for item in items]), owners)
        for name, row in self._outside.items():
            if name not in batch:
                batch[name] = _repeated(row, len(owners))
        return self._rows(batch, items, lengths)

    def _rows(self, columns: dict[str, pa.Array], items: list[_Item], lengths: list[int]) -> Rows:
        """Make a batch of columns that hold `lengths` rows of each item."""
        runs, count = [(item.source, rows) for item, rows in zip(items, lengths, strict=True)], sum(lengths)
        if self._nested:
            fields = {
                name: _Field(column, np.array([name in self._outside or item.has(name) for item in items]))
                for name, column in columns.items()
            }
            nested = nest(fields, functools.partial(_struct, lengths))
            columns = {name: field.column for name, field in nested.items()}
        return Rows(batch_of(columns, count), runs)
