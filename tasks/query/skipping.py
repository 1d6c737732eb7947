"""Find the rows of a split that a frame's first filters may keep, so that the others need not be read.

Stored bounds rule out whole blocks. Then, if the filters' own columns are a small share of what is to be
read, a first pass over those alone finds the rows exactly.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardmill.storage.columns.arrays import Integers, Mask, offsets_of, wrap
from shardmill.storage.columns.types import Record, Scalar, Schema
from shardmill.storage.dataset.bounds import bounds_dtype
from shardmill.storage.dataset.manifest import Bounds
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.steps import Call, Column, Drop, Literal, Node, Rename, Select, Set, Step, Where
from shardmill.tasks.query.columns import row_bytes
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.evaluate import evaluate
from shardmill.tasks.query.expressions.nodes import input_columns
from shardmill.tasks.query.expressions.operands import decode
from shardmill.tasks.query.steps.analysis import Needs
from shardmill.tasks.query.steps.numbering import Numbered, number
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.readers.base import Constant, Reader, Reading, Rows, Split
from shardmill.tasks.readers.batches import only_gaps

_LEAST_RATIO = 8  # Of all that is to be read to the filters' columns, for a first pass to pay.
_MOST_RANGES = 4096  # In a split. With more, the shortest stretches between them are read too.
_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


def first_filters(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the steps up to the last filter that no batch function or expansion comes before."""
    plain = list(
        itertools.takewhile(lambda step: isinstance(step, Set | Where | Select | Drop | Rename), steps)
    )
    return plain[: max((at for at, step in enumerate(plain, 1) if isinstance(step, Where)), default=0)]


def with_needed_rows(
    reader: Reader,
    file: InputFile,
    split: Split,
    reading: Reading,
    program: Program,
    needs: Needs,
    schema: Schema,
) -> Reading:
    """Return the reading with the rows to read. `schema` has the types that the file itself declares."""
    steps = first_filters(program.steps)
    if not steps or not split.rows or not reader.skips_rows or reader.reference:
        return reading
    blocks = _Blocks(lambda column: reader.bounds(file, split, column), schema)
    if (ranges := blocks.passing(steps)) is not None:
        reading = reading._replace(rows=ranges)
    names = set(needs.always).intersection(input_columns(steps))
    own = Record(tuple(field for field in reading.schema.fields if field[0] in names))
    own = own if own.fields else Record((min(reading.schema.fields, key=lambda field: row_bytes(field[1])),))
    is_wide = max(row_bytes(reading.schema), split.nbytes // split.rows) >= _LEAST_RATIO * row_bytes(own)
    if ranges == [] or not is_wide or own == reading.schema:
        return reading
    items = reader.read(file, split, reading._replace(schema=own, columns=frozenset(own.names)))
    filters, kept, row = Program(steps, program.named), np.zeros(split.rows, bool), 0
    for item in number(items, split):
        if isinstance(item, Numbered):
            count = len(item.rows.batch)
            if reading.needs(row, row + count):
                kept[row : row + count][Replay(filters, *item).kept()] = True
            row += count
    return reading._replace(rows=_ranges(kept))


def without_dropped(
    items: Iterable[Numbered | Rows | Constant], reading: Reading
) -> Iterator[Numbered | Rows | Constant]:
    """Replace each batch that has no needed row, and so perhaps no columns, by a gap."""
    row = 0
    for item in items:
        count = len(item.rows.batch) if isinstance(item, Numbered) else 0
        yield from (
            [item] if not count or reading.needs(row, row + count) else only_gaps(np.zeros(1, np.int64))
        )
        row += count


def _ranges(kept: Mask, edges: Integers | None = None) -> list[range]:
    """Return the runs of true values: as places in `kept`, or as the `edges` at those places."""
    starts, stops = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).T
    if len(starts) > _MOST_RANGES:
        longest = np.sort((starts[1:] - stops[:-1]).argsort()[1 - _MOST_RANGES :])
        starts, stops = starts[[0, *longest + 1]], stops[[*longest, -1]]
    if edges is not None:
        starts, stops = edges[starts], edges[stops]
    return list(map(range, starts.tolist(), stops.tolist()))


class _Blocks:
    """The blocks of a split, such as row groups, and which of them a condition may be true in."""

    def __init__(self, bounds: Callable[[str], list[tuple[int, Bounds | None]]], schema: Schema) -> None:
        self._bounds, self._kinds = functools.cache(bounds), dict(schema.fields)
        self._counts: list[int] = []

    def passing(self, steps: Sequence[Step]) -> list[range] | None:
        """Return the rows of the blocks that may pass all filters, or None if none is ruled out."""
        passes: Mask | np.bool_ = np.True_
        for step in steps:
            if isinstance(step, Where):
                passes = passes & self._may_hold(step.condition)
            elif isinstance(step, Set | Rename):  # These names no longer stand for the stored columns.
                for name in [step.name] if isinstance(step, Set) else step.names.values():
                    self._kinds.pop(name, None)
        return None if passes.all() else _ranges(np.asarray(passes), offsets_of(np.array(self._counts)))

    def _may_hold(self, node: Node) -> Mask | np.bool_:
        match node:
            case Call("bitwise_and" | "logical_and", (first, second)):
                return self._may_hold(first) & self._may_hold(second)
            case Call("bitwise_or" | "logical_or", (first, second)):
                return self._may_hold(first) | self._may_hold(second)
            case Call("equal", operands):
                return self._may_hold(Call("less_equal", operands)) & self._may_hold(
                    Call("greater_equal", operands)
                )
            case Call(
                function,
                (Column() as column, Literal(shape=None | ()))
                | (Literal(shape=None | ()), Column() as column),
            ) if function in _ORDERINGS:
                return self._holds_at_a_bound(node, column)
        return np.True_

    def _holds_at_a_bound(self, comparison: Call, column: Column) -> Mask | np.bool_:
        """Evaluate a comparison on each block's least and greatest value, as it would be on the rows."""
        kind = self._kinds.get(column.name)
        if not isinstance(kind, Scalar) or not (dtype := bounds_dtype(kind.arrow)):
            return np.True_
        if not (blocks := self._bounds(column.name)):
            return np.True_
        self._counts = [rows for rows, _ in blocks]
        ends = np.array([(each.least, each.greatest) if each else (0, 0) for _, each in blocks], dtype)
        try:
            result = evaluate(comparison, {id(column): decode(wrap(ends, kind.arrow))}, ends.size, None)
        except StepError:  # The rows will raise it.
            return np.True_
        holds: Mask = (result.data | result.nulls).reshape(-1, 2).any(axis=1)
        return holds | np.array([each is None for _, each in blocks])
