"""Check steps against a file before any work is done, and find what they make and what they read."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import Record, Schema
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import UsageError
from shardmill.tasks.query.columns import null_column, row_bytes
from shardmill.tasks.query.expressions.evaluate import SizeCheck
from shardmill.tasks.query.steps.functions import settle_numbers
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

    def for_columns(self, schema: Schema) -> Schema:
        """Return the result's schema for a file, in which unchanged columns keep the file's types."""
        kinds, copies = dict(schema.fields), self.needs.copies
        return Record(
            tuple(
                (name, kinds[copies[name]] if name in copies else kind) for name, kind in self.schema.fields
            )
        )


def from_types(program: Program, schema: Schema) -> Analysis:
    """Run the steps on no rows. Raises `NeedsRows` if they compute on ragged rows or call a function."""
    size_check = SizeCheck(row_bytes(schema))
    batch = batch_of({name: null_column(kind, 0) for name, kind in schema.fields}, 0)
    replay = Replay(program, Rows(batch, [("", 0)]), [0], size_check)
    return _analysis(replay, schema_of(replay.rows().batch), size_check)


def from_rows(program: Program, batches: Iterable[Numbered]) -> Analysis | None:
    """Run the steps on the first rows that they keep, if there are any. Later rows may widen the types."""
    found: list[Schema] = []
    kept, step, analysis = 0, 1, None
    for batch in batches:
        size_check = SizeCheck(batch.rows.batch.nbytes // len(batch.rows.batch))
        rest: Numbered | None = batch
        while rest and kept < _SAMPLE_ROWS:
            first, rest = rest.split(step)
            if replay := Replay(program, *first, size_check):
                found.append(schema_of(replay.rows().batch))
                kept, analysis = (
                    kept + len(replay),
                    _analysis(replay, unify_schemas(found, settle_numbers), size_check),
                )
            step = max(1, min(_SAMPLE_ROWS if kept else step * 8, BATCH_BYTES // size_check.widest))
        if analysis:
            break
    return analysis


def _analysis(replay: Replay, schema: Schema, size_check: SizeCheck) -> Analysis:
    if not schema.fields:
        raise UsageError("the steps leave no column: keep at least one")
    reads = {name: sorted(cells.reads) for name, cells in replay.columns.items()}
    copies = {name: cells.copy_of for name, cells in replay.columns.items() if cells.copy_of is not None}
    made = Record(tuple((name, kind) for name, kind in schema.fields if name not in copies))
    return Analysis(
        schema, Needs(reads, sorted(replay.always_reads), copies, max(size_check.widest, row_bytes(made)))
    )
