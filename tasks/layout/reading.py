"""Read a split as batches of rows and as constants."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage import arrays
from shardmill.storage.conform import type_of
from shardmill.storage.types import array_of
from shardmill.tasks.layout.assignment import Assignment, assign
from shardmill.tasks.layout.blocks import source_name, unpack
from shardmill.tasks.layout.cutting import Portion, chunk_rows
from shardmill.tasks.layout.decision import decode_decision
from shardmill.tasks.layout.nesting import nest
from shardmill.tasks.layout.values import Values
from shardmill.tasks.layout.variables import Variable
from shardmill.tasks.sources.base import Constant, Reading, Rows
from shardmill.tasks.sources.tree import StepTooLong, Tree

_LEAST_COLUMN_BYTES, _WIDE_BATCH_BYTES = 32 << 10, 16 << 20


class _Unit(NamedTuple):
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
    column: pa.Array
    is_held: arrays.Mask  # For each unit.


def _struct(lengths: list[int], fields: dict[str, _Field]) -> _Field:
    """It is null for a unit that has none of its fields, as it would be if that unit were read alone."""
    is_held = np.logical_or.reduce([field.is_held for field in fields.values()])
    absent = None if is_held.all() else np.repeat(~is_held, lengths)
    columns = {name: field.column for name, field in fields.items()}
    return _Field(arrays.record(columns, sum(lengths), absent), is_held)


class PortionReader:
    def __init__(self, tree: Tree, reading: Reading, *, nested: bool, reference: bool) -> None:
        self._tree, self._decision, self._wanted = tree, decode_decision(reading.decision), reading.columns
        self._batch_bytes = reading.batch_bytes
        self._nested, self._reference = nested, reference
        self._outside: dict[str, pa.Array] = {}  # What is attached from outside the units.

    def read(self, file: str, portion: Portion) -> Iterator[Rows | Constant]:
        block = portion.block
        assignments = [assign(form, self._decision, not portion.is_outside) for form in block.forms]
        units = []
        for unit, (path, variables) in zip(block.units, unpack(block), strict=True):
            assignment = assignments[unit.form]
            rows = unit.sizes[assignment.rows_slot]
            repeated = sum(variables[place].nbytes for place in assignment.attached.values())
            units.append(
                _Unit(source_name(file, path), variables, assignment, rows, unit.nbytes + rows * repeated)
            )
        if portion.attached:
            wanted = [each for each in unpack(portion.attached)[0].variables if self._is_wanted(each.name)]
            self._outside = {variable.name: self._values().whole(variable) for variable in wanted}
        for run in self._runs(units):
            if not (portion.rows and portion.rows[0]):
                yield from self._constants(run)
            filled = [unit for unit in run if unit.rows]
            if len(filled) == 1 and not self._decision.whole:
                yield from self._stream(filled[0], *(portion.rows or (0, filled[0].rows)))
            elif filled:
                yield self._gather(filled)

    def _values(self) -> Values:
        return Values(self._tree, reference=self._reference)

    def _is_wanted(self, name: str) -> bool:
        wanted = self._wanted
        return wanted is None or name in wanted or (self._nested and name.partition("/")[0] in wanted)

    def _runs(self, units: list[_Unit]) -> Iterator[list[_Unit]]:
        """As many units as fill a batch, or one that is larger."""
        outside = sum(value.nbytes for value in self._outside.values())
        start = filled = 0
        for stop, unit in enumerate(units):
            nbytes = unit.nbytes + unit.rows * outside
            if stop > start and filled + nbytes > self._batch_bytes:
                yield units[start:stop]
                start, filled = stop, 0
            filled += nbytes
        yield units[start:]

    def _constants(self, units: list[_Unit]) -> Iterator[Constant]:
        """Those that many units have alike are read together."""
        alike: dict[tuple[str, object, object], list[tuple[str, Variable]]] = {}
        for unit in units:
            for place in unit.assignment.constants:
                variable, name = unit.variables[place], unit.assignment.form[place].name
                alike.setdefault((name, variable.element, variable.shape), []).append((unit.source, variable))
        for (name, *_), found in alike.items():
            values, first = self._values(), found[0][1]
            rows = values.whole_column([variable for _, variable in found])
            # One value that is not UTF-8 must not turn the others into bytes.
            is_sound = len(found) == 1 or type_of(rows) == array_of(first.element, first.shape or ())
            for row, (source, variable) in enumerate(found):
                yield Constant(source, name, rows.slice(row, 1) if is_sound else values.whole(variable))

    def _stream(self, unit: _Unit, start: int, stop: int) -> Iterator[Rows]:
        columns = self._chosen(unit, unit.assignment.columns)
        attached = {name: row for name, row in self._outside.items() if name not in columns}
        for name, variable in self._chosen(unit, unit.assignment.attached).items():
            attached[name] = self._values().whole(variable)
        row_bytes = sum(each.nbytes for each in columns.values()) / unit.rows
        row_bytes += sum(row.nbytes for row in attached.values())
        # With hundreds of columns, what each costs in every batch would swamp a small one.
        batch_bytes = max(self._batch_bytes, min(_LEAST_COLUMN_BYTES * len(columns), _WIDE_BATCH_BYTES))
        step, chunk = max(1, int(batch_bytes / max(1, row_bytes))), chunk_rows(columns.values())
        while start < stop:
            try:
                for batch, count in self._batches(
                    columns, attached, range(start, stop, step - step % chunk or step)
                ):
                    start += count
                    yield self._rows(batch, [unit], [count])
            except StepTooLong as error:
                step = error.step

    def _chosen(self, unit: _Unit, places: dict[str, int]) -> dict[str, Variable]:
        return {name: unit.variables[place] for name, place in places.items() if self._is_wanted(name)}

    def _batches(
        self, columns: dict[str, Variable], attached: dict[str, pa.Array], rows: range
    ) -> Iterator[tuple[dict[str, pa.Array], int]]:
        values, longest = self._values(), min(rows.step, rows.stop - rows.start)
        streams = {name: values.slices(variable, rows) for name, variable in columns.items()}
        repeated = {
            name: row.take(arrays.wrap(np.zeros(longest, np.int64))) for name, row in attached.items()
        }
        for start in rows:
            count = min(rows.step, rows.stop - start)
            batch = {name: next(stream) for name, stream in streams.items()}
            yield batch | {name: column.slice(0, count) for name, column in repeated.items()}, count

    def _gather(self, units: list[_Unit]) -> Rows:
        values, lengths = self._values(), [unit.rows for unit in units]
        assignments = {id(unit.assignment): unit.assignment for unit in units}.values()
        batch: dict[str, pa.Array] = {}
        for name in filter(self._is_wanted, {name: None for each in assignments for name in each.columns}):
            variables = [unit.column(name) for unit in units]
            is_whole = self._decision.whole
            batch[name] = (
                values.whole_column(variables) if is_whole else values.sliced_column(variables, lengths)
            )
        owners = np.repeat(np.arange(len(units)), lengths)
        for name in filter(self._is_wanted, {name: None for each in assignments for name in each.attached}):
            batch[name] = values.whole_column([unit.attached(name) for unit in units]).take(
                arrays.wrap(owners)
            )
        for name, row in self._outside.items():
            if name not in batch:
                batch[name] = row.take(arrays.wrap(np.zeros_like(owners)))
        return self._rows(batch, units, lengths)

    def _rows(self, columns: dict[str, pa.Array], units: list[_Unit], lengths: list[int]) -> Rows:
        runs, count = [(unit.source, rows) for unit, rows in zip(units, lengths, strict=True)], sum(lengths)
        if self._nested:
            fields = {
                name: _Field(column, np.array([name in self._outside or unit.has(name) for unit in units]))
                for name, column in columns.items()
            }
            nested = nest(fields, functools.partial(_struct, lengths))
            columns = {name: field.column for name, field in nested.items()}
        if not columns:
            return Rows(pa.RecordBatch.from_struct_array(arrays.record({}, count)), runs)
        return Rows(pa.RecordBatch.from_arrays(list(columns.values()), list(columns)), runs)
