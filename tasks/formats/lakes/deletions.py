"""Read the records of which rows of a table's data file are deleted."""

import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec
import numpy as np
import pyarrow.parquet as pq

from shardmill.storage.columns.arrays import Integers, unwrap
from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.tables.columnar import arrow_source

_VECTOR_MAGIC = b"\xd1\xd3\x39\x64"
_DAMAGED = "its deletion vector is damaged: restore the table from a copy"


class Deletions(msgspec.Struct, frozen=True, array_like=True, order=True):
    """Where some of the deleted rows of one data file are recorded."""

    kind: Literal["delta vector", "iceberg vector", "iceberg positions"]
    path: str = ""  # Of the file that holds them, unless they are `inline`.
    offset: int = 0
    inline: bytes = b""
    target: str = ""  # What that file calls the data file, if it serves several.


def deleted_rows(records: Iterable[Deletions], open_file: Callable[[str], Blob]) -> Integers:
    """The positions that any of the records delete, sorted and each once."""
    found = [np.empty(0, np.int64)]
    for record in records:
        if record.inline:
            found.append(_bitmap_positions(record.inline))
            continue
        with open_file(record.path) as blob:
            found += _READERS[record.kind](blob, record)
    return np.unique(np.concatenate(found)) if len(found) > 1 else found[0]


def _delta_vector(blob: Blob, record: Deletions) -> list[Integers]:
    try:
        (size,) = struct.unpack(">I", blob.read(record.offset, 4))
        data = blob.read(record.offset + 4, min(size, blob.size) + 4)
    except EOFError:
        raise InputError(_DAMAGED) from None
    if struct.pack(">I", zlib.crc32(data[:-4])) != data[-4:]:
        raise InputError(_DAMAGED)
    return [_bitmap_positions(data[:-4])]


def _bitmap_positions(data: bytes) -> Integers:
    with needs("reading deletion vectors", "delta"):
        from pyroaring import BitMap64
    if not data.startswith(_VECTOR_MAGIC):
        raise InputError(_DAMAGED)
    return np.asarray(BitMap64.deserialize(data[4:]).to_array(), np.int64)


def _iceberg_vector(blob: Blob, record: Deletions) -> list[Integers]:
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    vectors = deletion_vectors_from_puffin_file(PuffinFile(blob.read(0, blob.size)))
    return [one.to_vector().to_numpy() for one in vectors if one.referenced_data_file == record.target]


def _iceberg_positions(blob: Blob, record: Deletions) -> list[Integers]:
    found = []
    with arrow_source(blob) as source:
        file = pq.ParquetFile(source, read_dictionary=["file_path"])
        for batch in file.iter_batches(columns=["file_path", "pos"], use_threads=False):
            paths = batch["file_path"]
            is_target = np.array([path == record.target for path in paths.dictionary.to_pylist()])
            found.append(unwrap(batch["pos"], np.int64)[is_target[paths.indices.to_numpy()]])
    return found


_READERS = {
    "delta vector": _delta_vector,
    "iceberg vector": _iceberg_vector,
    "iceberg positions": _iceberg_positions,
}
