"""The records of a committed dataset: a small manifest, and a catalog that is read on demand."""

import re
from typing import Annotated, Literal, TypeAlias

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.types import Record, TensorEncoding
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import BOOKKEEPING, FORMAT_VERSION
from shardmill.storage.records import MANIFESTS as MANIFESTS
from shardmill.storage.stores import Store

DATA = "data"
CATALOGS = f"{BOOKKEEPING}/catalogs"
CONSTANTS = f"{BOOKKEEPING}/constants"

# A dataset from elsewhere must not be able to have any other file read, moved or deleted.
Key: TypeAlias = Annotated[
    str, msgspec.Meta(pattern=rf"\A(({DATA}/part-|{BOOKKEEPING}/)(?!.*\.\.)[\w./-]+)?\Z")
]


class Encoding(msgspec.Struct, frozen=True):
    format: Literal["arrow", "parquet"]
    compression: str
    tensors: TensorEncoding


class PartFile(msgspec.Struct, frozen=True):
    path: Key  # Relative to the dataset.
    rows: int
    nbytes: int
    checksum: str  # XXH3-128 of the file, in hexadecimal.


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The rows of a part that came from one source. There may be none."""

    file: str
    source: str
    rows: int


class Bounds(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The least and greatest value of a scalar column in one part. Times are counts of their unit."""

    least: int | float
    greatest: int | float
    has_missing: bool  # Some rows are null or NaN.


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is known of one part. If it has no rows, its file need not exist."""

    file: PartFile
    batch_rows: list[int]  # Of each record batch or row group.
    spans: list[Span]
    constants: PartFile | None
    is_interleaved: bool = False  # The spans do not give the order of the rows: only `_source` does.
    has_gaps: bool = False  # A filter dropped rows, and the constants file says where.
    bounds: dict[str, Bounds] = {}

    @property
    def files(self) -> list[PartFile]:
        return [self.file, self.constants] if self.constants else [self.file]

    @property
    def is_reordered(self) -> bool:
        """Whether it may hold rows of any input, as after a shuffle. Its spans then count no rows."""
        return self.is_interleaved and not any(span.rows for span in self.spans)


class Skipped(msgspec.Struct, frozen=True):
    file: InputFile
    cause: str


class Origin(msgspec.Struct, frozen=True):
    """How the files were read. Storage keeps these records for the jobs without looking inside."""

    options: dict[str, object]
    layout: dict[str, object]


class Catalog(msgspec.Struct, frozen=True):
    origin: Origin | None  # None if the rows were not all read from files in one way.
    files: list[InputFile]
    skipped: list[Skipped]
    parts: list[Part]
    shard_size: int | None = None  # If the user chose one. Files that join are packed to it too.

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(span.source for part in self.parts for span in part.spans))

    @property
    def is_reordered(self) -> bool:
        return any(part.is_reordered for part in self.parts)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    generation: int  # Counts commits, from 1.
    job: str
    change: str  # A digest of what the commit was asked to do, by which a run knows its own.
    schema: Record
    encoding: Encoding
    parts: list[PartFile]  # In row order.
    catalog: Key
    fills: dict[str, int] = {}  # The value that stands for a missing one, in integer columns that have one.
    run: str = ""
    earlier_changes: list[str] = []  # Of the commits just before this one, the latest first.

    def change_at(self, generation: int) -> str | None:
        """Return the `change` of this commit or an earlier one, or None if it is no longer known."""
        changes, age = [self.change, *self.earlier_changes], self.generation - generation
        return changes[age] if 0 <= age < len(changes) else None

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def generation_key(folder: str, generation: int) -> str:
    return f"{folder}/{generation:08}.json"


def generations(store: Store, folder: str) -> list[int]:
    return [int(name[:8]) for name in store.names(folder) if re.fullmatch(r"[0-9]{8}\.json", name)]


def newest_generation(store: Store, folder: str = MANIFESTS) -> int:
    return max(generations(store, folder), default=0)


def find_manifest(store: Store) -> Manifest | None:
    generation = newest_generation(store)
    while generation:
        try:
            return records.load(store, generation_key(MANIFESTS, generation), Manifest)
        except FileNotFoundError:  # A commit may replace it between the listing and the read.
            if generation == (generation := newest_generation(store)):
                raise
    return None


def load_manifest(store: Store) -> Manifest:
    if manifest := find_manifest(store):
        return manifest
    if any(store.walk(BOOKKEEPING)):
        raise UsageError(f"{store.location} holds an unfinished job and no dataset yet: run that job again")
    raise UsageError(
        f"there is no dataset at {store.location}: name the output folder of a finished job. "
        "For files that are not yet converted, use `shardmill inspect` or shardmill.read"
    )


def load_catalog(store: Store, manifest: Manifest) -> Catalog:
    return records.load(store, manifest.catalog, Catalog)
