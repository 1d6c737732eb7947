"""Read a committed dataset."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.constants import read_constants
from shardmill.storage.decode import map_values, to_numpy
from shardmill.storage.manifest import Catalog, load_catalog, load_manifest
from shardmill.storage.parts import read_batches
from shardmill.storage.stores import absolute, open_store
from shardmill.storage.types import part_schema
from shardmill.tasks.spec import Location


class Dataset:
    def __init__(self, location: Location) -> None:
        self._store = open_store(absolute(location))
        self._manifest = load_manifest(self._store)

    @functools.cached_property
    def _catalog(self) -> Catalog:
        return load_catalog(self._store, self._manifest)

    def __len__(self) -> int:
        return self._manifest.rows

    @property
    def schema(self) -> pa.Schema:
        return part_schema(self._manifest.schema, self._manifest.encoding.tensors)

    @property
    def sources(self) -> list[str]:
        return self._catalog.sources

    def constants(self, source: str) -> dict[str, Any]:
        files = (part.constants for part in self._catalog.parts if part.constants)
        found = (constant for file in files for constant in read_constants(self._store, file, {source}))
        return {name: map_values(to_numpy(value), lambda rows: rows[0]) for _, name, value in found}

    def to_arrow(self) -> pa.Table:
        batches = [
            batch.cast(self.schema)
            for part in self._catalog.parts
            if part.file.rows
            for batch in read_batches(self._store, part.file.path, range(len(part.batch_rows)))
        ]
        return pa.Table.from_batches(batches, self.schema)

    def __getitem__(self, key: Any) -> Any:
        table, kinds = self.to_arrow(), dict(self._manifest.schema.fields)
        if isinstance(key, str):
            return to_numpy(table[key], kinds.get(key))
        index = key if isinstance(key, int | slice) else np.asarray(key)
        columns = {name: to_numpy(table[name], kinds.get(name)) for name in table.column_names}
        return map_values(columns, lambda rows: rows[index])


def open(location: Location) -> Dataset:
    """Open the dataset in a folder or at a URL."""
    return Dataset(location)
