"""`tf.train.Example` and `SequenceExample` records to columns, through protobuf alone.

An `Example` has the same bytes as a `SequenceExample` with only a context, so one message reads both.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import binaries
from shardmill.storage.columns.types import NULL, List, Ragged, Schema, Tensor, Type
from shardmill.storage.errors import InputError
from shardmill.storage.values import spread
from shardmill.tasks.formats.batching import needs

with needs("Reading TFRecord files", "tfrecord"):
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

# Fields are numbered from 1; a star repeats one. Each feature is left as bytes, because protobuf merges
# messages that are joined, and so parses a whole column in one call. Floats are taken as their bits.
_MESSAGES = {
    "Record": "Context context, Sequences sequences",
    "Context": "*FeatureEntry feature",
    "FeatureEntry": "string key, bytes value",
    "Sequences": "*StepsEntry steps",
    "StepsEntry": "string key, Steps value",
    "Steps": "*bytes feature",
    "Feature": "Bytes bytes, Floats floats, Integers integers",
    "Bytes": "*bytes value",
    "Floats": "*fixed32 value",
    "Integers": "*int64 value",
}
_NOT_EXAMPLES = (
    "its records are not tf.train.Example or SequenceExample: keep them as bytes with decode=false"
)


def _define_messages() -> tuple[Any, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        message.options.map_entry = name.endswith("Entry")
        for number, (kind, label) in enumerate(map(str.split, fields.split(", ")), 1):
            field = message.field.add(name=label, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return tuple(message_factory.GetMessageClass(types[name]).FromString for name in ("Record", "Feature"))


_parse_record, _parse_feature = _define_messages()


def columns_of(records: Sequence[bytes], schema: Schema) -> dict[str, pa.Array]:
    """Turn features into columns. One value in every row is a scalar, unless `schema` has an array."""
    features: dict[str, list[bytes]] = defaultdict(lambda: [b""] * len(records))
    sequences: dict[str, list[list[bytes] | None]] = defaultdict(lambda: [None] * len(records))
    try:
        for row, data in enumerate(records):
            record = _parse_record(data)
            if len(UnknownFieldSet(record)) or len(UnknownFieldSet(context := record.context)):
                raise InputError(_NOT_EXAMPLES)
            found = context.feature
            for name in found:
                features[name][row] = found[name]
            if record.HasField("sequences"):
                steps = record.sequences.steps
                for name in steps:
                    sequences[f"{name}/steps" if name in found else name][row] = steps[name].feature[:]
        if both := features.keys() & sequences.keys():
            raise InputError(f"{min(both)!r} is a sequence in only some records: use decode=false")
        known = dict(schema.fields)
        columns = {
            name: _feature(name, raws, known.get(name, NULL)) for name, raws in sorted(features.items())
        }
        return columns | {name: _sequence(name, rows) for name, rows in sorted(sequences.items())}
    except DecodeError:
        raise InputError(_NOT_EXAMPLES) from None


def _feature(name: str, raws: list[bytes], known: Type) -> pa.Array:
    values, counts, absent = _parse_column(name, raws)
    if not isinstance(known, List | Ragged):
        present = counts if absent is None else counts[~absent]
        if (present == 1).all() and not isinstance(known, Tensor):
            return spread(values, absent)
        if absent is None and counts[0] and (counts == counts[0]).all():
            return arrays.fixed_rows(values, (int(counts[0]),))
    return arrays.list_rows(values, arrays.offsets_of(counts), absent)


def _sequence(name: str, rows: list[list[bytes] | None]) -> pa.Array:
    values, counts, absent = _parse_column(name, list(itertools.chain.from_iterable(filter(None, rows))))
    steps = arrays.list_rows(values, arrays.offsets_of(counts), absent)
    lengths = np.array([len(row or ()) for row in rows])
    return arrays.list_rows(steps, arrays.offsets_of(lengths), np.array([row is None for row in rows]))


def _parse_column(name: str, raws: list[bytes]) -> tuple[pa.Array, arrays.Integers, arrays.Mask | None]:
    """Return all the values, how many each feature has, and which features have no list at all."""
    merged = _parse_feature(b"".join(raws))
    kinds = merged.ListFields()
    if len(UnknownFieldSet(merged)):
        raise InputError(_NOT_EXAMPLES)
    if len(kinds) > 1:
        mixed = " and ".join(field.name for field, _ in kinds)
        raise InputError(f"the feature {name!r} holds {mixed} in different records: use decode=false")
    sizes = np.fromiter(map(len, raws), np.int64, len(raws))
    absent = None if sizes.all() else sizes == 0
    if not kinds:
        return pa.nulls(0), sizes, absent
    kind, found = kinds[0][0].name, kinds[0][1].value
    if kind == "bytes":
        values = binaries(found[:])
    else:
        arrow, dtype = (pa.float32(), np.uint32) if kind == "floats" else (pa.int64(), np.int64)
        values = arrays.wrap(np.array(found, dtype), arrow)
    # An empty list takes four bytes at most, so here each feature has a value, and none can have two.
    if len(values) == len(raws) and sizes.min() > 4:
        return values, np.ones(len(raws), np.int64), None
    counts = {raw: len(getattr(_parse_feature(raw), kind).value) for raw in set(raws)}
    return values, np.fromiter(map(counts.__getitem__, raws), np.int64, len(raws)), absent
