"""Tables that a Delta Sharing server offers: `deltasharing://SHARE.SCHEMA.TABLE`.

A pin names a file by its id. Each process asks the server for the signed URLs, which are never stored.
"""

import errno
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
import pyarrow as pa

from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.records import digest
from shardmill.storage.stores import Blob
from shardmill.storage.stores.ranges import BLOCK_BYTES, RemoteBlob
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.base import unsupported
from shardmill.tasks.formats.lakes.catalogs.access import Refusal, renewing, request, three_names
from shardmill.tasks.formats.lakes.columns import pack_template
from shardmill.tasks.formats.lakes.data_files import DataFile
from shardmill.tasks.formats.lakes.deletions import Deletions
from shardmill.tasks.formats.lakes.delta import (
    READER_FEATURES,
    DeltaReader,
    check_features,
    deletions_of,
    stored_schema,
)

_CAPABILITIES = "delta-sharing-capabilities"
_WANTED = (
    f"responseformat=delta,parquet;readerfeatures={','.join(READER_FEATURES)};includeendstreamaction=true"
)
_NEWEST_PROTOCOL = 3


class _SharedFile(NamedTuple):
    id: str
    size: int
    written: int
    partition: Mapping[str, str | None]  # By the columns' stored names.
    deletions: tuple[Deletions, ...]


class _Answer(NamedTuple):
    """All the pages of a query, in either of the protocol's two formats."""

    version: int | None
    metadata: dict[str, Any]
    files: list[_SharedFile]
    urls: dict[str, str]  # By id, of data files and deletion vectors.


class SharingReader(DeltaReader):
    def data_files(self, address: str) -> Iterable[DataFile]:
        with needs("reading shared Delta tables", "delta"):
            from deltalake import Schema
        _query.cache_clear()
        version, metadata, files, _ = _query(address, self.settings.version)
        logical = pa.schema(Schema.from_json(metadata["schemaString"]).to_arrow())
        settings, partitions = metadata.get("configuration") or {}, metadata.get("partitionColumns") or []
        schema = stored_schema(logical, settings, partitions)

        def value_of(field: pa.Field, values: Mapping[str, str | None]) -> pa.Array:
            stored = (field.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode()
            return _partition_value(values[stored if stored in values else field.name], field.type)

        return [
            DataFile(
                pack_template(
                    schema, {name: value_of(logical.field(name), file.partition) for name in partitions}
                ),
                file.id,
                file.size,
                file.deletions,
                version=version,
            )
            for file in sorted(files, key=lambda file: (file.written, file.id))
        ] or [DataFile(pack_template(schema, {}))]

    def open_file(self, address: str, path: str, version: int | None) -> Blob:
        return renewing(
            lambda: _open_url(self._url(address, path, version), address, path), _query.cache_clear
        )

    def _url(self, address: str, file_id: str, version: int | None) -> str:
        """Find a file in the newest version first, since a share need not include the table's history."""
        if url := _query(address, self.settings.version).urls.get(file_id):
            return url
        try:
            return _query(address, version).urls[file_id]
        except (KeyError, Refusal):
            raise FileNotFoundError(errno.ENOENT, "it is no longer shared", file_id) from None


def _partition_value(text: str | None, kind: pa.DataType) -> pa.Array:
    value = pa.array([text or None], pa.string())
    if pa.types.is_timestamp(kind) and not re.search(r"Z|[+-]\d\d:\d\d$", text or ""):
        value = value.cast(pa.timestamp(kind.unit))  # It is in UTC.
    return value.cast(kind)


def _profile(address: str) -> tuple[str, str]:
    """The endpoint and the token in the profile file that the provider gave out."""
    try:
        profile = msgspec.json.decode(Path(os.environ["DELTA_SHARING_PROFILE"]).expanduser().read_bytes())
        return profile["endpoint"].rstrip("/"), profile["bearerToken"]
    except (KeyError, TypeError, OSError, msgspec.DecodeError):
        raise UsageError(
            f"{address} needs a profile: set DELTA_SHARING_PROFILE to a file that has a bearerToken"
        ) from None


@functools.lru_cache(maxsize=8)
def _query(address: str, version: int | None) -> _Answer:
    share, schema, table = (quote(name, safe="") for name in three_names(address, "SHARE.SCHEMA.TABLE"))
    endpoint, token = _profile(address)
    url, server = (
        f"{endpoint}/shares/{share}/schemas/{schema}/tables/{table}/query",
        f"the server of {address}",
    )
    body: dict[str, object] = {} if version is None else {"version": version}
    actions: list[dict[str, Any]] = []
    versions, pages = set(), set()
    while True:
        reply = request(
            url, server, token=token, body=msgspec.json.encode(body), headers={_CAPABILITIES: _WANTED.lower()}
        )
        actions += _actions(reply.body, reply.headers.get(_CAPABILITIES, ""), server)
        versions.add(reply.headers.get("Delta-Table-Version"))
        if not (page := actions[-1].get("endStreamAction", {}).get("nextPageToken")):
            break
        if page in pages:
            raise StorageError(f"{server} sends one page over and over: tell its provider")
        pages.add(page)
        body["pageToken"] = page
    if len(versions) > 1:
        raise TransientError(f"{server} sent pages of different versions: try again")
    (number,) = versions
    return _answer(address, int(number) if number else None, actions)


def _actions(body: bytes, capabilities: str, server: str) -> list[dict[str, Any]]:
    """Decode one page, and make sure that it is whole."""
    try:
        actions = msgspec.json.Decoder(dict[str, Any]).decode_lines(body)
    except msgspec.DecodeError:
        actions = []
    end = actions[-1].get("endStreamAction") if actions else None
    is_unclosed = end is None and "includeendstreamaction=true" in capabilities.lower()
    if not actions or is_unclosed or (end and end.get("errorMessage")):
        raise TransientError(f"{server} broke off its list of files: try again")
    return actions


def _answer(address: str, version: int | None, actions: list[dict[str, Any]]) -> _Answer:
    found = {kind: [one[kind] for one in actions if kind in one] for kind in ("protocol", "metaData", "file")}
    if not found["protocol"] or not found["metaData"]:
        raise TransientError(f"the server of {address} did not describe the table: try again")
    protocol, metadata = found["protocol"][0], found["metaData"][0]
    is_delta = "deltaProtocol" in protocol
    protocol = protocol.get("deltaProtocol", protocol)
    if (needed := protocol["minReaderVersion"]) > (_NEWEST_PROTOCOL if is_delta else 1):
        raise unsupported(address, f"reader version {needed} of the protocol", "ask its provider for a copy")
    check_features(address, protocol.get("readerFeatures") or ())
    if metadata.get("numFiles") not in (None, len(found["file"])):
        raise TransientError(f"the server of {address} broke off its list of files: try again")
    files, urls = [], {}
    for file in found["file"]:
        add = file["deltaSingleAction"]["add"] if is_delta else file
        urls[name := quote(file["id"], safe="")] = add["path" if is_delta else "url"]
        vector = add.get("deletionVector")
        if vector and vector["storageType"] != "i":
            url = vector["pathOrInlineDv"]
            urls[vector_id := digest(file.get("deletionVectorFileId") or url.partition("?")[0])] = url
            vector = vector | {"storageType": "p", "pathOrInlineDv": vector_id}
        written, partition = add.get("modificationTime") or 0, add.get("partitionValues") or {}
        files.append(_SharedFile(name, add["size"], written, partition, deletions_of(vector, address)))
    return _Answer(version, metadata.get("deltaMetadata", metadata), files, urls)


def _open_url(url: str, address: str, file_id: str) -> Blob:
    server = f"the store of {address}"

    def get(start: int, stop: int) -> tuple[memoryview, int]:
        """Fetch a range, and learn the size of the whole."""
        try:
            body, headers = request(url, server, headers={"Range": f"bytes={start}-{stop - 1}"})
        except Refusal as refusal:
            if refusal.status == 404:
                raise FileNotFoundError(errno.ENOENT, "it is gone", file_id) from None
            raise
        if not (sent := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))):
            return memoryview(body), len(body)  # It ignores ranges, so the first reply holds all of the file.
        if (int(sent[1]), len(body)) != (start, min(stop, int(sent[2])) - start):
            raise TransientError(f"{server} sent other bytes than were asked for: try again")
        return memoryview(body), int(sent[2])

    def fetch(start: int, stop: int) -> memoryview:
        body, _ = get(start, stop)
        return body[start:stop] if len(body) > stop - start else body

    head, size = get(0, BLOCK_BYTES)
    return RemoteBlob(size, head, fetch)
