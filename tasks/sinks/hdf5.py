"""Export to HDF5: a file for each shard, with a dataset for each column and the rows along axis 0."""

from collections.abc import Iterator
from typing import Any, Literal

import h5py
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.decode import object_array, to_numpy
from shardmill.storage.columns.types import (
    BYTES,
    LONG_DOUBLE,
    Enum,
    List,
    Ragged,
    Record,
    Scalar,
    Schema,
    Tensor,
    Type,
    arrow_schema,
    innermost,
    is_number,
    is_text,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.errors import UsageError
from shardmill.tasks.layout.conventions.exported import FORM, MARK, NULLS, ZONE
from shardmill.tasks.sinks.export.columns import numpy_type
from shardmill.tasks.sinks.export.files import BatchSink
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.target import SinkSettings

_CHUNK_BYTES = 256 << 10
_FLOATS = (scalar(pa.float32()), scalar(pa.float64()))


class Hdf5Settings(SinkSettings, frozen=True):
    compression: Literal["none", "gzip", "lzf"] = "none"


class Hdf5Sink(BatchSink):
    extension = ".h5"
    settings_type = Hdf5Settings

    def stored_type(self, kind: Type) -> Type | None:
        match kind:
            case Scalar() | Enum():
                return numpy_type(kind)
            case List(element) | Ragged(element):  # HDF5's arrays of varying length hold only numbers well.
                return kind if isinstance(element, Scalar) and _is_numeric(element.arrow) else None
            case Tensor(element) if not isinstance(element, Scalar | Enum) and element != LONG_DOUBLE:
                return None
        return super().stored_type(kind)

    def check_columns(self, schema: Schema, mode: str) -> None:
        names = [name for name, kind, _ in _entries(_no_rows(schema), schema) if not _is_group(kind)]
        groups = {name.rsplit("/", up)[0] for name in names for up in range(1, name.count("/") + 1)}
        taken = groups | {name + NULLS for name in (*names, *groups)}
        for name in names:
            if {"", "."} & set(name.split("/")) or "\0" in name or name in taken:
                raise UsageError(f"an HDF5 dataset cannot be named {name!r} here: rename that column")
            taken.add(name)

    def write_file(self, path: str, batches: Iterator[pa.RecordBatch], shard: ExportShard) -> None:
        compression = None if self.settings.compression == "none" else self.settings.compression
        with h5py.File(path, "w", track_order=True, locking=False, rdcc_nbytes=0) as file:
            file.attrs[MARK] = 1
            writer = _Writer(file, compression)
            for batch in batches:
                writer.append(batch, shard.schema)
            if not writer.rows:
                writer.append(_no_rows(shard.schema), shard.schema)
            for name, kind, _ in _entries(_no_rows(shard.schema), shard.schema):
                file[name].attrs.update(_marks(kind))


def _marks(kind: Type) -> dict[str, str]:
    """Return the attributes that tell what HDF5's own types leave out of a column's."""
    if isinstance(kind, Ragged):
        return {FORM: "ragged"}
    if isinstance(element := innermost(kind), Scalar):
        if element in (BYTES, scalar(pa.binary())):
            return {FORM: "bytes"}
        if zone := getattr(element.arrow, "tz", None):
            return {ZONE: zone}
    return {}


def _is_numeric(arrow: pa.DataType) -> bool:
    return is_number(arrow) or pa.types.is_boolean(arrow)


def _no_rows(schema: Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in arrow_schema(schema)], schema.names)


def _is_group(kind: Type) -> bool:
    """Whether a column is stored as a group of its fields. Complex numbers and long doubles are not."""
    if not isinstance(kind, Record) or kind == LONG_DOUBLE:
        return isinstance(kind, Ragged)
    part = kind.fields[0][1]
    return not (kind.is_complex and isinstance(part, Scalar | Tensor) and innermost(part) in _FLOATS)


def _walk(name: str, kind: Type, column: pa.Array) -> Iterator[tuple[str, Type, pa.Array]]:
    """Yield a column and, if it is a group, all that is within it."""
    yield name, kind, column
    if isinstance(kind, Ragged):
        kind = Record.of({"data": List(kind.element), "shape": List(scalar(pa.int64()))})
    if isinstance(kind, Record) and _is_group(kind):
        for (field, field_kind), child in zip(kind.fields, column.flatten(), strict=True):
            yield from _walk(f"{name}/{field}", field_kind, child)


def _entries(batch: pa.RecordBatch, schema: Schema) -> Iterator[tuple[str, Type, pa.Array]]:
    """Yield the path, type and values of each group and dataset that a batch has."""
    for (name, kind), column in zip(schema.fields, batch.columns, strict=True):
        yield from _walk(name, kind, column)


class _Writer:
    """Appends batches to the datasets of one file."""

    def __init__(self, file: h5py.File, compression: str | None) -> None:
        self._file, self._compression = file, compression
        self._datasets: dict[str, h5py.Dataset] = {}
        self.rows = 0

    def append(self, batch: pa.RecordBatch, schema: Schema) -> None:
        for name, kind, column in _entries(batch, schema):
            if _is_group(kind):
                absent = arrays.missing(column)
            else:
                values, absent = _values(name, kind, column)
                self._put(name, values)
            if absent is not None and absent.any():
                self._put(name + NULLS, absent)
        self.rows += len(batch)
        for dataset in self._datasets.values():
            if len(dataset) < self.rows:
                dataset.resize(self.rows, axis=0)

    def _put(self, name: str, values: NDArray[Any]) -> None:
        if name not in self._datasets:
            shape, row_bytes = values.shape[1:], values.itemsize * int(np.prod(values.shape[1:]))
            rows = max(1, min(len(values), _CHUNK_BYTES // row_bytes))
            self._datasets[name] = self._file.create_dataset(
                name,
                (0, *shape),
                values.dtype,
                maxshape=(None, *shape),
                chunks=(rows, *shape),
                compression=self._compression,
            )
        dataset = self._datasets[name]
        dataset.resize(self.rows + len(values), axis=0)
        try:
            # Indexing would take rows of equal length for one array of a higher rank.
            dataset.write_direct(np.ascontiguousarray(values), dest_sel=np.s_[self.rows :])
        except ValueError as error:
            raise UsageError(f"HDF5 cannot hold a value of {name!r} ({error}): --exclude it") from None


def _values(name: str, kind: Type, column: pa.Array) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """Return a column as h5py takes it, with zeros or empty values for nulls, and which those are."""
    values, element = to_numpy(column, kind), innermost(kind)
    assert isinstance(values, np.ndarray)
    if values.dtype.kind in "mM":
        return values.view(h5py.opaque_dtype(values.dtype)), None
    if values.dtype != object:
        return np.ma.filled(values, 0), np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    assert isinstance(element, Scalar)
    cells = list(values.flat)
    absent = np.array([cell is None for cell in cells], bool).reshape(values.shape)
    if is_text(element.arrow):
        dtype, cells = h5py.string_dtype(), [cell or "" for cell in cells]
    elif is_text_or_bytes(element.arrow):
        dtype, cells = h5py.vlen_dtype(np.uint8), [np.frombuffer(cell or b"", np.uint8) for cell in cells]
    elif any(map(np.ma.is_masked, cells)):
        raise UsageError(f"HDF5 cannot hold the nulls within the lists of {name!r}: --exclude it")
    else:
        number = element.arrow.to_pandas_dtype()
        dtype, cells = (
            h5py.vlen_dtype(number),
            [np.array(() if cell is None else cell, number) for cell in cells],
        )
    return object_array(cells).astype(dtype).reshape(values.shape), absent
