"""Convert Arrow data from other programs to the types that we store.

The tensor types of Ray and Hugging Face are recognised by name, whether or not those libraries are imported.
"""

import functools
import json
import pickletools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import empty_batch
from shardmill.storage.columns.conform import conform, schema_of, type_of
from shardmill.storage.columns.types import NULL, List, Schema
from shardmill.storage.errors import InputError

MAX_ENUM_NAMES = 10_000  # A larger dictionary is a way to save space, not a set of categories.

_KEPT = ("arrow.fixed_shape_tensor", "arrow.uuid")
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE = ("ray.data.arrow_variable_shaped_tensor", "arrow.variable_shape_tensor")
_HUGGING_FACE = "datasets.features.features.Array"
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def adopt(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Convert foreign extension types, views, runs and large dictionaries to the types that we store."""
    if not _needs_work(batch.schema.serialize().to_pybytes()):
        return batch
    columns = map(_adopt, batch.schema, batch.columns)
    # An array of fixed size that is null in some rows becomes one whose size varies.
    return pa.RecordBatch.from_arrays([conform(one, type_of(one)) for one in columns], batch.schema.names)


@functools.lru_cache(maxsize=16)
def _needs_work(schema: bytes) -> bool:
    """Tell whether `adopt` may change a batch. The key is bytes, since schema equality ignores metadata."""
    fields = [inner for field in _unpack(schema) for inner in _fields(field)]
    return any(_is_foreign(field) or arrays.fixed_shape(field.type) for field in fields)


@functools.lru_cache(maxsize=16)
def known_schema(message: bytes) -> Schema | None:
    """Return the types that `adopt` gives for a serialised schema, or None if they depend on its data."""
    schema = _unpack(message)
    return None if has_dictionary(schema) else schema_of(adopt(empty_batch(schema)))


def _unpack(schema: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(schema))


def has_dictionary(schema: pa.Schema) -> bool:
    return "dictionary<" in "".join(map(str, schema.types))


def _fields(field: pa.Field) -> Iterator[pa.Field]:
    yield field
    arrow = getattr(field.type, "storage_type", field.type)
    if arrow is not field.type:
        yield from _fields(pa.field("", arrow))
    else:
        for place in range(arrow.num_fields):
            yield from _fields(arrow.field(place))


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """The name and parameters of a field's extension type, whether or not pyarrow knows it."""
    if isinstance(field.type, pa.BaseExtensionType):
        serialize = getattr(field.type, "__arrow_ext_serialize__", None)
        return field.type.extension_name, serialize() if serialize else b""
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _is_foreign(field: pa.Field) -> bool:
    arrow = field.type
    odd = pa.DictionaryType | pa.RunEndEncodedType | pa.ListViewType | pa.LargeListViewType | pa.MapType
    return isinstance(arrow, odd) or arrow in _VIEWS or _extension(field)[0] not in ("", *_KEPT)


def _adopt(field: pa.Field, array: pa.Array) -> pa.Array:
    if isinstance(field.type, pa.BaseExtensionType):
        if field.type.extension_name in _KEPT:
            return array
        if field.type.extension_name == "arrow.bool8":
            return array.storage.cast(pa.bool_())
        array = array.storage
    elif not any(map(_is_foreign, _fields(field))):
        return array
    name, parameters = _extension(field)
    try:
        if name in _RAY_FIXED:
            return _tensors(array, _ray_shape(parameters), 1)
        if name.startswith(_HUGGING_FACE):
            shape = json.loads(parameters)[0]
            return _tensors(array, shape, len(shape))
        if name in _VARIABLE and "permutation" not in str(field.type):
            return _ragged(array)
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"the column {field.name!r} is not a valid {name} ({error}): write it again"
        ) from None
    return _plain(array)


def _plain(array: pa.Array) -> pa.Array:
    arrow = array.type
    if arrow in _VIEWS:
        return array.cast(_VIEWS[arrow])
    if pa.types.is_dictionary(arrow):
        names = _adopt(pa.field("", arrow.value_type), array.dictionary)
        if names.type in (pa.string(), pa.large_string()) and len(names) <= MAX_ENUM_NAMES:
            return pa.DictionaryArray.from_arrays(array.indices, names, safe=False)
        return names.take(array.indices)
    if pa.types.is_run_end_encoded(arrow):
        ends = arrays.unwrap(array.run_ends, f"i{arrow.run_end_type.byte_width}")
        runs = np.searchsorted(ends, np.arange(array.offset, array.offset + len(array)), side="right")
        return _adopt(arrow.field(1), array.values).take(arrays.wrap(runs))
    if pa.types.is_map(arrow):  # Writers name its parts in many ways, which would not unify.
        message = pa.schema([("", pa.map_(arrow.key_type, arrow.item_type))]).serialize().to_pybytes()
        return array.view(_unpack(message).field(0).type)  # Unpacking renames the maps inside it too.
    if pa.types.is_struct(arrow):
        fields = {field.name: _adopt(field, array.field(place)) for place, field in enumerate(arrow)}
        if len(fields) < arrow.num_fields:
            raise InputError("two fields of a struct have one name: rename one, or --exclude the column")
        return arrays.record(fields, len(array), arrays.missing(array))
    if arrow.num_fields == 1 and not pa.types.is_union(arrow):
        values = _adopt(arrow.field(0), array.flatten())
        if pa.types.is_fixed_size_list(arrow) and arrow.list_size and not array.null_count:
            return pa.FixedSizeListArray.from_arrays(values, arrow.list_size)
        return arrays.list_rows(values, arrays.offsets_of(_lengths(array)), arrays.missing(array))
    return array


def _lengths(lists: pa.Array) -> arrays.Integers:
    if pa.types.is_fixed_size_list(lists.type):
        sizes = np.full(len(lists), lists.type.list_size)
    else:
        sizes = arrays.unwrap(lists.value_lengths().cast(pa.int64()), np.int64)
    absent = arrays.missing(lists)
    return sizes if absent is None else sizes * ~absent


def _ray_shape(parameters: bytes) -> list[int | None]:
    """Read the shape of Ray's tensor type. Some versions pickled it, so its opcodes are listed, never run."""
    if parameters.startswith(b"\x80"):
        return [size for code, size, _ in pickletools.genops(parameters) if code.name.startswith("BININT")]
    return json.loads(parameters)


def _tensors(array: pa.Array, shape: list[int | None], depth: int) -> pa.Array:
    """Make array rows from lists nested `depth` deep. The first size is None if it varies."""
    if not shape:
        return array.flatten() if not array.null_count else _plain(array)
    absent, values = arrays.missing(array), array
    for _ in range(depth):
        values = arrays.take_apart(values, List(NULL)).values
    sizes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(array), 1))
    if shape[0] is None:
        sizes[:, 0] = _lengths(array)
    counts = sizes.prod(axis=1) * (1 if absent is None else ~absent)
    if counts.sum() != len(values):
        raise ValueError(f"its values do not fill the shape {shape}")
    if absent is None and all(shape):
        return arrays.fixed_rows(values, tuple(filter(None, shape)))
    edges = np.arange(len(array) + 1) * len(shape)
    pieces = arrays.Pieces(values, arrays.offsets_of(counts), sizes.reshape(-1), edges, absent)
    return pieces.as_list() if len(shape) == 1 else pieces.as_ragged()


def _ragged(array: pa.Array) -> pa.Array:
    data, shapes = array.flatten()
    axes = arrays.unwrap(shapes.flatten().cast(pa.int64()), np.int64)
    offsets, axis_offsets = (arrays.offsets_of(_lengths(lists)) for lists in (data, shapes))
    return arrays.Pieces(data.flatten(), offsets, axes, axis_offsets, arrays.missing(array)).as_ragged()
