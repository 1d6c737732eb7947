"""Decode the pictures that Hugging Face's `datasets` stores in Parquet, each as the bytes of a file."""

import json

import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.media.array_columns import array_column
from shardmill.tasks.formats.media.image import decode_image
from shardmill.tasks.formats.media.image.pixels import ImageSettings


def picture_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that a file's metadata declares as Image features."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return [
            name for name, kind in features.items() if isinstance(kind, dict) and kind.get("_type") == "Image"
        ]
    except (LookupError, ValueError, TypeError, AttributeError):
        raise InputError("its metadata declares no pictures: leave out decode=true") from None


def decode_pictures(column: pa.Array, max_expansion: int, reference: bool) -> pa.Array:
    """Turn a column of an Image feature into one of pixels."""
    files = column.flatten()[column.type.get_field_index("bytes")].to_pylist()
    if files.count(None) > column.null_count:
        raise InputError("it has only the paths of its pictures: save it again with the pictures embedded")
    settings = ImageSettings(max_expansion=max_expansion)
    return array_column(
        [None if file is None else decode_image(file, settings, False, reference) for file in files], False
    )
