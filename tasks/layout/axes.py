"""Cut rows along an axis other than the first, for `--axis` and for conventions that declare one.

Once the items are known, each column's row axis is moved to the front of its shape, so that the rest of the
layout code sees rows along axis 0. `MovedAxes` reads such arrays. Constants keep their stored order.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias, TypeVar

import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.blocks import ItemBlock, UnpackedItem, decode_form, pack_items, unpack_items
from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.survey import Survey
from shardmill.tasks.layout.variables import Decoder, Marks, Variable, name_of, path_within
from shardmill.tasks.readers.tree import Array, Group, Link, Tree, join_cells

Axis: TypeAlias = int | str | None  # A number, a dimension's name, or None for what conventions declare.
_T = TypeVar("_T")

# Reads along a later axis are strided, so one read takes many batches, up to this many bytes.
_BAND_STEPS, _BAND_BYTES = 32, 64 << 20


def row_axis(axis: Axis, rank: int, marks: Marks) -> int | None:
    """Return the index of an array's row axis, or None if the array has no such axis."""
    if axis is None:
        return marks.row_axis
    if isinstance(axis, str):
        return marks.axes.index(axis) if axis in marks.axes[:rank] else None
    return axis % rank if -rank <= axis < rank else None


def check_axis(options: ReadOptions, forms: Sequence[CountedForm]) -> None:
    """Refuse an `--axis` that no array has, or that `--rows` contradicts."""
    if options.rows == "whole":
        raise UsageError("--axis cuts items into rows, and --rows whole does not: leave one out")
    axis = options.axis
    arrays = [member for form in forms for member in form.members if member.is_filled_array]
    if not arrays or any(row_axis(axis, len(each.slots or ()), each.marks) is not None for each in arrays):
        return
    if isinstance(axis, str):
        names = sorted({name for member in arrays for name in member.marks.axes if name})
        remedy = f"there is {some_of(names, 8)}" if names else "the files name none, so give a number"
        raise UsageError(f"--axis {axis!r} is no dimension of any array: {remedy}")
    rank = max(len(member.slots or ()) for member in arrays)
    raise UsageError(f"--axis {axis} is no axis of any array: give a number from {-rank} to {rank - 1}")


def move_axes(survey: Survey, axis: Axis, columns: Collection[str] | None, selection: Selection) -> Survey:
    """Put the row axis first in these columns of every item, or with None, in all that might be columns."""

    def moved(block: ItemBlock) -> ItemBlock:
        if axis is None and not any(map(declares_axis, block.forms)):
            return block
        return pack_items([_moved_item(item, axis, columns) for item in unpack_items(block)], selection)

    if survey.pattern:
        return replace(survey, blocks=[moved(block) for block in survey.blocks])
    return replace(survey, outside=moved(survey.outside))


@functools.lru_cache(maxsize=4096)
def declares_axis(form: bytes) -> bool:
    """Whether a convention says of some member that its rows run along a later axis."""
    return any(member.marks.row_axis for member in decode_form(form))


def _moved_item(item: UnpackedItem, axis: Axis, columns: Collection[str] | None) -> UnpackedItem:
    """Put the row axis first in an item's arrays, and set aside those that do not run along it."""
    arrays = {
        place: each
        for place, each in enumerate(item.variables)
        if each.attribute is None
        and each.shape
        and (columns is None or name_of(path_within(item.path, each.path), None) in columns)
    }
    found = {place: row_axis(axis, each.rank, each.marks) for place, each in arrays.items()}
    moved = {place: _moved(arrays[place], index) for place, index in found.items() if index is not None}
    variables = [moved.get(place, each) for place, each in enumerate(item.variables)]
    if axis is None:
        return UnpackedItem(item.path, variables)
    # The user's choice overrules what conventions say. An array without the axis, or with only one,
    # can be a column if it is as long as the others.
    wide = [each for each in moved.values() if each.rank > 1]
    lengths = {(each.shape or ())[:1] for each in wide or moved.values()}
    for place, each in arrays.items():
        if not moved and columns is not None and 0 not in (each.shape or ()):
            variables[place] = _refused(each, f"it has no axis {axis!r}, as it has in other files")
        elif (variables[place].shape or ())[:1] not in lengths:
            variables[place] = variables[place].marked(use="aside")
        elif each.marks.use != "coordinate":
            variables[place] = variables[place].marked(use="")
    return UnpackedItem(item.path, variables)


def _moved(variable: Variable, axis: int) -> Variable:
    shape, names = variable.shape or (), variable.marks.axes
    if not axis:
        return variable
    if any((array.shape or ())[: len(shape)] != shape for array in variable.stored[:1]):
        return _refused(variable, "it can be decoded only along its first axis; use --raw")
    stored = tuple(
        replace(array, shape=_to_front(array.shape, axis), first_axis=axis)
        if array.shape and array.shape[: len(shape)] == shape
        else array
        for array in variable.stored
    )
    # Only a variable that has a decoder is packed with all of its stored arrays' fields.
    variable = variable.but(
        shape=_to_front(shape, axis), stored=stored, decoder=variable.decoder or Decoder()
    )
    names = names and _to_front(names + ("",) * (len(shape) - len(names)), axis)
    return variable.marked(axes=names, row_axis=0)


def _refused(variable: Variable, problem: str) -> Variable:
    stored = tuple(replace(array, problem=problem) for array in variable.stored)
    return variable.but(stored=stored)


def _to_front(values: tuple[_T, ...], axis: int) -> tuple[_T, ...]:
    return values[axis], *values[:axis], *values[axis + 1 :]


class MovedAxes(Tree):
    """Wraps an open tree, so that it also reads arrays whose row axis was moved to the front."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        if array.first_axis:
            return self._moved_slices(array, start, stop, step)
        return self._tree.slices(array, start, stop, step)

    def _moved_slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        length, *rest = array.shape or ()
        band = step * max(1, min(_BAND_STEPS, _BAND_BYTES * length // max(1, step * array.nbytes)))
        for top in range(start, stop, band):
            count = min(band, stop - top)
            rows = shape_rows(self._moved_cells(array, top, top + count), count, tuple(rest))
            yield from (rows.slice(at, step) for at in range(0, count, step))
            del rows  # Free it before the next is read.

    def _moved_cells(self, array: Array, start: int, stop: int) -> pa.Array:
        (length, *rest), axis = array.shape or (), array.first_axis
        stored = replace(array, shape=(*rest[:axis], length, *rest[axis:]), first_axis=0)
        if length and all(rest):
            return self._tree.cells_along(stored, axis, start, stop)
        return self._tree.cells([stored])

    def cells(self, arrays: Sequence[Array]) -> pa.Array:
        if not any(array.first_axis for array in arrays):
            return self._tree.cells(arrays)
        return join_cells([self._all_cells(array) for array in arrays])

    def _all_cells(self, array: Array) -> pa.Array:
        if array.first_axis and array.shape:
            return self._moved_cells(array, 0, array.shape[0])
        return self._tree.cells([array])

    def whole(self, array: Array) -> pa.Array:
        if array.first_axis and array.shape:
            return shape_rows(self._all_cells(array), 1, array.shape)
        return self._tree.whole(array)

    def members(self, group: str) -> list[str]:
        return self._tree.members(group)

    def node(self, path: str) -> Group | Array | Link:
        return self._tree.node(path)

    def attributes(self, path: str) -> list[Array]:
        return self._tree.attributes(path)

    def close(self) -> None:
        self._tree.close()
