"""One column of a table, however it is stored: in a block of columns, as codes, or beside a mask."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts, with_nulls
from shardmill.storage.columns.types import TEXT, Enum, Record, Scalar, Tensor, Type, is_number
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, no_cells, numbers
from shardmill.tasks.readers.tree import Array, Tree

_MOST_NAMES = 10_000  # An enum's names are part of the schema, so more categories than this are plain text.
_NOT_A_TIME = np.iinfo(np.int64).min


class TableColumn(Decoder, frozen=True, omit_defaults=True):
    """Reads one column. Stored integers become bools or times if that is the variable's type."""

    field: str | None = None  # Of a compound.
    place: int = 0  # Among the `width` columns of a block.
    width: int = 1
    is_coded: bool = False  # The cells are places among the categories in the second stored array, or -1.
    category_field: str | None = None
    is_masked: bool = False  # The second stored array says which cells are missing.
    missing_text: str | None = None

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        batches = values.stored_cells(variable.stored[0], rows)
        masks = values.stored_cells(variable.stored[1], rows) if self.is_masked else itertools.repeat(None)
        return self._decode(values.tree, variable, batches, masks)

    def _decode(
        self, tree: Tree, variable: Variable, batches: Iterator[pa.Array], masks: Iterator[pa.Array | None]
    ) -> Iterator[pa.Array]:
        categories = None
        if isinstance(variable.element, Enum) and self.is_coded:
            categories = arrays.labels(variable.element.names)
        elif self.is_coded:
            categories = _as_type(read_field(tree, variable.stored[1], self.category_field), variable.element)
        for batch, mask in zip(batches, masks, strict=False):
            cells = self._pick(batch)
            if categories is not None:
                yield _look_up(cells, categories, variable)
                continue
            cells = _as_type(cells, variable.element)
            if self.missing_text is not None:
                import pyarrow.compute as pc

                mask = pc.is_in(cells, texts([self.missing_text]).view(cells.type))
            yield cells if mask is None else _without(cells, numbers(mask) != 0)

    def undone(self, variable: Variable) -> Variable:
        return variable

    def _pick(self, batch: pa.Array) -> pa.Array:
        cells = batch if self.field is None else _flat(batch.field(self.field))
        if self.width == 1:
            return cells
        if is_number(cells.type):
            return arrays.wrap(numbers(cells)[self.place :: self.width])
        return arrays.take(cells, np.arange(self.place, len(cells), self.width))


def _flat(rows: pa.Array) -> pa.Array:
    if pa.types.is_struct(rows.type):  # A block of complex numbers.
        parts = {field.name: _flat(rows.field(field.name)) for field in rows.type}
        return arrays.record(parts, len(next(iter(parts.values()))))
    return arrays.fixed_values(rows)


def cell_type(field: Type) -> tuple[Type, int]:
    """The type of the columns in a field of a compound, and how many there are."""
    if isinstance(field, Record) and field.is_complex:
        part, width = cell_type(field.fields[0][1])
        return Record.of(dict.fromkeys(field.names, part)), width
    return (
        (field.element, field.shape[0]) if isinstance(field, Tensor) and len(field.shape) == 1 else (field, 1)
    )


def read_field(tree: Tree, array: Array, field: str | None) -> pa.Array:
    cells = tree.cells([array]) if 0 not in (array.shape or ()) else no_cells(array.element)
    return cells if field is None else cells.field(field)


def category_type(tree: Tree, categories: Array, field: str | None, stored: Type) -> Type:
    """Return a categorical's type: an enum if its categories are distinct names, or else their own type."""
    if stored != TEXT or (categories.shape or (0,))[0] > _MOST_NAMES:
        return stored
    names = read_field(tree, categories, field).to_pylist()
    is_enum = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return Enum(tuple(names)) if is_enum else stored


def _as_type(cells: pa.Array, element: Type) -> pa.Array:
    if not isinstance(element, Scalar) or not pa.types.is_integer(cells.type):
        return cells
    if pa.types.is_boolean(element.arrow):
        return arrays.wrap(numbers(cells) != 0)
    if pa.types.is_temporal(element.arrow):
        return with_nulls(numbers(cells), element.arrow, numbers(cells) == _NOT_A_TIME)
    return cells


def _without(cells: pa.Array, absent: arrays.Mask) -> pa.Array:
    return cells.take(with_nulls(np.arange(len(cells)), pa.int64(), absent)) if absent.any() else cells


def _look_up(cells: pa.Array, categories: pa.Array, variable: Variable) -> pa.Array:
    codes = numbers(cells)
    if len(codes) and not -1 <= codes.min() <= codes.max() < len(categories):
        raise InputError(f"{variable.name!r} has codes that name no category: repair it, or use --raw")
    places = with_nulls(codes.astype(np.int32), pa.int32(), codes < 0)
    if isinstance(variable.element, Enum):
        return pa.DictionaryArray.from_arrays(places, categories, safe=False)
    return categories.take(places)
