"""What the sinks for the Hugging Face Hub share: Parquet files in the types of the `datasets` library."""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import binaries
from shardmill.storage.dataset.parquet import open_writer
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.sinks.export.shard import Staging

# The Hub's client leaves `.cache/huggingface` out of an upload.
STATE_FOLDER = ".cache/huggingface/shardmill"
ENCODED_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])  # Of an Image or an Audio feature.


@contextlib.contextmanager
def parquet_file(
    staging: Staging, name: str, schema: pa.Schema, media: Mapping[str, str]
) -> Iterator[pq.ParquetWriter]:
    """Stage a Parquet file. `media` names the feature, Image or Audio, of each column of encoded files."""
    features = {column: {"_type": feature} for column, feature in media.items()}
    if features:  # `datasets` tells the others from their Arrow types.
        schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    with (
        staging.path(name) as path,
        pa.OSFile(path, "w") as file,
        open_writer(file, schema, "zstd") as writer,
    ):
        yield writer


def encoded_files(files: Sequence[bytes | None]) -> pa.Array:
    """Make a column of type `ENCODED_FILE`."""
    absent = np.array([file is None for file in files], bool)
    data = binaries([file or b"" for file in files]).cast(pa.binary())
    return arrays.record({"bytes": data, "path": pa.nulls(len(files), pa.string())}, len(files), absent)


def png(pixels: NDArray[Any]) -> bytes:
    """Encode grey, RGB or RGBA pixels exactly."""
    with needs("Exporting pictures", "image"):
        from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
