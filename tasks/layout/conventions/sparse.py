"""Compressed sparse matrices, as AnnData, 10x Genomics and SciPy store them: each row's indices and data."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.types import List, Record, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import (
    Decoder,
    Marks,
    Variable,
    is_integer,
    is_readable,
    join_path,
    no_cells,
    numbers,
)
from shardmill.tasks.readers.tree import Array, Tree, join_cells

NAME = "sparse matrix"

NOTE = "a sparse row, as its indices and data"

_PARTS = ("indptr", "indices", "data")
_DESCRIPTIONS = ("shape", "format", "barcodes")
_WINDOW_CELLS = 1 << 20


class SparseRows(Decoder, frozen=True):
    """The rows of a CSR or CSC matrix, each as a record of its indices and its data."""

    is_by_column: bool

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        tree, (_, indices, data) = values.tree, variable.stored
        if self.is_by_column:
            edges, places, cells = _transposed(tree, variable, rows)
        else:
            edges = _edges(tree, variable, rows.start, rows.stop)
        for start in range(0, rows.stop - rows.start, rows.step):
            own = edges[start : start + rows.step + 1]
            low, high = int(own[0]), int(own[-1])
            if self.is_by_column:
                parts = places[low:high], cells[low:high]
            else:
                parts = _read(tree, indices, low, high), _read(tree, data, low, high)
            lists = [arrays.list_rows(part, own - low) for part in parts]
            yield arrays.record(dict(zip(_PARTS[1:], lists, strict=True)), len(own) - 1)

    def undone(self, variable: Variable) -> Variable:
        return variable


def _read(tree: Tree, array: Array, start: int, stop: int) -> pa.Array:
    return next(tree.slices(array, start, stop, stop - start)) if stop > start else no_cells(array.element)


def _edges(tree: Tree, variable: Variable, start: int, stop: int) -> arrays.Integers:
    """Where each of these rows of the stored matrix begins, and where the last ends."""
    pointers, _, data = variable.stored
    edges = numbers(_read(tree, pointers, start, stop + 1)).astype(np.int64)
    count, is_last = (data.shape or (0,))[0], (stop + 1,) == pointers.shape
    is_in_order = (np.diff(edges, prepend=0, append=count) >= 0).all()
    if not is_in_order or (edges[0] and not start) or (is_last and edges[-1] < count):
        raise _damaged(variable)
    return edges


def _damaged(variable: Variable) -> InputError:
    return InputError(
        f"the indices of the sparse matrix {variable.name!r} do not fit it: repair it, or use --raw"
    )


def _transposed(tree: Tree, variable: Variable, rows: range) -> tuple[arrays.Integers, pa.Array, pa.Array]:
    """Collect these rows' offsets, indices and data in one pass over a matrix that is stored by column."""
    pointers, indices, data = variable.stored
    edges = _edges(tree, variable, 0, (pointers.shape or (1,))[0] - 1)
    owners, columns, cells = [np.empty(0, np.int64)], [np.empty(0, np.int64)], [_read(tree, data, 0, 0)]
    for low in range(0, edges[-1], _WINDOW_CELLS):
        high = min(low + _WINDOW_CELLS, int(edges[-1]))
        found = numbers(_read(tree, indices, low, high)).astype(np.int64)
        if found.min() < 0 or found.max() >= variable.length:
            raise _damaged(variable)
        kept = np.flatnonzero((found >= rows.start) & (found < rows.stop))
        owners.append(found[kept] - rows.start)
        columns.append(np.searchsorted(edges, kept + low, "right") - 1)
        cells.append(arrays.take(_read(tree, data, low, high), kept))
    owner = np.concatenate(owners)
    order = np.argsort(owner, kind="stable")
    offsets = arrays.offsets_of(np.bincount(owner, minlength=rows.stop - rows.start))
    places = arrays.wrap(np.concatenate(columns)[order])
    assert isinstance(variable.element, Record)
    lists = dict(variable.element.fields)["indices"]
    assert isinstance(lists, List)
    return offsets, conform(places, lists.element), arrays.take(join_cells(cells), order)


def take_columns(rows: pa.Array, places: arrays.Integers, width: int, variable: Variable) -> pa.Array:
    """Rearrange sparse rows of this `width`, so that column `i` is what was at `places[i]`, if not -1."""
    assert isinstance(variable.element, Record)
    (_, index_type), (_, data_type) = variable.element.fields
    assert isinstance(index_type, List)
    assert isinstance(data_type, List)
    indices, offsets, *_ = arrays.take_apart(rows.field("indices"), index_type)
    old = numbers(indices)
    if len(old) and not 0 <= old.min() <= old.max() < width:
        raise _damaged(variable)
    moves = np.full(width, -1)
    moves[places[places >= 0]] = np.flatnonzero(places >= 0)
    new, owners = moves[old], np.repeat(np.arange(len(rows)), np.diff(offsets))
    kept = np.flatnonzero(new >= 0)
    kept = kept[np.argsort(owners[kept] * len(places) + new[kept], kind="stable")]
    offsets = arrays.offsets_of(np.bincount(owners[kept], minlength=len(rows)))
    data = arrays.take(arrays.take_apart(rows.field("data"), data_type).values, kept)
    parts = {"indices": conform(arrays.wrap(new[kept]), index_type.element), "data": data}
    return arrays.record({name: arrays.list_rows(part, offsets) for name, part in parts.items()}, len(rows))


def decode(
    inventory: Inventory, group: str, shape: list[object], *, is_by_column: bool, marks: Marks
) -> bool:
    """Replace the three arrays in a group with one variable, if they are a matrix of this shape."""
    parts = [part for name in _PARTS if (part := inventory.datasets.get(join_path(group, name)))]
    if len(parts) < 3 or len(shape) != 2 or not all(map(is_readable, parts)):
        return False
    (pointers, indices, data), (rows, columns) = parts, shape
    if not (isinstance(rows, int) and isinstance(columns, int)):
        return False
    are_integers = is_integer(pointers.element) and is_integer(indices.element)
    has_edges = pointers.shape == ((columns if is_by_column else rows) + 1,)
    if not (are_integers and has_edges and data.rank == 1 and indices.shape == data.shape):
        return False
    # By column, the stored indices count rows, and their type may be too narrow to count columns.
    index = indices.element if not is_by_column else scalar(pa.int32() if columns < 2**31 else pa.int64())
    element = Record.of({"indices": List(index), "data": List(data.element)})
    stored, nbytes = tuple(part.stored[0] for part in parts), sum(part.nbytes for part in parts)
    matrix = Variable(
        group or "matrix", None, (rows,), element, nbytes, stored, SparseRows(is_by_column), marks
    )
    inventory.absorb([data, pointers, indices], matrix, marks.convention, "decoded into sparse rows")
    return True


def apply(inventory: Inventory) -> None:
    for path, data in inventory.datasets.items():
        group, _, name = path.rpartition("/")
        if name == "data" and not inventory.is_claimed(data):
            stated, form, barcodes = (
                inventory.datasets.get(join_path(group, each)) for each in _DESCRIPTIONS
            )
            if stated and stated.shape == (2,) and (barcodes or (form and form.shape == ())):
                _apply_to(inventory, group, inventory.read(stated), form, barcodes)


def _apply_to(
    inventory: Inventory, group: str, shape: list[object], form: Variable | None, barcodes: Variable | None
) -> None:
    """Decode SciPy's or 10x Genomics' matrix. The latter's columns are barcodes, and become our rows."""
    order = "csr" if barcodes else "".join(map(str, inventory.read(form)))
    marks = Marks(NAME, NOTE, "rows", ("barcode",) if barcodes else ())
    others = inventory.datasets_under(group)
    if order in ("csr", "csc") and decode(
        inventory, group, shape[::-1] if barcodes else shape, is_by_column=order == "csc", marks=marks
    ):
        for other in inventory.unclaimed(others):
            inventory.remark(other, use="rows" if other is barcodes else "aside")
    elif barcodes or order in ("csr", "csc", "coo", "bsr", "dia"):
        for other in inventory.unclaimed(others):
            inventory.keep_stored(other, NAME, f"this {order} matrix is not decoded", use="whole")
