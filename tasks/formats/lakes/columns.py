"""Give the columns of a table's data file the names and types that the table has now.

A table describes its columns as a *template*: one row, whose values are what a file gives for a column that
it lacks. That is null, a default, or the file's partition value. Each field's metadata says how files store
it, under the keys below. A field with none of them is never read from a file.
"""

import functools
import zlib
from collections.abc import Callable, Mapping

import msgspec
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import NULL, List
from shardmill.storage.errors import InputError

FIELD_ID = b"PARQUET:field_id"  # It decides, if the file has ids too.
NAMES = b"names"  # A JSON list of the names that files may use.
LOOSE_NAME = b"loose name"  # One name, which files may spell in either case.

_AS_READ = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}  # So that no cast is needed.


def with_notes(schema: pa.Schema, notes_of: Callable[[pa.Field], Mapping[bytes, bytes | str]]) -> pa.Schema:
    """Give each column, and each field of a struct at any depth, the metadata that says how it is stored."""

    def noted(field: pa.Field) -> pa.Field:
        return pa.field(field.name, within(field.type), metadata=notes_of(field))

    def within(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct(map(noted, kind))
        if pa.types.is_map(kind):
            return pa.map_(within(kind.key_type), within(kind.item_type))
        return pa.list_(within(kind.value_type)) if arrays.is_list(kind) else _AS_READ.get(kind, kind)

    return pa.schema(map(noted, schema))


def pack_template(schema: pa.Schema, values: Mapping[str, pa.Array]) -> bytes:
    """Encode a template. `values` has one-row arrays, and the other columns are null."""
    row = [values[field.name] if field.name in values else pa.nulls(1, field.type) for field in schema]
    schema = pa.schema([field.with_nullable(True) for field in schema])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        writer.write_batch(pa.RecordBatch.from_arrays(row, schema=schema))
    return zlib.compress(sink.getvalue())


@functools.lru_cache(maxsize=16)
def unpack_template(packed: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(zlib.decompress(packed)).read_next_batch()


def only_adds_nulls(old: bytes, new: bytes) -> bool:
    """Whether a template differs from an older one at most by further columns that are null."""
    before, after = unpack_template(old), unpack_template(new)
    kept = [name for name in after.schema.names if name in before.schema.names or after[name].null_count == 0]
    return after.select(kept).equals(before, check_metadata=True)


def places_in(stored: pa.Schema | pa.StructType, wanted: pa.Schema | pa.StructType) -> list[int | None]:
    """Find each wanted field among a file's fields. The place of one that it lacks is None."""
    ids = {_note(field, FIELD_ID): place for place, field in enumerate(stored) if _note(field, FIELD_ID)}
    names = {field.name: place for place, field in enumerate(stored)}
    loose = {name.lower(): place for name, place in names.items()}

    def place_of(field: pa.Field) -> int | None:
        if ids and _note(field, FIELD_ID):
            return ids.get(_note(field, FIELD_ID))
        if name := _note(field, LOOSE_NAME):
            return names.get(name, loose.get(name.lower()))
        if known := _note(field, NAMES):
            return next((names[name] for name in msgspec.json.decode(known) if name in names), None)
        return None

    if not ids and any(set(field.metadata or ()) == {FIELD_ID} for field in wanted):
        raise InputError("it has no field ids, and the table maps no names to them: repair the table")
    return list(map(place_of, wanted))


def columns_to_read(stored: pa.Schema, wanted: pa.Schema) -> list[str]:
    """Name a file's columns that are wanted or, if none is, one by which to count its rows."""
    return [stored.names[at] for at in places_in(stored, wanted) if at is not None] or stored.names[:1]


def _note(field: pa.Field, key: bytes) -> str:
    return (field.metadata or {}).get(key, b"").decode()


def project(batch: pa.RecordBatch, places: list[int | None], template: pa.RecordBatch) -> pa.RecordBatch:
    """Turn a file's batch into the table's. `places` are from `places_in`."""
    columns = {
        field.name: _repeat(value, len(batch)) if place is None else _convert(batch.column(place), field.type)
        for field, value, place in zip(template.schema, template.columns, places, strict=True)
    }
    return batch_of(columns, len(batch))


def _repeat(value: pa.Array, count: int) -> pa.Array:
    return pa.nulls(count, value.type) if value.null_count else pa.repeat(value[0], count)


def _convert(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), wanted)
    if pa.types.is_struct(wanted):
        fields = {
            field.name: pa.nulls(len(array), field.type)
            if place is None
            else _convert(array.field(place), field.type)
            for field, place in zip(wanted, places_in(array.type, wanted), strict=True)
        }
        return arrays.record(fields, len(array), arrays.missing(array))
    if pa.types.is_map(wanted):
        keys, items = _convert(array.keys, wanted.key_type), _convert(array.items, wanted.item_type)
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
    if arrays.is_list(wanted):
        lists = arrays.take_apart(array, List(NULL))
        return arrays.list_rows(_convert(lists.values, wanted.value_type), lists.offsets, lists.absent)
    if array.type == wanted:
        return array
    try:
        return array.cast(wanted)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"its {array.type} values do not fit the table's {wanted} ({error})") from None
