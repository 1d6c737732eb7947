"""A table as a Hugging Face dataset. Importing this imports `datasets`."""

import os
from collections.abc import Mapping

import datasets
import msgspec
import pyarrow as pa

from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.types import TEXT, Enum, List, Ragged, Record, Tensor, Type, arrow_type


def to_huggingface(table: pa.Table, kinds: Mapping[str, Type]) -> datasets.Dataset:
    """Convert a table. Tensors become nested lists and enums text, as `datasets` knows neither."""
    columns = {
        name: pa.chunked_array(
            [conform(chunk, kind, "lists") for chunk in table[name].chunks], arrow_type(kind, "lists")
        )
        for name, kind in zip(kinds, map(_without_enums, kinds.values()), strict=True)
    }
    # Without a fingerprint it would hash every row.
    return datasets.Dataset(pa.table(columns), fingerprint=os.urandom(8).hex())


def _without_enums(kind: Type) -> Type:
    if isinstance(kind, Record):
        return Record.of({name: _without_enums(field) for name, field in kind.fields})
    if isinstance(kind, Tensor | List | Ragged):
        return msgspec.structs.replace(kind, element=_without_enums(kind.element))
    return TEXT if isinstance(kind, Enum) else kind
