"""Parquet settings that suit tensors."""

import base64
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq


def open_writer(sink: pa.NativeFile, schema: pa.Schema, compression: str) -> pq.ParquetWriter:
    """Dictionaries and statistics help plain columns, but only cost time on the elements of arrays."""
    leaves = [leaf for field in schema for leaf in _leaves(field.name, field.type)]
    plain = [path for path, _ in leaves if ".list.element" not in path]
    # An enum that is written with no dictionary loses the order of its names.
    enums = [path for path, arrow in leaves if pa.types.is_dictionary(arrow)]
    # Floats compress better byte by byte. DuckDB cannot read that for float16.
    floats = {path for path, arrow in leaves if arrow in (pa.float32(), pa.float64())} - set(plain)
    return pq.ParquetWriter(
        sink,
        schema,
        compression=compression,
        use_dictionary=plain + enums,
        write_statistics=plain,
        use_byte_stream_split=sorted(floats) if compression != "none" else False,
    )


def _leaves(path: str, arrow: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    if isinstance(arrow, pa.BaseExtensionType):
        yield from _leaves(path, arrow.storage_type)
    elif pa.types.is_struct(arrow):
        for field in arrow:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif arrow.num_fields == 1:
        yield from _leaves(f"{path}.list.element", arrow.field(0).type)
    else:
        yield path, arrow


def read_row_groups(
    file: pa.NativeFile, numbers: Iterable[int], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    reader = pq.ParquetFile(file)
    for number in numbers:
        table = reader.read_row_group(number, columns, use_threads=False)
        batches = (table if columns is None else table.select(columns)).to_batches()
        yield batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def describe_row_groups(file: pa.NativeFile) -> tuple[pa.Schema, list[int]]:
    """The schema as it was written, which reading alters in small ways, and each row group's rows."""
    metadata = pq.read_metadata(file)
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"])))
    return schema, [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
