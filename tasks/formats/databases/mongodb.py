"""MongoDB collections, cut by positions in the `_id` index and read at one cluster time.

Comparing `_id` with `$gte` and `$lt` would match only the ids of one type. Index bounds cover them all.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import BYTES, NULL, List, Record, Scalar, Schema, Type
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.secrets import secrets_of
from shardmill.storage.values import from_records, in_chunks, settle_inferred
from shardmill.tasks.formats.batching import in_batches, needs
from shardmill.tasks.formats.databases.pieces import (
    UNPINNED,
    KeySummary,
    piece_name,
    raise_changed,
    refuse_late_rows,
    retrying,
    rows_in_a_block,
)
from shardmill.tasks.formats.databases.urls import with_parameters
from shardmill.tasks.readers.base import BATCH_BYTES, Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

with needs("reading MongoDB", "mongodb"):
    import bson
    import pymongo
    from bson import json_util
    from bson.codec_options import CodecOptions, DatetimeConversion, TypeRegistry
    from bson.raw_bson import _RAW_ARRAY_BSON_OPTIONS, RawBSONDocument
    from pymongo.cursor import RawBatchCursor
    from pymongo.errors import OperationFailure
    from pymongo.read_concern import ReadConcern

_INDEX = [("_id", 1)]
_RAW: Any = CodecOptions(RawBSONDocument, datetime_conversion=DatetimeConversion.DATETIME_MS)
_LENGTH = struct.Struct("<i").unpack_from
# BSON's codes of types: a string, and where an id ends if it is an ObjectId, an int32 or an int64.
_STRING, _ID_ENDS = 0x02, {0x07: 21, 0x10: 13, 0x12: 17}
_SAMPLE_ROWS = 100
_DECODED_BYTES = BATCH_BYTES // 4  # Documents take several times their size as Python objects.


class MongoSettings(Settings, frozen=True):
    collection: str = ""
    filter: str = "{}"
    keys_only_grow: bool = False  # The user vouches that no `_id` comes late, so `append` need not check.

    def __post_init__(self) -> None:
        if not isinstance(json_util.loads(self.filter), dict):
            raise ValueError("filter must be a JSON object")


class DocumentBlock(msgspec.Struct, array_like=True):
    """Documents that follow each other in the index."""

    first: bytes  # The BSON of `{"_id": ...}`.
    rows: int
    nbytes: int
    checksum: int
    key_checksum: int  # Of the ids alone.


class Pin(msgspec.Struct, frozen=True, array_like=True):
    time: tuple[int, int] | None  # A server that is in no replica set has none.
    blocks: list[DocumentBlock]
    last: bytes  # As `DocumentBlock.first`. Empty if there are no documents.


_PIN = msgspec.msgpack.Decoder(Pin)


class MongoReader(ListingReader):
    sentence = "A row is one document."
    settings_type = MongoSettings
    settings: MongoSettings

    def list_inputs(self, request: ListingRequest) -> Sequence[ListedInput]:
        held = [_PIN.decode(listed.pin) for listed in request.held]
        with self._collection(request.address) as latest:
            if not latest.database.list_collection_names(filter={"name": latest.name}):
                raise UsageError(f"{request.address} has no collection {latest.name!r}: check its name")
            now = latest.database.command("hello").get("operationTime")
            time = now and (now.time, now.inc)
            if request.mode == "peek":
                return [ListedInput(latest.name, UNPINNED, msgspec.msgpack.encode(Pin(time, [], b"")))]
            collection = _at(latest, time)
            kept = request.held if request.mode == "append" else []
            after = held[-1].last if kept else b""
            pin, stamp = self._survey(collection, time, after)
            if after and not self.settings.keys_only_grow:
                refuse_late_rows(self._keys_then_and_now(collection, held), "_id")
            if kept and not pin.blocks:
                return kept
        if held and not kept and stamp == sum(int(listed.stamp) for listed in request.held):
            return request.held
        return [*kept, ListedInput(piece_name(latest.name, kept), str(stamp), msgspec.msgpack.encode(pin))]

    def _survey(self, collection: Any, time: tuple[int, int] | None, after: bytes) -> tuple[Pin, int]:
        """Cut the documents past an id into blocks, without decoding them, and add up their hashes."""
        step = rows_in_a_block(collection.with_options(read_concern=ReadConcern()).estimated_document_count())
        blocks: list[DocumentBlock] = []
        last = b""
        for data in self._find(collection, after):
            documents = _documents(data)
            if not blocks and documents and _id_of(documents[0]) == after:
                del documents[0]
            while documents:
                if not blocks or blocks[-1].rows == step:
                    blocks.append(block := DocumentBlock(_id_of(documents[0]), 0, 0, 0, 0))
                taken, documents = documents[: step - block.rows], documents[step - block.rows :]
                block.rows += len(taken)
                block.nbytes += sum(map(len, taken))
                block.checksum += sum(map(xxhash.xxh32_intdigest, taken))
                block.key_checksum += _key_checksum(taken)
                last = taken[-1]
        return Pin(time, blocks, last and _id_of(last)), sum(block.checksum for block in blocks)

    def _keys_then_and_now(
        self, collection: Any, held: Sequence[Pin]
    ) -> Iterator[tuple[KeySummary, KeySummary]]:
        """Summarise the ids in the range of each held piece, as they were read and as they are now."""

        def keys(cursor: Any) -> KeySummary:
            sums = [(len(documents), _key_checksum(documents)) for documents in map(_documents, cursor)]
            return KeySummary(sum(rows for rows, _ in sums), sum(checksum for _, checksum in sums))

        # An index bound leaves out its upper end, so each last id is looked up on its own.
        start, previous_end = b"", KeySummary(0, 0)
        for pin in (one for one in held if one.last):
            below = keys(self._find(collection, start, ["_id"]).max(_bound(pin.last)))
            is_there = any(
                _id_of(document) == pin.last
                for data in self._find(collection, pin.last, ["_id"]).limit(1)
                for document in _documents(data)
            )
            end = KeySummary(1, _key_checksum([pin.last])) if is_there else KeySummary(0, 0)
            now = KeySummary(*(a + b - c for a, b, c in zip(below, end, previous_end, strict=True)))
            yield KeySummary(_rows(pin.blocks), sum(block.key_checksum for block in pin.blocks)), now
            start, previous_end = pin.last, end

    def outline(self, file: InputFile) -> Outline:
        if file.stamp == UNPINNED:
            return super().outline(file)
        blocks = _PIN.decode(file.pin).blocks
        with self._collection(file.address) as collection:
            found = (
                self._find(collection, blocks[0].first).limit(min(_SAMPLE_ROWS, _rows(blocks)))
                if blocks
                else ()
            )
            schemas = [schema_of(batch) for data in found for batch in _decode(data, Record(()))]
        return Outline(
            unify_schemas(schemas, self.settle), sum(block.nbytes for block in blocks), _rows(blocks)
        )

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        if file.stamp == UNPINNED:
            return super().divide(file, outline, size)
        groups = list(in_batches(_PIN.decode(file.pin).blocks, lambda block: block.nbytes, size)) or [[]]
        return [
            Split.of(sum(block.nbytes for block in group), _rows(group), msgspec.msgpack.encode(group))
            for group in groups
        ]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        if file.stamp == UNPINNED:
            yield from self._peek(file, reading.schema)
        elif blocks := msgspec.msgpack.decode(detail, type=list[DocumentBlock]):
            yield from self._read(file, blocks, reading)

    def _peek(self, file: InputFile, schema: Schema) -> Iterator[pa.RecordBatch]:
        with self._collection(file.address) as collection:
            cursor = self._find(_at(collection, _PIN.decode(file.pin).time), b"")
            for data in cursor.batch_size(_SAMPLE_ROWS):
                yield from _decode(data, schema)

    def _read(
        self, file: InputFile, blocks: Sequence[DocumentBlock], reading: Reading
    ) -> Iterator[pa.RecordBatch]:
        rows, checksum = _rows(blocks), sum(block.checksum for block in blocks)
        count = max(2, rows * _DECODED_BYTES // sum(block.nbytes for block in blocks))
        with retrying(file.address), self._collection(file.address) as collection:
            # Once the server has forgotten that time, the checksum tells if the latest documents will do.
            if not self.reference and _is_readable(pinned := _at(collection, _PIN.decode(file.pin).time)):
                collection = pinned
            for data in self._find(collection, blocks[0].first).limit(rows).batch_size(count):
                checksum -= sum(map(xxhash.xxh32_intdigest, _documents(data)))
                yield from _decode(data, reading.schema)
        if checksum and not self.reference:
            raise_changed(file.address)

    def settle(self, types: frozenset[Type]) -> Type:
        return settle_inferred(types)

    @property
    def _filter(self) -> dict[str, Any]:
        return json_util.loads(self.settings.filter)

    def _find(self, collection: Any, first: bytes, fields: list[str] | None = None) -> Any:
        """A cursor of undecoded batches, from an id on."""
        cursor = _RawBatches(collection, self._filter, fields).hint(_INDEX).sort(_INDEX)
        return cursor.min(_bound(first)) if first else cursor

    @contextlib.contextmanager
    def _collection(self, address: str) -> Iterator[Any]:
        if not self.settings.collection:
            raise UsageError(f"say what to read from {address}: --reader-option collection=NAME")
        secrets = secrets_of(address)
        login: dict[str, Any] = {"password": secrets.pop("password")} if "password" in secrets else {}
        client: Any
        with pymongo.MongoClient(with_parameters(address, secrets), **login) as client:
            yield client.get_default_database()[self.settings.collection]


class _RawBatches(RawBatchCursor[Any]):
    """The cursor of `find_raw_batches`, which itself makes an object for each document and throws it away."""

    def _unpack_response(self, response: Any, *_: Any, **__: Any) -> Any:
        reply = dict(RawBSONDocument(response.payload_document))
        if "cursor" in reply:
            reply["cursor"] = dict(bson.decode(reply["cursor"].raw, _RAW_ARRAY_BSON_OPTIONS))
            bson._convert_raw_document_lists_to_streams(reply)
        return [reply]


class _AtClusterTime(ReadConcern):
    """PyMongo's own snapshot sessions cannot be given a time."""

    def __init__(self, time: tuple[int, int]) -> None:
        super().__init__("snapshot")
        self._time = bson.Timestamp(*time)

    @property
    def document(self) -> dict[str, Any]:
        return {"level": "snapshot", "atClusterTime": self._time}


def _at(collection: Any, time: tuple[int, int] | None) -> Any:
    return collection.with_options(read_concern=_AtClusterTime(time)) if time else collection


def _is_readable(collection: Any) -> bool:
    with contextlib.suppress(OperationFailure):
        collection.find_one({}, ["_id"])
        return True
    return False


def _rows(blocks: Sequence[DocumentBlock]) -> int:
    return sum(block.rows for block in blocks)


def _documents(data: bytes) -> list[bytes]:
    """Cut a batch into its documents, each of which begins with its length."""
    documents, start, end = [], 0, len(data)
    while start < end:
        documents.append(data[start : (start := start + _LENGTH(data, start)[0])])
    return documents


def _key_checksum(documents: Sequence[bytes]) -> int:
    """Add up the hashes of the ids. The server stores each as its document's first field."""
    ids = [one[4:end] if (end := _ID_ENDS.get(one[4])) else _long_id(one) for one in documents]
    return sum(map(xxhash.xxh32_intdigest, ids))


def _long_id(document: bytes) -> bytes:
    return document[4 : 13 + _LENGTH(document, 9)[0]] if document[4] == _STRING else _id_of(document)[4:-1]


def _bound(document: bytes) -> list[tuple[str, Any]]:
    return list(RawBSONDocument(document, _RAW).items())


def _id_of(document: bytes) -> bytes:
    return bson.encode({"_id": RawBSONDocument(document, _RAW)["_id"]})


class _AsText(bson.codec_options.TypeDecoder):
    """Decodes a BSON type that Arrow lacks as its usual spelling, or else as Extended JSON."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._spell: Any = str if kind in (bson.ObjectId, bson.Decimal128) else json_util.dumps

    @property
    def bson_type(self) -> type:
        return self._kind

    def transform_bson(self, value: Any) -> str:
        return self._spell(value)


_TEXT_TYPES = "ObjectId Decimal128 DatetimeMS Timestamp Regex Code DBRef MinKey MaxKey"
_CODEC: Any = CodecOptions(
    tz_aware=True,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    type_registry=TypeRegistry([_AsText(getattr(bson, name)) for name in _TEXT_TYPES.split()]),
)


def _decode(data: bytes, schema: Schema) -> Iterator[pa.RecordBatch]:
    hint = Record(tuple((name, _json_hint(kind)) for name, kind in schema.fields))
    for chunk in in_chunks(bson.decode_all(data, _CODEC), schema):
        yield from_records(chunk, lenient=True, hint=hint)


def _json_hint(kind: Type) -> Type:
    """Leave out times and bytes, which JSON's rules would take for a demand for text."""
    match kind:
        case Record(fields):
            return Record(tuple((name, _json_hint(field)) for name, field in fields))
        case List(element):
            return List(_json_hint(element))
        case Scalar() if kind == BYTES or pa.types.is_timestamp(kind.arrow):
            return NULL
    return kind
