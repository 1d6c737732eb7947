"""Cut the arrays in a column into slices along their first axis, or into tiles."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers, Pieces, offsets_of, wrap
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.columns.types import LONG_DOUBLE, NULL, List, Ragged, Record, Tensor, Type
from shardmill.tasks.jobs.expansions import Patches
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.readers.tree import join_cells


def array_kinds(name: str, kind: Type) -> list[Tensor | List | Ragged]:
    """Return the type of a column of arrays or, if it is complex or has fields, of each part."""
    if isinstance(kind, Record) and kind != LONG_DOUBLE and kind.fields:
        return [leaf for _, field in kind.fields for leaf in array_kinds(name, field)]
    if kind == NULL:  # A text file has no value for it.
        return [List(NULL)]
    if not isinstance(kind, Tensor | List | Ragged):
        raise StepError(f"{name!r} holds {kind}, which has no axis to cut along: name a column of arrays")
    return [kind]


def _parts(name: str, column: pa.Array) -> Iterator[Pieces]:
    """Take apart each column that `array_kinds` lists."""
    kind = type_of(column)
    if isinstance(kind, Record) and kind != LONG_DOUBLE:
        for child in column.flatten():
            yield from _parts(name, child)
        return
    (leaf,) = array_kinds(name, kind)
    yield arrays.take_apart(conform(column, leaf) if kind == NULL else column, leaf)


def _rejoined(arrow: pa.DataType, parts: Iterator[pa.Array], count: int) -> pa.Array:
    """Put new parts in the places of those that `_parts` took from a column of this type."""
    if pa.types.is_struct(arrow) and not arrays.is_ragged(arrow):
        return arrays.record({field.name: _rejoined(field.type, parts, count) for field in arrow}, count)
    return next(parts)


def _leading_axes(name: str, pieces: Pieces, rank: int) -> Integers:
    """Return the lengths of each row's first axes, which are 0 for a null."""
    present = np.ones(len(pieces.offsets) - 1, bool) if pieces.absent is None else ~pieces.absent
    if (np.diff(pieces.axis_offsets)[present] < rank).any():
        raise StepError(f"a row of {name!r} has fewer axes than the {rank} to cut along")
    axes = np.zeros((len(present), rank), np.int64)
    axes[present] = pieces.axes[pieces.axis_offsets[:-1][present, None] + np.arange(rank)]
    return axes


def leading_axes(columns: dict[str, pa.Array], rank: int) -> Integers:
    """Return the lengths of each row's first axes, in which all the columns must agree."""
    found = [
        (name, _leading_axes(name, part, rank)) for name in columns for part in _parts(name, columns[name])
    ]
    for (first, ours), (name, theirs) in itertools.pairwise(found):
        if len(odd := np.flatnonzero((ours != theirs).any(axis=1))):
            raise StepError(
                f"in one row, {first!r} has the size {ours[odd[0]].tolist()} and "
                f"{'another of its fields' if name == first else repr(name)} {theirs[odd[0]].tolist()}: "
                "cut only arrays of one size together"
            )
    return found[0][1]


def slices_of(name: str, column: pa.Array, counts: Integers) -> pa.Array:
    """Make a column of every slice of every row. `counts` has the slices in each row."""
    kinds = array_kinds(name, type_of(column))
    parts = (_slices(part, kind, counts) for part, kind in zip(_parts(name, column), kinds, strict=True))
    return _rejoined(column.type, parts, int(counts.sum()))


def _slices(pieces: Pieces, kind: Type, counts: Integers) -> pa.Array:
    total = int(counts.sum())
    if not isinstance(kind, Ragged):
        return shape_rows(pieces.values, total, kind.shape[1:] if isinstance(kind, Tensor) else ())
    shapes = [shape[1:] for shape in itertools.compress(pieces.shapes(), counts)]
    if len(set(shapes)) < 2:
        return shape_rows(pieces.values, total, shapes[0] if shapes else ())
    counts, ranks = counts[counts > 0], np.array(list(map(len, shapes)))
    sizes = np.repeat(list(map(math.prod, shapes)), counts)
    axes = np.concatenate([np.tile(np.array(s, np.int64), n) for s, n in zip(shapes, counts, strict=True)])
    slices = Pieces(pieces.values, offsets_of(sizes), axes, offsets_of(np.repeat(ranks, counts)))
    return slices.as_list() if (ranks == 1).all() else slices.as_ragged()


def corner_column(rule: Patches) -> str:
    return f"{rule.name}.start"


def check_patches(rule: Patches, kinds: dict[str, Type]) -> None:
    """Check a rule against columns, among which is the one that it names."""
    if corner_column(rule) in kinds:
        raise StepError(f"patches would hide the column {corner_column(rule)!r}: rename it, or leave it out")
    for kind in array_kinds(rule.name, kinds[rule.name]):
        rank = len(kind.shape) if isinstance(kind, Tensor) else 1
        if not isinstance(kind, Ragged) and kind != List(NULL) and rank < len(rule.shape):
            raise StepError(
                f"a row of {rule.name!r} is {kind}, with fewer axes than the patch {rule.shape}: "
                "shorten its shape, or give the rows another axis with a frame's windows"
            )


def _grids(rule: Patches, axes: Integers) -> Integers:
    """Return how many whole tiles fit along each of the first axes of some rows."""
    return ((axes - rule.shape) // rule.stride + 1).clip(min=0)


def tile_counts(rule: Patches, column: pa.Array) -> Integers:
    """Count the tiles in each row."""
    return _grids(rule, leading_axes({rule.name: column}, len(rule.shape))).prod(axis=1)


def fixed_tile_count(rule: Patches, kind: Type) -> int | None:
    """Count the tiles in any row of this type, or return None if its rows differ in shape."""
    first = array_kinds(rule.name, kind)[0]
    if not isinstance(first, Tensor):
        return None
    return int(_grids(rule, np.array(first.shape[: len(rule.shape)])).prod())


def no_patch_fits(rule: Patches) -> str:
    return f"no row of {rule.name!r} is as large as the patch {rule.shape}: choose a smaller shape"


def tile_corners(rule: Patches, axes: Integers, numbers: Integers) -> Integers:
    """Return where some tiles begin, given the first axes of each one's row and its number there."""
    grids = _grids(rule, axes)
    corners = np.empty_like(grids)
    for axis in reversed(range(len(rule.shape))):
        numbers, places = np.divmod(numbers, grids[:, axis])
        corners[:, axis] = places * rule.stride[axis]
    return corners


def cut_tiles(rule: Patches, column: pa.Array, rows: Integers, numbers: Integers) -> dict[str, pa.Array]:
    """Make the columns of some tiles and their corners. A tile is given by its row and its number there."""
    corners = tile_corners(rule, leading_axes({rule.name: column}, len(rule.shape))[rows], numbers)
    kinds = array_kinds(rule.name, type_of(column))
    parts = (
        _tiles(part, kind, rule.shape, rows, corners)
        for part, kind in zip(_parts(rule.name, column), kinds, strict=True)
    )
    return {
        rule.name: _rejoined(column.type, parts, len(rows)),
        corner_column(rule): shape_rows(wrap(corners), len(rows), (len(rule.shape),)),
    }


def _tiles(pieces: Pieces, kind: Type, shape: tuple[int, ...], rows: Integers, corners: Integers) -> pa.Array:
    if not len(rows):
        rest = kind.shape[len(shape) :] if isinstance(kind, Tensor) else ()
        return shape_rows(pieces.values[:0], 0, shape + rest)
    if isinstance(kind, Tensor):
        return _tiles_in(pieces.values, (len(pieces.offsets) - 1, *kind.shape), shape, rows, corners)
    shapes, edges = pieces.shapes(), np.flatnonzero(np.diff(rows, prepend=-1, append=-1))
    found = []
    for start, stop in itertools.pairwise(edges.tolist()):
        row = rows.item(start)
        cells = pieces.values[pieces.offsets.item(row) : pieces.offsets.item(row + 1)]
        found.append(_tiles_in(cells, (1, *shapes[row]), shape, rows[start:stop] * 0, corners[start:stop]))
    return found[0] if len(found) == 1 else join_cells(found)


def _tiles_in(
    cells: pa.Array, whole: tuple[int, ...], shape: tuple[int, ...], rows: Integers, corners: Integers
) -> pa.Array:
    """Cut tiles from rows of one shape. `whole` is their number, and then that shape."""
    is_plain = pa.types.is_primitive(cells.type) and cells.type not in (pa.bool_(), pa.null())
    is_plain = is_plain and not cells.null_count
    # Other cells are picked by their numbers, which takes longer.
    values = arrays.unwrap(cells, f"V{cells.type.byte_width}") if is_plain else np.arange(len(cells))
    tile = (*shape, *whole[len(shape) + 1 :])
    tiles = sliding_window_view(values.reshape(whole), (1, *tile))[(rows, *corners.T)]
    return shape_rows(wrap(tiles, cells.type) if is_plain else cells.take(wrap(tiles)), len(rows), tile)
