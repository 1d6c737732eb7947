"""Lance tables, through pylance. An input is a fragment, and a split is a range of its live rows."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch, in_slices
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import digest
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.base import (
    SENTENCE,
    client_failure,
    client_options,
    read_failure,
    table_name,
    vanished,
    with_empty_input,
)
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.readers.base import BATCH_BYTES, Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

_SAMPLE_ROWS = 4
_MOST_ROWS = 1 << 16  # In a batch.
_BATCHES_IN_A_SCAN = 4  # The client's memory grows with a scan's length, whatever its buffer's size.


class LanceSettings(Settings, frozen=True):
    version: str = ""  # A number or a tag.


class _Pin(msgspec.Struct, frozen=True, array_like=True):
    version: int
    committed: str  # When. A table that is made again repeats its numbers.
    fragment: int | None = None  # None in an empty table.
    rows: int = 0


class _Rows(msgspec.Struct, array_like=True):
    """A range of a fragment's live rows, and how many to read at once."""

    start: int
    count: int
    step: int


class LanceReader(ListingReader):
    sentence = SENTENCE
    settings_type = LanceSettings
    settings: LanceSettings

    def list_inputs(self, request: ListingRequest) -> list[ListedInput]:
        return with_empty_input(request, list(_fragments(request.address, self.settings.version)))

    def outline(self, file: InputFile) -> Outline:
        pin = msgspec.msgpack.decode(file.pin, type=_Pin)
        rows = _Rows(0, min(pin.rows, _SAMPLE_ROWS), _SAMPLE_ROWS)
        sample = list(_scan(file.address, pin, rows, None))[-1]
        nbytes = max(file.size, sample.nbytes * pin.rows // max(1, len(sample)))
        return Outline(schema_of(adopt(sample)), nbytes, pin.rows)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        total, nbytes = outline.rows or 0, max(1, outline.nbytes)
        pieces = max(1, min(total, round(nbytes / size)))
        step = max(1, min(_MOST_ROWS, BATCH_BYTES * total // nbytes))
        edges = [total * piece // pieces for piece in range(pieces + 1)]
        return [
            Split.of(nbytes // pieces, stop - start, msgspec.msgpack.encode(_Rows(start, stop - start, step)))
            for start, stop in itertools.pairwise(edges)
        ]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        pin, rows = msgspec.msgpack.decode(file.pin, type=_Pin), msgspec.msgpack.decode(detail, type=_Rows)
        is_narrowed = reading.columns is None and (self.options.include or self.options.exclude)
        columns = frozenset(reading.schema.names) if is_narrowed else reading.columns
        for batch in _scan(file.address, pin, rows, columns) if rows.count else ():
            yield from map(adopt, in_slices(batch, BATCH_BYTES))


def open_table(address: str, version: int | str | None) -> Any:
    """Open a Lance table at a version or a tag, or at its newest version."""
    with needs("reading Lance tables", "lance"):
        import lance
    return lance.dataset(address, version, storage_options=client_options(address))


@isolated
def _fragments(address: str, version: str) -> Iterator[ListedInput]:
    try:
        table = open_table(address, int(version) if version.isdecimal() else version or None)
    except (ValueError, OSError) as error:
        which = f"version {version}" if version else "the newest version"
        raise client_failure(
            error, address, UsageError, f"pylance cannot open {which} of {address}"
        ) from None
    name, version_read = table_name(address), (table.version, _committed(table))
    columns = [
        (_ids(field), field.name(), str(field.to_arrow().type)) for field in table.lance_schema.fields()
    ]
    fragments = table.get_fragments()
    for fragment in fragments:
        stored = fragment.metadata.to_json()
        ids = {field for file in stored["files"] for field in file["fields"]}
        paths = [(file["path"], file["fields"]) for file in stored["files"]]
        # A column that was added with no data is null here, so it does not change these rows.
        own = [column[1:] for column in columns if ids.intersection(column[0])]
        stamp = digest(paths, repr(stored["deletion_file"]), repr(stored.get("overlays") or ""), own)
        pin = msgspec.msgpack.encode(_Pin(*version_read, fragment.fragment_id, fragment.count_rows()))
        size = sum(file["file_size_bytes"] or 0 for file in stored["files"])
        yield ListedInput(f"{name}/fragment-{fragment.fragment_id}", stamp, pin, size)
    if not fragments:
        yield ListedInput(name, digest(columns), msgspec.msgpack.encode(_Pin(*version_read)))


def _ids(field: Any) -> list[int]:
    return [field.id(), *(inner for child in field.children() for inner in _ids(child))]


def _committed(table: Any) -> str:
    return str(table.get_version()["timestamp"].timestamp())


@functools.lru_cache(maxsize=2)
def _pinned(address: str, version: int, committed: str, process: int) -> Any:
    """Open a version, or raise `SnapshotLost`. `process` keeps a fork from using its parent's table."""
    try:
        if _committed(table := open_table(address, version)) == committed:
            return table
    except (ValueError, OSError) as error:
        if not re.search("not ?found", str(error), re.IGNORECASE):
            raise client_failure(error, address, StorageError, f"pylance cannot open {address}") from None
    raise vanished(address, f"version {version}")


@isolated
def _scan(address: str, pin: _Pin, rows: _Rows, columns: frozenset[str] | None) -> Iterator[pa.RecordBatch]:
    """Read a range of a fragment. A range with no rows gives one empty batch."""
    table = _pinned(address, pin.version, pin.committed, os.getpid())
    if not rows.count:
        yield empty_batch(table.scanner(blob_handling="all_binary").projected_schema)
        return
    names = table.schema.names
    kept = [name for name in names if columns is None or name in columns] or names[:1]
    stop, window = rows.start + rows.count, rows.step * _BATCHES_IN_A_SCAN
    try:
        fragment = table.get_fragment(pin.fragment)
        for start in range(rows.start, stop, window):
            yield from fragment.to_batches(
                columns=None if kept == names else kept,
                offset=start,
                limit=min(window, stop - start),
                batch_size=rows.step,
                batch_readahead=2,
                blob_handling="all_binary",
            )
    except (ValueError, OSError) as error:
        _pinned.__wrapped__(address, pin.version, pin.committed, 0)  # A lost version explains any error.
        raise read_failure(error, address) from None
