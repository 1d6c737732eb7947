"""Iceberg tables. pyiceberg plans the scan, and the files that it lists are read as Parquet.

pyiceberg's own reading is not used, since it holds a whole file in memory.
"""

from __future__ import annotations

import functools
import gzip
import io
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Blob, open_store
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.base import unsupported, vanished
from shardmill.tasks.formats.lakes.columns import FIELD_ID, NAMES, pack_template, with_notes
from shardmill.tasks.formats.lakes.data_files import (
    DataFile,
    DataFilesReader,
    DataFilesSettings,
    open_in_table,
    path_from,
)
from shardmill.tasks.formats.lakes.deletions import Deletions
from shardmill.tasks.jobs.isolation import isolated

if TYPE_CHECKING:
    from pyiceberg.schema import Schema
    from pyiceberg.table.metadata import TableMetadata
    from pyiceberg.table.snapshots import Snapshot

_METADATA_NAME = re.compile(r"v?(\d+)\b.*\.metadata\.json(\.gz)?")
_CHOOSE = "read it through its catalog, or name the right file with --reader-option version=NAME"


class IcebergSettings(DataFilesSettings, frozen=True):
    version: str = ""  # A snapshot's id, a tag, a branch, or the name of a metadata file.


class IcebergReader(DataFilesReader):
    settings_type = IcebergSettings
    settings: IcebergSettings

    def data_files(self, address: str) -> Iterable[DataFile]:
        return _files_in_folder(address, self.settings.version)


@isolated
def _files_in_folder(folder: str, version: str) -> Iterator[DataFile]:
    with needs("reading Iceberg tables", "iceberg"):
        from pyiceberg.table.metadata import TableMetadataUtil

    open_file = functools.partial(open_in_table, folder)
    is_named = _METADATA_NAME.fullmatch(version)
    text = _metadata_text(folder, version if is_named else _current_metadata(folder))
    yield from iceberg_files(
        folder, TableMetadataUtil.parse_raw(text), "" if is_named else version, open_file
    )


def _metadata_text(folder: str, name: str) -> str:
    data = open_store(folder).read(f"metadata/{name}")
    return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()


def _current_metadata(folder: str) -> str:
    """Name the metadata file that is current. Only a catalog knows for sure, so any doubt is an error."""
    store = open_store(folder)
    names = store.names("metadata")
    if "version-hint.text" in names:  # A hint that is only a number may lag behind the files.
        hint = store.read("metadata/version-hint.text").decode().strip()
        if name := next((name for name in (hint, f"{hint}.metadata.json") if name in names), None):
            return name
    numbered: dict[int, list[str]] = {}
    for match in filter(None, map(_METADATA_NAME.fullmatch, names)):
        numbered.setdefault(int(match[1]), []).append(match[0])
    if not numbered:
        raise UsageError(f"{folder} has no Iceberg metadata file: check the path")
    newest = numbered[max(numbered)]
    if len(newest) > 1:
        raise UsageError(f"either of {' and '.join(newest)} may be current in {folder}: {_CHOOSE}")
    # A failed attempt to create the table again leaves only a file numbered 0.
    rivals = [name for number, names in numbered.items() if number and len(names) > 1 for name in names]
    if len({msgspec.json.decode(_metadata_text(folder, name)).get("table-uuid") for name in rivals}) > 1:
        raise UsageError(f"{folder} holds the metadata of several tables, as one was made again: {_CHOOSE}")
    return newest[0]


class _Files(NamedTuple):
    """As much of pyiceberg's `FileIO` and `InputFile` as planning needs.

    It reads from where the table is now, and keeps a table's properties from naming a class to import.
    """

    folder: str  # Where the metadata says that the table is.
    open_file: Callable[[str], Blob]
    location: str = ""

    def new_input(self, location: str) -> _Files:
        return self._replace(location=location)

    def open(self, seekable: bool = True) -> BinaryIO:
        with self.open_file(path_from(self.folder, self.location)) as blob:
            return io.BytesIO(blob.read(0, blob.size))


def iceberg_files(
    address: str, metadata: TableMetadata, version: str, open_file: Callable[[str], Blob]
) -> list[DataFile]:
    """List the data files of a snapshot. `open_file` takes paths as `DataFile` has them."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    snapshot, schema = _snapshot(address, metadata, version)
    arrow = with_notes(schema_to_pyarrow(schema), functools.partial(_notes, _mapped_names(metadata)))
    defaults = _defaults(address, schema)

    @functools.cache
    def template(partition: tuple[tuple[int, Any], ...]) -> bytes:
        known = defaults | {source: value for source, value in partition if value is not None}
        fields = [(field.name, known[field.field_id]) for field in schema.fields if field.field_id in known]
        return pack_template(arrow, {name: _one(value, arrow.field(name).type) for name, value in fields})

    identities = {
        spec_id: [
            (at, one.source_id) for at, one in enumerate(spec.fields) if str(one.transform) == "identity"
        ]
        for spec_id, spec in metadata.specs().items()
    }
    files = []
    for task in _tasks(address, metadata, snapshot, _Files(metadata.location, open_file)) if snapshot else ():
        for one in (task.file, *task.delete_files):
            if one.file_format.name not in ("PARQUET", "PUFFIN"):
                raise unsupported(address, f"{one.file_format.name} files", "rewrite them as Parquet")
        deletions = (
            Deletions(
                "iceberg vector" if one.file_format.name == "PUFFIN" else "iceberg positions",
                path_from(metadata.location, one.file_path),
                target=task.file.file_path,
            )
            for one in task.delete_files
        )
        partition = tuple((source, task.file.partition[at]) for at, source in identities[task.file.spec_id])
        path = path_from(metadata.location, task.file.file_path)
        files.append(
            DataFile(template(partition), path, task.file.file_size_in_bytes, tuple(sorted(deletions)))
        )
    return files or [DataFile(template(()))]


def _snapshot(address: str, metadata: TableMetadata, version: str) -> tuple[Snapshot | None, Schema]:
    """The snapshot to read, and its schema. As in Spark, a branch has the table's newest schema."""
    if not version:
        return metadata.current_snapshot(), metadata.schema()
    ref = metadata.refs.get(version)
    wanted = str(ref.snapshot_id) if ref else version
    snapshot = next((one for one in metadata.snapshots if str(one.snapshot_id) == wanted), None)
    if not snapshot:
        raise UsageError(f"{address} has no snapshot, tag or branch {version}: it may have expired")
    if snapshot.schema_id is None or (ref and ref.snapshot_ref_type == "branch"):
        return snapshot, metadata.schema()
    return snapshot, metadata.schema_by_id(snapshot.schema_id) or metadata.schema()


def _tasks(address: str, metadata: TableMetadata, snapshot: Snapshot, files: Any) -> list[Any]:
    """Plan the scan of a snapshot, with the oldest data file first."""
    from pyiceberg.manifest import DataFileContent
    from pyiceberg.table import ManifestGroupPlanner

    ages: dict[str, int] = {}

    def note(entry: Any) -> bool:
        if entry.data_file.content == DataFileContent.EQUALITY_DELETES:
            raise unsupported(address, "equality deletes", "apply them first, with rewrite_data_files")
        ages[entry.data_file.file_path] = entry.sequence_number or 0
        return True

    try:
        tasks = ManifestGroupPlanner(metadata, files).plan_files(snapshot.manifests(files)[::-1], note)
    except FileNotFoundError as error:
        raise vanished(address, error.filename) from None
    return sorted(tasks, key=lambda task: ages[task.file.file_path])


def _defaults(address: str, schema: Schema) -> dict[int, Any]:
    """What each column that has a default gives in files older than the column, by field id."""
    fields = map(schema.find_field, schema.field_ids)
    defaults = {
        field.field_id: field.initial_default for field in fields if field.initial_default is not None
    }
    if nested := defaults.keys() - {field.field_id for field in schema.fields}:
        name = schema.find_column_name(min(nested))
        raise unsupported(address, f"a default value for the nested field {name}", "read it with pyiceberg")
    return defaults


def _mapped_names(metadata: TableMetadata) -> dict[int | None, list[str]]:
    """The names that files with no field ids use, by id."""
    names = {}
    fields = list(metadata.name_mapping() or ())
    while fields:
        field = fields.pop()
        names[field.field_id] = field.names
        fields += field.fields
    return names


def _notes(names: Mapping[int | None, list[str]], field: pa.Field) -> dict[bytes, bytes]:
    notes = {FIELD_ID: field.metadata[FIELD_ID]}
    return notes | {NAMES: msgspec.json.encode(names.get(int(notes[FIELD_ID]), []))} if names else notes


def _one(value: Any, kind: pa.DataType) -> pa.Array:
    return pa.array([value.bytes if isinstance(value, uuid.UUID) else value], kind)
