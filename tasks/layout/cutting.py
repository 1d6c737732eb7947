"""Cut one file into splits: runs of small items, and ranges of the rows of large ones."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import msgspec

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.errors import InputError
from shardmill.tasks.layout import episodes, row_limits
from shardmill.tasks.layout.assignment import Assignment, assign, item_schema
from shardmill.tasks.layout.blocks import (
    Item,
    ItemBlock,
    UnpackedItem,
    common_sizes,
    encode,
    pack_items,
    source_name,
    unpack_items,
)
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.nesting import nest
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.survey import Survey
from shardmill.tasks.layout.variables import Variable
from shardmill.tasks.readers.base import Cut, Split
from shardmill.tasks.readers.tree import Array, Tree

Fields: TypeAlias = tuple[tuple[str, Type], ...]


class TreeSplit(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one split reads."""

    block: ItemBlock
    is_outside: bool = False  # The block is what lies outside the file's items.
    attached: ItemBlock | None = None  # From outside the items, to repeat on their rows.
    rows: tuple[int, int] | None = None  # Of the block's one item, if not all of them.
    runs: episodes.Runs = []  # The sources of those rows, if they are the steps of episodes.


class Cutter:
    """Cuts one file into splits of about `size` bytes."""

    def __init__(
        self, file: str, decision: Decision, size: int, selection: Selection, tree: type[Tree]
    ) -> None:
        self._file, self._decision, self._size = file, decision, size
        self._selection, self._tree = selection, tree
        self._attached: list[Variable] = []
        self._attached_block: ItemBlock | None = None

    def cut(self, survey: Survey, *, nested: bool) -> Cut:
        if self._decision.items:
            extra, last = self._outside(survey)
            blocks = survey.blocks
        else:
            extra, last, blocks = (), [], [survey.outside]
        splits = [split for block in blocks for split in self._splits(block)]
        return Cut(_finish(self._schema(blocks), extra, nested), splits + last)

    def _outside(self, survey: Survey) -> tuple[Fields, list[Split]]:
        """Return the columns attached from outside the items, and the split for the file's own constants."""
        block, item = survey.outside, survey.outside.items[0]
        assignment = assign(block.forms[0], self._decision, False)
        assignment.check("", item.sizes)
        form = assignment.form
        if not survey.blocks and any(member.is_filled_array for member in form):
            raise InputError(
                f"unlike the others, it has nothing that matches {self._decision.items}: convert it apart"
            )
        if assignment.attached or item.nbytes > row_limits.MAX_ROW_CELLS:
            variables = unpack_items(block)[0].variables
            for place in assignment.constants:
                row_limits.check_constant(variables[place])
            self._attached = [variables[place] for place in assignment.attached.values()]
            self._attached_block = pack_items([UnpackedItem("", self._attached)], self._selection)
        columns = tuple((name, form[place].type(item.sizes)) for name, place in assignment.attached.items())
        if survey.blocks and not assignment.constants:
            return columns, []
        return columns, [Split([self._file], item.nbytes, 0, 0, encode(TreeSplit(block, is_outside=True)))]

    def _schema(self, blocks: Sequence[ItemBlock]) -> Schema:
        """Unify the schemas of the items. Those with no rows are ignored, unless none has any."""
        if len(blocks) == 1 and len(blocks[0].items) == 1:
            return item_schema(blocks[0].forms[0], self._decision, blocks[0].items[0].sizes)
        found: dict[tuple[bool, bytes], list[Item]] = {}
        for block in blocks:
            slots = [assign(form, self._decision).rows_slot for form in block.forms]
            for item in block.items:
                found.setdefault((item.sizes[slots[item.form]] > 0, block.forms[item.form]), []).append(item)
        has_rows = any(key[0] for key in found)
        schemas: dict[Schema, str] = {}
        for (is_filled, form), items in found.items():
            if is_filled == has_rows:
                sizes = common_sizes({item.sizes for item in items})
                schemas.setdefault(item_schema(form, self._decision, sizes), items[0].path)
        return next(iter(schemas)) if len(schemas) == 1 else _unify(schemas)

    def _splits(self, block: ItemBlock) -> Iterator[Split]:
        """Cut a block into runs of whole items, and into ranges of any item that is larger than a split."""
        assignments = [assign(form, self._decision) for form in block.forms]
        rows, nbytes, is_plain = [], 0, not self._attached
        for item in block.items:
            assignment = assignments[item.form]
            assignment.check(item.path, item.sizes)
            rows.append(item.sizes[assignment.rows_slot])
            nbytes += item.nbytes
            is_plain = is_plain and not (assignment.attached or assignment.has_episodes)
        if is_plain and nbytes <= min(self._size, row_limits.MAX_ROW_CELLS):
            sources = [source_name(self._file, item.path) for item in block.items]
            yield Split(sources, nbytes, sum(rows), 0, encode(TreeSplit(block)))
            return
        run: list[UnpackedItem] = []
        run_rows = run_bytes = 0
        for item, contents, count in zip(block.items, unpack_items(block), rows, strict=True):
            assignment = assignments[item.form]
            nbytes = item.nbytes + count * self._check_row(contents, assignment)
            ends = episodes.ends_in(contents, count) if assignment.has_episodes else None
            if run and (run_bytes + nbytes > self._size or ends is not None):
                yield self._split(run, run_bytes, run_rows)
                run, run_rows, run_bytes = [], 0, 0
            if (nbytes > self._size and count > 1) or ends is not None:
                yield from self._ranges(contents, assignment, count, max(1, nbytes), ends)
            else:
                run.append(contents)
                run_rows, run_bytes = run_rows + count, run_bytes + nbytes
        if run:
            yield self._split(run, run_bytes, run_rows)

    def _check_row(self, item: UnpackedItem, assignment: Assignment) -> int:
        """Refuse a row or a constant that is too large, and return the bytes attached to each row."""
        columns = [item.variables[place] for place in assignment.columns.values()]
        attached = [*self._attached, *(item.variables[place] for place in assignment.attached.values())]
        if self._decision.whole:
            row_limits.check_row([], columns + attached)
        else:
            row_limits.check_row(columns, attached)
        for place in assignment.constants:
            row_limits.check_constant(item.variables[place])
        return sum(variable.nbytes for variable in attached)

    def _split(self, items: list[UnpackedItem], nbytes: int, rows: int) -> Split:
        tree_split = TreeSplit(pack_items(items, self._selection), False, self._attached_block)
        sources = [source_name(self._file, item.path) for item in items]
        return Split(sources, nbytes, rows, 0, encode(tree_split))

    def _ranges(
        self, item: UnpackedItem, assignment: Assignment, rows: int, nbytes: int, ends: Integers | None
    ) -> Iterator[Split]:
        """Cut a large item into ranges, at chunk edges of its largest column. The first has the constants."""
        columns = [item.variables[place] for place in assignment.columns.values()]
        chunk = chunk_rows(columns)
        step = math.ceil(rows / (math.ceil(nbytes / self._size) * chunk)) * chunk
        for start in range(0, rows, step):
            stop = min(rows, start + step)
            narrowed: dict[Array, Array] = {}
            variables = [self._narrow(variable, start, stop, narrowed) for variable in columns]
            others = assignment.attached.values() if start else assignment.constants
            variables += (item.variables[place] for place in others)
            block = pack_items([UnpackedItem(item.path, variables)], self._selection)
            detail = TreeSplit(block, False, self._attached_block, (start, stop))
            sources, first = [source_name(self._file, item.path)], start
            if ends is not None:  # The item's own source then holds only its constants.
                detail.runs, first = episodes.runs_between(self._file, item.path, ends, start, stop)
                sources = ([] if start else sources) + [source for source, _ in detail.runs]
            yield Split(sources, nbytes * (stop - start) // rows, stop - start, first, encode(detail))

    def _narrow(self, variable: Variable, start: int, stop: int, done: dict[Array, Array]) -> Variable:
        """Drop the part of a variable's chunk index that these rows do not need."""
        if not _keeps_rows(variable):
            return variable
        first, *others = variable.stored
        if first not in done:
            done[first] = self._tree.narrow(first, start, stop)
        return variable.but(stored=(done[first], *others))


def chunk_rows(columns: Iterable[Variable]) -> int:
    """Return the rows in a chunk of the largest column. Cuts at its multiples decode nothing twice."""
    largest = max(columns, key=lambda variable: variable.nbytes, default=None)
    return largest.stored[0].chunk_rows if largest and _keeps_rows(largest) else 1


def _keeps_rows(variable: Variable) -> bool:
    """Whether a variable's rows are those of its first stored array, along that array's first axis."""
    if variable.decoder is None:
        return True
    return variable.decoder.keeps_rows(variable) and not variable.stored[0].first_axis


def _unify(schemas: dict[Schema, str]) -> Schema:
    """Unify schemas, each given with an item that has it, so that a conflict can name the items."""
    try:
        return unify_schemas(schemas)
    except TypeConflict as conflict:
        items = {
            kind: item
            for schema, item in reversed(schemas.items())
            for name, kind in schema.fields
            if conflict.column == name or conflict.column.startswith(f"{name}.")
        }
        found = " but ".join(f"{kind} in {item}" for kind, item in reversed(list(items.items())[-3:]))
        raise InputError(
            f"{conflict.column!r} is {found}, and no type is exact for all: "
            "--exclude it, or make it a --constant"
        ) from None


@functools.lru_cache(maxsize=1024)
def _finish(schema: Schema, attached: Fields, nested: bool) -> Schema:
    """Add the columns attached from outside, unless the item has one of that name, and apply `--nest`."""
    columns = dict(schema.fields)
    columns |= {name: kind for name, kind in attached if name not in columns}
    if nested:
        row_limits.check_nesting(columns)
        columns = nest(columns, Record.of)
    return Record.of(columns)
