"""Replay a frame's steps on one batch."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import batch_of, columns_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Type
from shardmill.storage.dataset.gaps import gaps_after_keeping
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Call, Column, Drop, Map, Node, Rename, Select, Set, Step, Where
from shardmill.tasks.query.columns import null_column, source_column
from shardmill.tasks.query.errors import StepError, no_such_column, suggest
from shardmill.tasks.query.expressions.describe import describe_step
from shardmill.tasks.query.expressions.evaluate import NeedsRows, SizeCheck
from shardmill.tasks.query.expressions.nodes import columns_in
from shardmill.tasks.query.expressions.operands import field_of
from shardmill.tasks.query.expressions.operations.base import Value
from shardmill.tasks.query.steps.computing import compute, naming
from shardmill.tasks.query.steps.functions import apply_function
from shardmill.tasks.query.steps.lazy_columns import KeptRows, LazyColumn
from shardmill.tasks.readers.base import Rows


class Program:
    """Steps, and the types of the input columns that they name, which are null where a file lacks them."""

    def __init__(
        self,
        steps: Sequence[Step],
        named: Record,
        others: Sequence[str] = (),
        load: Callable[[Call, Sequence[pa.Array], Sequence[int]], pa.Array] | None = None,
    ) -> None:
        self.steps, self.named, self.load = steps, named, load
        self.others = others  # Names to suggest for an unknown column, from other files.
        self.looks_back = {column.after for step in steps for column in columns_in(step)}


class Replay:
    """Applies steps to one batch. With a `size_check`, every result is sized before it is computed."""

    def __init__(
        self, program: Program, rows: Rows, firsts: Sequence[int], size_check: SizeCheck | None = None
    ) -> None:
        self._program, self._size_check = program, size_check
        self._kept_rows = kept_rows = KeptRows(rows.runs, firsts)
        self._source = LazyColumn(kept_rows, lambda: source_column(kept_rows.runs()))
        self._gaps, self._given_rows = rows.gaps, len(rows.batch)
        self._before: dict[int, dict[str, LazyColumn]] = {}
        self.columns: dict[str, LazyColumn] = {}
        self.always_reads: frozenset[str] = frozenset()  # Whichever columns are wanted.
        given = columns_of(rows.batch)
        for name, column in given.items():
            self.columns[name] = LazyColumn.given(kept_rows, column, frozenset([name]))
            self.columns[name].copy_of = name
        for name, kind in program.named.fields:
            if name not in given:
                self.columns[name] = LazyColumn(kept_rows, functools.partial(_nulls, kind, kept_rows))
                self.columns[name].reads = frozenset([name])
        for number, step in enumerate(program.steps):
            if number in program.looks_back:
                self._before[number] = dict(self.columns)
            self._perform(step)
            if len(rows.batch) and not kept_rows.count:
                break

    def __len__(self) -> int:
        return self._kept_rows.count

    def _perform(self, step: Step) -> None:
        if isinstance(step, Select | Drop | Rename):
            for name in step.names:
                self._lookup(Column(name), step)
        match step:
            case Set(name, value):
                self.columns[name] = self._column(value, step)
            case Where(condition):
                self._filter(self._column(condition, step), step)
            case Select(names):
                self.columns = {name: self.columns[name] for name in names if name != SOURCE_COLUMN}
            case Drop(names):
                self.columns = {name: lazy for name, lazy in self.columns.items() if name not in names}
            case Rename(names):
                renamed = {names.get(name, name): lazy for name, lazy in self.columns.items()}
                if len(renamed) < len(self.columns):
                    raise StepError(f"`{describe_step(step)}` gives two columns one name: delete one first")
                self.columns = renamed
            case Map():
                self._map(step)
        if SOURCE_COLUMN in self.columns or (isinstance(step, Drop | Rename) and SOURCE_COLUMN in step.names):
            raise UsageError(f"{SOURCE_COLUMN} records each row's origin and cannot change: use another name")

    def _lookup(self, column: Column, step: Step) -> LazyColumn:
        columns = self.columns if column.after is None else self._before[column.after]
        if column.name in columns:
            return columns[column.name]
        if column.name == SOURCE_COLUMN:
            return self._source
        if column.name in self._program.named.names:
            hint = "an earlier step removed or renamed it"
        else:
            hint = suggest(column.name, [*self._program.others, *columns])
        raise UsageError(no_such_column(column.name, f"`{describe_step(step):.200}`", columns, hint))

    def _leaf(self, node: Node, step: Step) -> LazyColumn | None:
        """Return the column that a node stands for, or None if it must be evaluated."""
        if isinstance(node, Column):
            return self._lookup(node, step)
        if isinstance(node, Call) and node.function == "row_index":
            return LazyColumn(self._kept_rows, self._kept_rows.row_indices)
        if isinstance(node, Call) and node.function == "load":
            return self._load(node, [self._column(operand, step) for operand in node.operands])
        if (
            isinstance(node, Call)
            and node.function == "field"
            and (owner := self._leaf(node.operands[0], step))
        ):

            def make() -> pa.Array:
                with naming(node):
                    return field_of(owner.arrow(), node.options["name"])

            return LazyColumn(self._kept_rows, make, [owner])
        return None

    def _load(self, call: Call, operands: list[LazyColumn]) -> LazyColumn:
        kept_rows, load = self._kept_rows, self._program.load

        def make() -> pa.Array:
            if not kept_rows.count:
                raise NeedsRows
            assert load
            return load(call, [lazy.arrow() for lazy in operands], kept_rows.row_indices().data.tolist())

        return LazyColumn(kept_rows, make, operands)

    def _leaves(self, node: Node, step: Step) -> Iterator[tuple[int, LazyColumn]]:
        """Yield the `id` of each node that stands for a whole column, with that column."""
        if column := self._leaf(node, step):
            yield id(node), column
        elif isinstance(node, Call):
            for operand in node.operands:
                yield from self._leaves(operand, step)

    def _column(self, node: Node, step: Step) -> LazyColumn:
        """Return the column that an expression gives."""
        if id(node) in (leaves := dict(self._leaves(node, step))):
            return leaves[id(node)]
        # The closure must not hold `self`: that cycle would keep the batch alive.
        kept_rows, size_check = self._kept_rows, self._size_check
        return LazyColumn(
            kept_rows, lambda: compute(node, leaves, kept_rows.count, size_check), list(leaves.values())
        )

    def _filter(self, condition: LazyColumn, step: Where) -> None:
        self.always_reads |= condition.reads
        with naming(step.condition):
            value = condition.operand()
        if not isinstance(value, Value) or value.data.ndim > 1:
            raise StepError(f"`{describe_step(step)}` needs one value for each row: add .any() or .all()")
        if value.data.dtype != bool:
            raise StepError(
                f"`{describe_step(step)}` needs true or false, not {value.data.dtype}: compare it"
            )
        self._kept_rows.keep(np.flatnonzero(value.data & ~value.nulls))

    def _map(self, step: Map) -> None:
        names = [*self.columns, SOURCE_COLUMN] if step.names is None else step.names
        given = {name: self._lookup(Column(name), step) for name in names}
        if not len(self):
            raise NeedsRows
        self.always_reads = self.always_reads.union(*(lazy.reads for lazy in given.values()))
        made = apply_function(step, {name: lazy.arrow() for name, lazy in given.items()}, len(self))
        for name, column in made.items():
            self._replace(name, column)

    def _replace(self, name: str, column: pa.Array) -> None:
        """Take in a column that a batch function has returned."""
        if name in self.columns:  # The function may leave it alone in another batch.
            self.always_reads |= self.columns[name].reads
        self.columns[name] = LazyColumn.given(self._kept_rows, column, frozenset())

    def rows(self, wanted: Container[str] | None = None) -> Rows:
        """Compute the result, or only its `wanted` columns."""
        columns = {
            name: lazy.arrow() for name, lazy in self.columns.items() if wanted is None or name in wanted
        }
        return Rows(batch_of(columns, len(self)), self._kept_rows.runs(), self.gaps())

    def kept(self) -> Integers | slice:
        """Return an index of the given rows that the filters have kept."""
        kept = self._kept_rows.since(0)
        return slice(None) if kept is None else kept

    def gaps(self) -> Integers:
        kept = self._kept_rows.since(0)
        return self._gaps if kept is None else gaps_after_keeping(self._gaps, self._given_rows, kept)


def _nulls(kind: Type, kept_rows: KeptRows) -> pa.Array:
    return null_column(kind, kept_rows.count)
