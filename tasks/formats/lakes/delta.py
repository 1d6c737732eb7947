"""Delta tables. deltalake replays the log, and the files that it lists are read as Parquet."""

import base64
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import natural_order
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.base import client_failure, client_options, unsupported
from shardmill.tasks.formats.lakes.columns import FIELD_ID, LOOSE_NAME, pack_template, with_notes
from shardmill.tasks.formats.lakes.data_files import DataFile, DataFilesReader, DataFilesSettings, path_from
from shardmill.tasks.formats.lakes.deletions import Deletions
from shardmill.tasks.jobs.isolation import isolated

READER_FEATURES = (
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
)
# Z85 is Base85 with the first of these alphabets in place of the second. They differ only after the digits.
_FROM_Z85 = str.maketrans(
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_LETTERS = 20


class DeltaSettings(DataFilesSettings, frozen=True):
    version: Annotated[int, msgspec.Meta(ge=0)] | None = None


class DeltaReader(DataFilesReader):
    settings_type = DeltaSettings
    settings: DeltaSettings

    def data_files(self, address: str) -> Iterable[DataFile]:
        return delta_files(address, self.settings.version, {})


@isolated
def delta_files(folder: str, version: int | None, credentials: dict[str, str]) -> Iterator[DataFile]:
    """List a version of the table in a folder. Without `credentials`, the environment's are used."""
    with needs("reading Delta tables", "delta"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    try:
        table = DeltaTable(folder, version, client_options(folder) | credentials)
    except (DeltaError, OSError) as error:
        which = "the newest version" if version is None else f"version {version}"
        raise client_failure(
            error, folder, UsageError, f"deltalake cannot open {which} of {folder}"
        ) from None
    check_features(folder, table.protocol().reader_features or ())
    metadata = table.metadata()
    partitions = metadata.partition_columns
    schema = stored_schema(pa.schema(table.schema().to_arrow()), metadata.configuration, partitions)
    files = []
    templates: dict[str, bytes] = {}
    for actions in pa.RecordBatchReader.from_stream(table.get_add_actions()):
        values = {name: actions["partition"].field(name).cast(schema.field(name).type) for name in partitions}
        names = {"path", "size_bytes", "modification_time", "deletion_vector"} & set(actions.schema.names)
        for row, action in enumerate(actions.select(list(names)).to_pylist()):
            own = {name: column.slice(row, 1) for name, column in values.items()}
            key = repr([column.to_pylist() for column in own.values()])
            if key not in templates:
                templates[key] = pack_template(schema, own)
            deletions = deletions_of(action.get("deletion_vector"), folder)
            path, written = path_from(folder, unquote(action["path"])), action["modification_time"]
            files.append(DataFile(templates[key], path, action["size_bytes"], deletions, written))
    files.sort(key=lambda data: (data.written, natural_order(data.path)))
    yield from files or [DataFile(pack_template(schema, {}))]


def check_features(address: str, features: Iterable[str]) -> None:
    if unknown := sorted(set(features) - set(READER_FEATURES)):
        raise unsupported(address, f"the Delta feature {', '.join(unknown)}", "drop it from the table")


def stored_schema(schema: pa.Schema, settings: Mapping[str, str], partitions: Sequence[str]) -> pa.Schema:
    """Note in each field how data files store it. Partition values are in the log alone."""
    mode = settings.get("delta.columnMapping.mode", "none").lower()

    def notes_of(field: pa.Field) -> dict[bytes, bytes | str]:
        given = {} if mode == "none" else field.metadata or {}
        name = {LOOSE_NAME: given.get(b"delta.columnMapping.physicalName", field.name)}
        return name | {FIELD_ID: given[b"delta.columnMapping.id"]} if mode == "id" else name

    noted = with_notes(schema, notes_of)
    return pa.schema(field.remove_metadata() if field.name in partitions else field for field in noted)


def deletions_of(vector: Mapping[str, Any] | None, folder: str) -> tuple[Deletions, ...]:
    """Interpret the log's description of a deletion vector, if there is one."""
    if not vector:
        return ()
    text = vector["pathOrInlineDv"]
    if vector["storageType"] == "i":
        return (Deletions("delta vector", inline=_from_z85(text)[: vector["sizeInBytes"]]),)
    if vector["storageType"] == "u":
        name = f"deletion_vector_{uuid.UUID(bytes=_from_z85(text[-_UUID_LETTERS:]))}.bin"
        path = f"{text[:-_UUID_LETTERS]}/{name}".lstrip("/")
    else:
        path = path_from(folder, unquote(text))
    return (Deletions("delta vector", path, vector.get("offset") or 1),)


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_FROM_Z85))
