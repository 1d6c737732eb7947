"""Check steps against a file before any work is done, and find what they make and what they read."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import Record, Schema
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Column, Map, Node, Step, Where
from shardmill.tasks.query.columns import null_column, row_bytes
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.evaluate import NeedsRows, SizeCheck
from shardmill.tasks.query.keys import first_mismatch
from shardmill.tasks.query.steps.functions import settle_numbers
from shardmill.tasks.query.steps.lazy_columns import LazyColumn
from shardmill.tasks.query.steps.numbering import Numbered
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.readers.base import BATCH_BYTES, Rows

FRAME_BATCH_BYTES = 2 * BATCH_BYTES  # Replaying the steps costs the same for a batch of any size.
_SAMPLE_ROWS = 32


class Needs(msgspec.Struct, array_like=True):
    """Which of a file's columns the steps read, and how large their results grow."""

    reads: dict[str, list[str]]  # The input columns behind each column of the result.
    always: list[str]  # Those that filters and batch functions use.
    copies: dict[str, str]  # The input column that each of these is, unchanged.
    widest: int  # The bytes in a row of the largest intermediate result.

    def columns(self, wanted: Iterable[str] | None) -> set[str]:
        """Name the input columns to read for these columns of the result, or for all."""
        return {
            *self.always,
            *(read for name in wanted or self.reads for read in self.reads.get(name, [name])),
        }

    @property
    def batch_rows(self) -> int:
        return max(1, FRAME_BATCH_BYTES // self.widest)


class Analysis(NamedTuple):
    """What the steps make of one schema."""

    schema: Schema
    needs: Needs
    rewritten: frozenset[str] = frozenset()  # The columns whose values a batch function has changed.

    def for_columns(self, schema: Schema) -> Schema:
        """Return the result's schema for a file, in which unchanged columns keep the file's types."""
        kinds, copies = dict(schema.fields), self.needs.copies
        return Record(
            tuple(
                (name, kinds[copies[name]] if name in copies else kind) for name, kind in self.schema.fields
            )
        )


class _Trial(Replay):
    """Also notes the columns that a batch function changes. Many hand the others back as they were."""

    rewritten: frozenset[str] = frozenset()

    def _replace(self, name: str, column: pa.Array) -> None:
        if name not in self.columns or first_mismatch(self.columns[name].arrow(), column) is not None:
            self.rewritten |= {name}
        super()._replace(name, column)


class _Outline(Replay):
    """Finds the columns that steps give when they keep no row. A type that only rows could tell is null."""

    _follows_function = False  # After a batch function, any name may be a column.

    def _unknown(self) -> LazyColumn:
        return LazyColumn.given(self._kept_rows, pa.nulls(0), frozenset())

    def _column(self, node: Node, step: Step) -> LazyColumn:
        try:
            (column := super()._column(node, step)).arrow()
        except (NeedsRows, StepError):
            return self._unknown()
        return column

    def _filter(self, condition: LazyColumn, step: Where) -> None:
        pass

    def _map(self, step: Map) -> None:
        self._follows_function = True

    def _lookup(self, column: Column, step: Step) -> LazyColumn:
        try:
            return super()._lookup(column, step)
        except UsageError:
            if not self._follows_function:
                raise
            return self.columns.setdefault(column.name, self._unknown())


def _no_rows(schema: Schema) -> Rows:
    return Rows(batch_of({name: null_column(kind, 0) for name, kind in schema.fields}, 0), [("", 0)])


def schema_without_rows(program: Program, schema: Schema) -> Schema:
    """Return the result's columns for a file of which the steps keep no row."""
    try:
        return schema_of(_Outline(program, _no_rows(schema), [0]).rows().batch)
    except StepError:  # A file with no rows need not fit the steps.
        return Record(())


def from_types(program: Program, schema: Schema) -> Analysis:
    """Run the steps on no rows. Raises `NeedsRows` if they compute on ragged rows or call a function."""
    size_check = SizeCheck(row_bytes(schema))
    replay = Replay(program, _no_rows(schema), [0], size_check)
    return _analysis(replay, schema_of(replay.rows().batch), size_check)


def from_rows(program: Program, batches: Iterable[Numbered]) -> Analysis | None:
    """Run the steps on the first rows that they keep, if there are any. Later rows may widen the types."""
    found: list[Schema] = []
    kept, step, analysis, rewritten = 0, 1, None, frozenset[str]()
    for batch in batches:
        size_check = SizeCheck(batch.rows.batch.nbytes // len(batch.rows.batch))
        rest: Numbered | None = batch
        while rest and kept < _SAMPLE_ROWS:
            first, rest = rest.split(step)
            if replay := _Trial(program, *first, size_check):
                found.append(schema_of(replay.rows().batch))
                kept, rewritten = kept + len(replay), rewritten | replay.rewritten
                analysis = _analysis(replay, unify_schemas(found, settle_numbers), size_check)
            step = max(1, min(_SAMPLE_ROWS if kept else step * 8, BATCH_BYTES // size_check.widest))
        if kept > 1 or (kept and len(batch.rows.batch) > 1):  # One row cannot show that shapes vary.
            break
    return analysis and analysis._replace(rewritten=rewritten)


def _analysis(replay: Replay, schema: Schema, size_check: SizeCheck) -> Analysis:
    if not schema.fields:
        raise UsageError("the steps leave no column: keep at least one")
    reads = {name: sorted(lazy.reads) for name, lazy in replay.columns.items()}
    copies = {name: lazy.copy_of for name, lazy in replay.columns.items() if lazy.copy_of is not None}
    made = Record(tuple((name, kind) for name, kind in schema.fields if name not in copies))
    return Analysis(
        schema, Needs(reads, sorted(replay.always_reads), copies, max(size_check.widest, row_bytes(made)))
    )
