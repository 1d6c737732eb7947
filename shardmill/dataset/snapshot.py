"""A dataset as one commit left it."""

import contextlib
import errno
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.dataset.cache import Cache
from shardmill.dataset.offsets import check_offsets, has_offsets
from shardmill.storage import records
from shardmill.storage.columns.types import SOURCE_COLUMN, Type, part_schema
from shardmill.storage.dataset.commit import finish_commits
from shardmill.storage.dataset.constants import read_constants
from shardmill.storage.dataset.manifest import (
    Catalog,
    Manifest,
    Part,
    find_manifest,
    load_catalog,
    load_manifest,
)
from shardmill.storage.errors import StorageError
from shardmill.storage.stores import Store, open_store


class Snapshot:
    """One commit of a dataset: its schema, its parts and its constants.

    It keeps its rows through a later append. After any other commit, it has them or says that it has not.
    A part's name is never used twice, so a part that can still be opened holds the rows that it held.
    """

    def __init__(self, location: str, cache: Cache | None = None) -> None:
        self.location, self.cache = location, cache
        # A killed writer's commit may be decided but unfinished. The next writer will count its rows in.
        with contextlib.suppress(OSError, StorageError):  # This reader may not be allowed to write.
            finish_commits(self.store)
        manifest = load_manifest(self.store)
        self.schema, self.encoding = manifest.schema, manifest.encoding
        self.rows, self.nbytes, self.part_count = manifest.rows, manifest.nbytes, len(manifest.parts)
        self.fills = manifest.fills
        self._catalog_key = manifest.catalog
        self.identity = self._identify(manifest)

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    def _identify(self, manifest: Manifest) -> str:
        return records.digest(self.location, manifest.schema, manifest.parts[: self.part_count])

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.location)

    @functools.cached_property
    def kinds(self) -> dict[str, Type]:
        return dict(self.schema.fields)

    @functools.cached_property
    def arrow_schema(self) -> pa.Schema:
        return part_schema(self.schema, self.encoding.tensors)

    @functools.cached_property
    def with_offsets(self) -> set[str]:
        return {field.name for field in self.arrow_schema if has_offsets(field.type)}

    def check_offsets(self, batch: pa.RecordBatch) -> None:
        for name in self.with_offsets.intersection(batch.schema.names):
            check_offsets(batch[name])

    def held(self, columns: Iterable[str]) -> list[str]:
        """Return those of the columns that it has, or if none, `_source`, which is read to count the rows."""
        return [name for name in columns if name in self.kinds or name == SOURCE_COLUMN] or [SOURCE_COLUMN]

    @functools.cached_property
    def catalog(self) -> Catalog:
        if self.cache is None:
            return self._load_catalog()
        key = self.identity, self._catalog_key
        stored = self.cache.get(key, lambda: msgspec.json.encode(self._load_catalog()))
        return msgspec.json.decode(memoryview(stored), type=Catalog)

    def _load_catalog(self) -> Catalog:
        with self.reading(self._catalog_key):
            if catalog := records.find(self.store, self._catalog_key, Catalog):
                return catalog
            newest = find_manifest(self.store)
            if newest is None or self._identify(newest) != self.identity:
                raise FileNotFoundError
            catalog = load_catalog(self.store, newest)
        ends = itertools.accumulate(part.file.rows for part in catalog.parts)
        kept = [part for part, end in zip(catalog.parts, ends, strict=True) if end <= self.rows]
        return msgspec.structs.replace(catalog, parts=kept)

    @functools.cached_property
    def _parts_by_source(self) -> dict[str, list[Part]]:
        parts: dict[str, list[Part]] = {}
        for part in self.catalog.parts:
            for span in part.spans:
                parts.setdefault(span.source, []).append(part)
        return parts

    def constants(self, source: str) -> Iterator[tuple[str, pa.Array]]:
        """Yield the name of each of a source's constants, and its value as an array of one row."""
        for file in filter(None, (part.constants for part in self._parts_by_source[source])):
            with self.reading(file.path):
                for _, name, value in read_constants(self.store, file, {source}):
                    yield name, value

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator[None]:
        """Explain a failure to read one of the dataset's files."""
        try:
            yield
        except (OSError, EOFError, LookupError, ValueError, pa.ArrowException) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.ENOENT):
                raise
            newest = find_manifest(self.store)
            if newest is None or self._identify(newest) != self.identity:
                raise StorageError(
                    f"{self.location} has changed since it was opened: open it again"
                ) from None
            fault = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({error})"
            raise StorageError(f"{self.location}/{key} {fault}: restore it, or convert again") from None


def without_caches(holder: object) -> dict[str, Any]:
    """Return an object's attributes without its cached properties, to send to another process."""
    return {
        name: value
        for name, value in vars(holder).items()
        if not isinstance(getattr(type(holder), name, None), functools.cached_property)
    }
