"""Export to a Lance table. Each shard becomes a fragment, and Lance holds nearly every type as it is."""

import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import (
    SOURCE_COLUMN,
    Scalar,
    Schema,
    Tensor,
    Type,
    arrow_schema,
    is_number,
    nullable,
    scalar,
)
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import open_store
from shardmill.tasks.formats.lakes.base import client_options
from shardmill.tasks.formats.lakes.lance import open_table
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.jobs.processes import is_fork_of_clean_process
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.sinks.export.columns import other_columns
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.lakes.base import (
    COMMIT_PROPERTY,
    NO_VERSION,
    TableChange,
    TableSink,
    TableState,
    standing_in,
)

_RESERVED = ("_rowid", "_rowaddr", "_rowoffset", "_row_created_at_version", "_row_last_updated_at_version")


class LanceSink(TableSink):
    data_folder = "data/"
    extension = ".lance"
    library = ("lance", "lance")

    def stored_type(self, kind: Type) -> Type | None:
        # Lance's fixed-size lists hold only numbers at every size.
        if isinstance(kind, Tensor) and kind.element == scalar(pa.bool_()):
            return Tensor(scalar(pa.uint8()), kind.shape)
        if isinstance(kind, Tensor) and not (
            isinstance(kind.element, Scalar) and is_number(kind.element.arrow)
        ):
            kind = nullable(kind)
        return super().stored_type(kind)

    def check_columns(self, schema: Schema, mode: str) -> None:
        if name := next((name for name in schema.names if "." in name or name in _RESERVED), None):
            raise UsageError(
                f"a Lance column cannot be named {name!r}, nor have a dot in its name: "
                "rename it in a frame, or copy it with --set and --exclude it"
            )
        super().check_columns(schema, mode)

    def write_shard(self, shard: ExportShard) -> bytes:
        schema, folder = arrow_schema(shard.schema), f"{self.location}/{shard.staging.folder}"
        joined = self.location if self.job.spec.options.mode == "append" else ""
        if is_fork_of_clean_process():
            fragment = _write(pa.RecordBatchReader.from_batches(schema, shard.batches()), folder, joined)
        else:  # Lance must run in another process, which takes the rows from a file.
            with tempfile.NamedTemporaryFile(prefix="shardmill-") as spool:
                with pa.ipc.new_stream(spool.name, schema) as writer:
                    for batch in shard.batches():
                        writer.write_batch(batch)
                (fragment,) = _write_spooled(spool.name, folder, joined)
        for file in json.loads(fragment)["files"] if fragment else ():
            shard.staging.add(f"data/{file['path']}", flush=True)
        return fragment.encode()

    def look(self, change: TableChange) -> TableState:
        (state,) = _look(self.location, change)
        return state

    def commit_after(self, version: int, change: TableChange) -> bool:
        (is_committed,) = _commit(self.location, version, change)
        return is_committed


def _open(location: str, version: int | None = None) -> Any:
    """Return the table, or None if there is none."""
    exists = any(name.endswith(".manifest") for name in open_store(location).names("_versions"))
    return open_table(location, version) if exists else None


def _write(rows: pa.RecordBatchReader, folder: str, joined: str) -> str:
    """Write one fragment, in the file version of any table that it is to join, and describe it in JSON."""
    from lance.fragment import write_fragments

    table = _open(joined) if joined else None
    fragments = write_fragments(
        rows,
        folder,
        mode="create",
        max_rows_per_file=1 << 31,
        data_cache_bytes=BATCH_BYTES * len(rows.schema),  # Larger pages are slower to put together.
        data_storage_version=None if table is None else table.data_storage_version,
        storage_options=client_options(folder),
    )
    if not fragments:
        return ""
    (fragment,) = fragments
    return json.dumps(fragment.to_json())


@isolated
def _write_spooled(path: str, folder: str, joined: str) -> Iterator[str]:
    with pa.OSFile(path) as file:
        yield _write(pa.ipc.open_stream(file), folder, joined)


@isolated
def _look(location: str, change: TableChange) -> Iterator[TableState]:
    table = _open(location)
    if table is None:
        yield TableState()
        return
    if not change.mode:
        has_sources = SOURCE_COLUMN in table.schema.names and table.count_rows() > 0
        yield TableState(table.version, has_sources=has_sources)
        return
    since = max(change.since, 0)
    standing = standing_in(_log(table, since), change.id, table.version - since) if change.id else "absent"
    held, new = ({field.name: field.type for field in schema} for schema in (table.schema, change.schema))
    yield TableState(table.version, standing, other_columns(held, new) if change.mode == "append" else "")


def _log(table: Any, since: int) -> Iterator[tuple[str | None, bool]]:
    from lance import LanceOperation

    numbers = [version["version"] for version in table.versions() if version["version"] > since]
    for transaction in filter(None, map(table.read_transaction, reversed(numbers))):
        operation = transaction.operation
        is_undone = isinstance(operation, LanceOperation.Restore) and operation.version <= since
        replaces = is_undone or isinstance(operation, LanceOperation.Overwrite)
        yield (transaction.transaction_properties or {}).get(COMMIT_PROPERTY), replaces


@isolated
def _commit(location: str, version: int, change: TableChange) -> Iterator[bool]:
    from lance import LanceDataset, LanceOperation, Transaction
    from lance.fragment import DataFile, FragmentMetadata

    joined = _open(location, version) if change.mode == "append" and version != NO_VERSION else None
    fragments = []
    for file in change.files:
        stored, name = json.loads(file.detail), os.path.basename(file.name)
        stored["files"][0]["path"] = name
        fragments.append(fragment := FragmentMetadata.from_json(json.dumps(stored)))
        if joined is not None:  # Its columns may have other numbers.
            fragment.files = [DataFile.create(joined, name)]
    operation: Any = LanceOperation.Overwrite(change.schema, fragments)
    if joined is not None and (held := joined.get_fragments()):
        # Two Appends never conflict, so two processes that make this commit would repeat its rows. Updates of
        # one fragment do conflict, so this one adds the new fragments and leaves an old one as it is.
        operation = LanceOperation.Update(updated_fragments=[held[0].metadata], new_fragments=fragments)
    elif joined is not None:
        operation = LanceOperation.Overwrite(joined.lance_schema, fragments)
    transaction = Transaction(max(version, 0), operation, transaction_properties={COMMIT_PROPERTY: change.id})
    try:
        LanceDataset.commit(location, transaction, storage_options=client_options(location), max_retries=0)
    except (OSError, RuntimeError):
        if (newest := _open(location)) is None or newest.version == version:
            raise
        yield False
    else:
        yield True
