"""A table as a Hugging Face dataset. Importing this imports `datasets`."""

import os
from collections.abc import Mapping

import datasets
import pyarrow as pa

from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.types import (
    Type,
    arrow_type,
    without_enums,
)


def to_huggingface(table: pa.Table, kinds: Mapping[str, Type]) -> datasets.Dataset:
    """Convert a table. Tensors become nested lists and enums text, as `datasets` knows neither."""
    columns = {
        name: pa.chunked_array(
            [conform(chunk, kind, "lists") for chunk in table[name].chunks], arrow_type(kind, "lists")
        )
        for name, kind in zip(kinds, map(without_enums, kinds.values()), strict=True)
    }
    # Without a fingerprint it would hash every row.
    return datasets.Dataset(pa.table(columns), fingerprint=os.urandom(8).hex())
