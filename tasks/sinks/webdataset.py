"""Export to WebDataset: a tar for each shard, in which a row is a run of members that share a key."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.storage.columns.types import (
    LONG_DOUBLE,
    NULL,
    Enum,
    List,
    Ragged,
    Record,
    Scalar,
    Schema,
    Tensor,
    Type,
    innermost,
    is_number,
    is_text,
    is_text_or_bytes,
)
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.sinks.export.columns import numpy_type
from shardmill.tasks.sinks.export.files import RowSink
from shardmill.tasks.sinks.export.shard import ExportShard

KEY = "__key__"
# Bytes under such a name are taken for an encoded file, and keep it as their extension.
_MEDIA = tuple(extension for kind in ("image", "audio", "video") for extension in FORMATS[kind].extensions)


class WebDatasetSink(RowSink):
    extension = ".tar"

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Scalar | Enum):
            return numpy_type(kind)
        if isinstance(kind, Tensor | List | Ragged) and not _fits_member(kind):
            return None
        return super().stored_type(kind)

    def check_columns(self, schema: Schema, mode: str) -> None:
        taken: set[str] = set()
        for name in (leaf for field in schema.fields for leaf in _leaf_names(*field)):
            stem = re.sub(r"\.(npy|txt|json|bin)$", "", name.replace("/", ".").lower())
            if stem in taken or "\0" in name or not name:  # WebDataset's readers ignore case.
                raise UsageError(f"the column {name!r} cannot have a tar member of its own: rename it")
            taken.add(stem)

    def write_file(self, path: str, rows: Iterator[dict[str, Any]], shard: ExportShard) -> None:
        previous = None
        with tarfile.open(path, "w") as archive:
            for number, row in enumerate(rows):
                key = str(row.pop(KEY)) if KEY in row else f"{shard.id}_{number:08}"
                if key == previous or not re.fullmatch(r"([^/\0]+/)*[^./\0]+", key) or "../" in key:
                    raise UsageError(f"{key!r} repeats or cannot be a key: --exclude {KEY} to have new keys")
                previous = key
                for extension, data in _members("", row):
                    member = tarfile.TarInfo(key + extension)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
                archive.members.clear()  # type: ignore[attr-defined]


def _fits_member(kind: Tensor | List | Ragged) -> bool:
    """Whether an array can be an npy file, a JSON file, or one of those for each of its fields."""
    element = innermost(kind)
    if isinstance(element, Record) and element != LONG_DOUBLE:
        return kind.element == element and all(_fits_member(List(field)) for _, field in element.fields)
    if isinstance(element, Enum) or element == NULL:
        return True
    if isinstance(element, Scalar) and (is_text(element.arrow) or is_number(element.arrow)):
        return True
    if isinstance(element, Scalar) and (is_text_or_bytes(element.arrow) or numpy_type(element) != element):
        return False
    return kind.element == element


def _leaf_names(name: str, kind: Type) -> Iterator[str]:
    record = innermost(kind)
    if isinstance(record, Record) and not record.is_complex and record != LONG_DOUBLE:
        for field, field_kind in record.fields:
            yield from _leaf_names(f"{name}.{field}", field_kind)
    else:
        yield name


def _members(name: str, value: Any) -> Iterator[tuple[str, bytes]]:
    """Yield the extension and the contents of each member that a value needs. A null needs none."""
    if isinstance(value, dict):
        for field, item in value.items():
            yield from _members(f"{name}.{field.replace('/', '.')}", item)
    elif isinstance(value, str):
        yield _ending(name, ".txt"), value.encode()
    elif isinstance(value, bytes):
        yield name if name.lower().endswith(_MEDIA) else _ending(name, ".bin"), value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield _ending(name, ".json"), json.dumps(value, default=lambda array: array.tolist()).encode()
    elif np.ma.is_masked(value):
        raise UsageError(f"an npy file cannot hold the nulls within the arrays of {name[1:]!r}: --exclude it")
    elif value is not None:
        np.save(file := io.BytesIO(), np.asarray(value), allow_pickle=False)
        yield _ending(name, ".npy"), file.getvalue()


def _ending(name: str, extension: str) -> str:
    return name.removesuffix(extension) + extension
