"""Hudi tables, through hudi-rs. An input is a file slice: a base file, with the logs that amend it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.batches import in_slices
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import InputFile, natural_order
from shardmill.storage.records import digest
from shardmill.storage.stores import open_store
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.base import (
    SENTENCE,
    client_failure,
    client_options,
    read_failure,
    table_name,
    unsupported,
    vanished,
    with_empty_input,
)
from shardmill.tasks.formats.lakes.columns import (
    LOOSE_NAME,
    columns_to_read,
    only_adds_nulls,
    pack_template,
    places_in,
    project,
    unpack_template,
    with_notes,
)
from shardmill.tasks.formats.lakes.data_files import ParquetOpener, open_in_table
from shardmill.tasks.formats.tables.parquet import open_parquet, row_groups, stream_row_groups
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.readers.base import BATCH_BYTES, Reading
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

_INSTANT_DIGITS = 17
# The values of each property that hudi-rs reads rightly. An absent property is always fine.
_READABLE = {
    "hoodie.datasource.write.drop.partition.columns": ("false",),
    "hoodie.table.base.file.format": ("PARQUET",),
    "hoodie.bootstrap.base.path": (),
}
# The same, where logs must be merged.
_MERGEABLE = {
    "hoodie.record.merge.mode": ("COMMIT_TIME_ORDERING", "EVENT_TIME_ORDERING"),
    "hoodie.compaction.payload.class": (
        "org.apache.hudi.common.model.DefaultHoodieRecordPayload",
        "org.apache.hudi.common.model.EventTimeAvroPayload",
        "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload",
    ),
}


class HudiSettings(Settings, frozen=True):
    version: Annotated[str, msgspec.Meta(pattern=r"^(\d{8,17})?$")] = ""  # A time, as yyyyMMddHHmmssSSS.


class _Slice(msgspec.Struct, frozen=True, array_like=True):
    template: bytes  # From `pack_template`.
    base: str = ""  # An empty table has one slice with none.
    logs: tuple[str, ...] = ()
    instant: str = ""  # Of the last commit that wrote to it. Its logs may hold later blocks.


_PIN = msgspec.msgpack.Decoder(_Slice)


class HudiReader(ListingReader):
    sentence = SENTENCE
    settings_type = HudiSettings
    settings: HudiSettings

    def list_inputs(self, request: ListingRequest) -> list[ListedInput]:
        held = {one.name: one for one in request.held}
        listed = [
            held[one.name] if one.name in held and _gives_same_rows(held[one.name], one) else one
            for one in _slices(request.address, self.settings.version)
        ]
        return with_empty_input(request, listed)

    def outline(self, file: InputFile) -> Outline:
        file_slice = _PIN.decode(file.pin)
        schema = schema_of(adopt(unpack_template(file_slice.template).slice(0, 0)))
        return Outline(
            schema, file.size, None if file_slice.base else 0
        )  # The client's counts are estimates.

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        file_slice = _PIN.decode(file.pin)
        template = unpack_template(file_slice.template)
        if not file_slice.base:
            return
        for batch in (
            _scan(file.address, file_slice)
            if file_slice.logs
            else _base_rows(file.address, file_slice, template)
        ):
            for rows in in_slices(batch, BATCH_BYTES):
                yield adopt(project(rows, places_in(rows.schema, template.schema), template))


def _base_rows(address: str, file_slice: _Slice, template: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Read a slice with no logs as plain Parquet, since the client holds a whole row group in memory."""
    stored = ParquetOpener(lambda: open_in_table(address, file_slice.base))
    try:
        with open_parquet(stored, "us") as reader:
            columns = columns_to_read(reader.schema_arrow, template.schema)
            yield from stream_row_groups(stored, reader, row_groups(reader.metadata), columns)
    except FileNotFoundError:
        raise vanished(address, file_slice.base) from None


def _gives_same_rows(old: ListedInput, new: ListedInput) -> bool:
    before, after = _PIN.decode(old.pin), _PIN.decode(new.pin)
    is_same_slice = old.size == new.size and replace(before, template=after.template) == after
    return is_same_slice and only_adds_nulls(before.template, after.template)


def _open(address: str) -> Any:
    with needs("reading Hudi tables", "hudi"):
        from hudi import HudiTable
    return HudiTable(address, client_options(address))


def _check(address: str, properties: Mapping[str, str], allowed: Mapping[str, tuple[str, ...]]) -> None:
    for name, values in allowed.items():
        if name in properties and properties[name] not in values:
            raise unsupported(address, f"{name}={properties[name]}", "read it with Spark")


@isolated
def _slices(address: str, version: str) -> Iterator[ListedInput]:
    try:
        yield from _list_slices(address, version)
    except ShardmillError:
        raise
    except Exception as error:  # The client exports no narrower class.
        raise client_failure(error, address, UsageError, f"hudi-rs cannot open {address}") from None


def _list_slices(address: str, version: str) -> Iterator[ListedInput]:
    table, name = _open(address), table_name(address)
    from hudi import HudiReadOptions

    _check(address, table.hudi_options(), _READABLE)
    if open_store(address).names(".hoodie/.schema"):
        raise unsupported(address, "schema on read, to rename or retype columns", "read it with Spark")
    timeline = table.get_timeline()
    amendments = timeline.get_completed_deltacommits()
    commits = [*timeline.get_completed_commits(), *amendments, *timeline.get_completed_replacecommits()]
    limit = version.ljust(_INSTANT_DIGITS, "0") if version else "9"
    newest = max((commit.timestamp for commit in commits if commit.timestamp <= limit), default="")
    if version and not newest:
        raise UsageError(f"{address} has no commit as early as {version}: give a later version")
    template = pack_template(with_notes(table.get_schema(), lambda field: {LOOSE_NAME: field.name}), {})
    amended = {
        written["fileId"]: commit.timestamp
        for commit in amendments
        if commit.timestamp <= newest
        for files in msgspec.json.decode(timeline.get_instant_metadata_in_json(commit))[
            "partitionToWriteStats"
        ].values()
        for written in files
    }
    slices = table.get_file_slices(HudiReadOptions().with_as_of_timestamp(newest)) if newest else []
    for one in sorted(slices, key=lambda one: natural_order(f"{one.partition_path}/{one.file_id}")):
        logs = tuple(one.log_files_relative_paths())
        if logs:
            _check(address, table.hudi_options(), _MERGEABLE)
        instant = amended.get(one.file_id, newest) if logs else one.creation_instant_time
        file_slice = _Slice(template, one.base_file_relative_path(), logs, instant)
        source = "/".join(filter(None, (name, one.partition_path, one.file_id)))
        yield ListedInput(
            source, digest(file_slice), msgspec.msgpack.encode(file_slice), one.total_size_bytes()
        )
    if not slices:
        yield ListedInput(name, digest(template), msgspec.msgpack.encode(_Slice(template)))


@isolated
def _scan(address: str, file_slice: _Slice) -> Iterator[pa.RecordBatch]:
    with needs("reading Hudi tables", "hudi"):
        from hudi import HudiReadOptions
    options = HudiReadOptions().with_as_of_timestamp(file_slice.instant)
    try:
        reader = _open(address).create_file_group_reader_with_options(options)
        yield from reader.read_file_slice_from_paths_stream(file_slice.base, list(file_slice.logs), options)
    except Exception as error:
        if lost := [
            path for path in (file_slice.base, *file_slice.logs) if not open_store(address).stat(path)
        ]:
            raise vanished(address, lost[0]) from None
        raise read_failure(error, address) from None
