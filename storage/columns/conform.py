"""Tell the type of an Arrow column, and convert a column to a wider type or another encoding."""

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import columns_of
from shardmill.storage.columns.types import (
    Enum,
    List,
    Ragged,
    Record,
    Schema,
    Tensor,
    TensorEncoding,
    Type,
    arrow_schema,
    arrow_type,
    innermost,
    is_number,
    is_text_or_bytes,
    nullable,
    scalar,
)
from shardmill.storage.errors import InputError


def type_of(array: pa.Array) -> Type:
    """Tell a column's type. Its values count too: they give an enum's names, and show absent arrays."""
    arrow = array.type
    kind: Type
    if pa.types.is_dictionary(arrow):
        if arrow.value_type in (pa.string(), pa.large_string()) and not array.dictionary.null_count:
            return Enum(tuple(dict.fromkeys(array.dictionary.to_pylist())))
        return type_of(array.dictionary)
    if arrays.is_ragged(arrow):
        return Ragged(type_of(array.field(0).values))
    if arrays.is_list(arrow):
        return List(type_of(array.values))
    if shape := arrays.fixed_shape(arrow):
        kind = _fixed_type(array, shape)
    elif pa.types.is_struct(arrow):
        kind = Record(tuple((field.name, type_of(array.field(i))) for i, field in enumerate(arrow)))
    else:
        return scalar(arrow)
    return nullable(kind) if array.null_count else kind


def _fixed_type(array: pa.Array, shape: tuple[int, ...]) -> Type:
    if len(shape) > 1 and pa.types.is_fixed_size_list(array.type):
        inner = type_of(arrays.fixed_values(array, 1))
        is_whole = isinstance(inner, Tensor) and inner.shape == shape[1:]
        if not is_whole and 0 not in shape:  # Some inner arrays are absent.
            return Tensor(inner, shape[:1])
    tensor = Tensor(type_of(arrays.fixed_values(array)), shape)
    return nullable(tensor) if 0 in shape else tensor


def schema_of(batch: pa.RecordBatch) -> Schema:
    return Record(tuple(zip(batch.schema.names, map(type_of, batch.columns), strict=True)))


def conform_batch(batch: pa.RecordBatch, schema: Schema, tensors: TensorEncoding = "arrow") -> pa.RecordBatch:
    """Convert a batch to exactly the schema's columns and types. Columns that it lacks are null."""
    columns = _conform_fields(columns_of(batch), len(batch), schema, tensors)
    if not columns:
        return batch.select([])
    return pa.RecordBatch.from_arrays(list(columns.values()), schema=arrow_schema(schema, tensors))


def _conform_fields(
    found: dict[str, pa.Array], rows: int, target: Record, tensors: TensorEncoding
) -> dict[str, pa.Array]:
    fields = {}
    for name, kind in target.fields:
        try:
            fields[name] = conform(found[name] if name in found else pa.nulls(rows), kind, tensors)
        except InputError as error:
            raise InputError(f"in {name!r}, {error}") from None
    return fields


def conform(array: pa.Array, target: Type, tensors: TensorEncoding = "arrow") -> pa.Array:
    """Convert to `target`, which `unify` has found to hold the array's own type."""
    arrow = arrow_type(target, tensors)
    if array.type == arrow and not has_enum(target):
        return array
    if pa.types.is_null(array.type) and not has_enum(target):
        # `pa.nulls` overlays its buffers, and so reports a sixtieth of the size that it takes once joined.
        return pa.concat_arrays([pa.nulls(len(array), arrow)])
    if isinstance(target, Enum):
        return _as_enum(array, target)
    if pa.types.is_dictionary(array.type):
        return conform(array.dictionary_decode(), target, tensors)
    if isinstance(target, Record):
        found = {}
        if pa.types.is_struct(array.type):
            found = {field.name: array.field(i) for i, field in enumerate(array.type)}
        fields = _conform_fields(found, len(array), target, tensors)
        return arrays.record(fields, len(array), arrays.missing(array))
    if isinstance(target, Tensor):
        values = conform(arrays.fixed_values(array, len(target.shape)), target.element, tensors)
        return arrays.fixed_rows(values, target.shape, tensors)
    if isinstance(target, List | Ragged):
        pieces = _pieces(array)
        pieces = pieces._replace(values=conform(pieces.values, target.element, tensors))
        return pieces.as_list() if isinstance(target, List) else pieces.as_ragged()
    if is_text_or_bytes(arrow) and not is_text_or_bytes(array.type):
        raise InputError(
            f"{type_of(array)} values would have to become text, and their spelling is not stored: "
            "convert all the files again with --mode overwrite"
        )
    # Arrow's own check refuses some widenings that are exact, such as any to float16.
    is_widening = is_number(array.type) and is_number(arrow) and array.type.bit_width < arrow.bit_width
    try:
        return array.cast(arrow, safe=not is_widening)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{array.type} values do not fit the column's type, {target}: {error}") from None


def has_enum(kind: Type) -> bool:
    kind = innermost(kind)
    if isinstance(kind, Record):
        return any(has_enum(field) for _, field in kind.fields)
    return isinstance(kind, Enum)


def _pieces(array: pa.Array) -> arrays.Pieces:
    kind = type_of(array)
    if isinstance(kind, Tensor | List | Ragged):
        return arrays.take_apart(array, kind)
    absent = arrays.missing(array)
    pieces = arrays.Pieces.uniform(array, len(array), ())
    if absent is None:
        return pieces
    present = array.take(arrays.wrap(np.flatnonzero(~absent)))
    return pieces._replace(values=present, offsets=arrays.offsets_of(~absent), absent=absent)


def _as_enum(array: pa.Array, target: Enum) -> pa.Array:
    names = arrays.labels(target.names)
    if pa.types.is_null(array.type):
        indices = pa.nulls(len(array), pa.int32())
    elif array.type == arrow_type(target) and array.dictionary.equals(names):
        indices = array.indices
    else:
        places = {name: place for place, name in enumerate(target.names)}
        moved = np.array([places[name] for name in array.dictionary.to_pylist()], np.int32)
        indices = arrays.wrap(moved).take(array.indices)
    return pa.DictionaryArray.from_arrays(indices, names, safe=False)
