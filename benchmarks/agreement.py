"""Tell whether tools wrote the same values, however each nests and batches them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash


def digests(folder: Path) -> dict[str, str]:
    """A digest of the values under each leaf of the columns, over all files in name order."""
    hashes: defaultdict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for path in sorted([*folder.rglob("*.arrow"), *folder.rglob("*.parquet")]):
        for batch in _batches(path):
            for name in set(batch.schema.names) - {"_source"}:
                for leaf, values in _leaves(name, batch[name]):
                    hashes[leaf].update(_content(values))
    return {leaf: digest.hexdigest() for leaf, digest in hashes.items()}


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix == ".parquet":
        yield from pq.ParquetFile(path).iter_batches(1024)
        return
    with pa.memory_map(str(path)) as file:
        file.seek(8 if file.read(6) == b"ARROW1" else 0)  # An IPC file is a stream between two markers.
        yield from pa.ipc.open_stream(file)


def _leaves(path: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(path, array.storage)
    elif isinstance(array, pa.StructArray):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(f"{path}/{field.name}", child)
    elif pa.types.is_nested(array.type):
        yield from _leaves(path, array.flatten())
    else:
        yield path, array


def _content(values: pa.Array) -> bytes:
    if pa.types.is_primitive(values.type):
        return values.to_numpy(zero_copy_only=False).tobytes()
    return b"".join(text + b"\0" for text in values.cast(pa.large_binary()).to_pylist())
