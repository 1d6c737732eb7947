"""Read a table or a query of any SQL database, all at one version."""

from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import msgspec
import pyarrow as pa

from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import BYTES, Record, Scalar, Schema, Type, scalar
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import TransientError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import digest
from shardmill.storage.values import settle_inferred
from shardmill.tasks.formats.batching import in_batches
from shardmill.tasks.formats.databases.pieces import (
    UNPINNED,
    piece_name,
    raise_changed,
    refuse_late_rows,
    retrying,
)
from shardmill.tasks.formats.databases.sql.dialect import Column, SqlSettings, dialect_of
from shardmill.tasks.formats.databases.sql.ranges import (
    Piece,
    filters,
    has_same_rows,
    keys_then_and_now,
    survey,
    unsurveyed,
)
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.readers.base import Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.stream import Outline

P = ParamSpec("P")
T = TypeVar("T")

_SAMPLE_ROWS = 100
_PIECE = msgspec.msgpack.Decoder(Piece)


class Scan(msgspec.Struct, frozen=True):
    """One read of a split."""

    address: str
    settings: SqlSettings
    version: str  # Empty to read the rows as they are now, unchecked.
    piece: Piece
    columns: list[Column]
    schema: Schema
    is_whole: bool  # The split is all of its input.


class SqlReader(ListingReader):
    sentence = "A row is one row of the table or query."
    settings_type = SqlSettings
    settings: SqlSettings

    def list_inputs(self, request: ListingRequest) -> Sequence[ListedInput]:
        if not self.settings.table and not self.settings.query:
            raise UsageError(
                f"say what to read from {request.address}: --reader-option table=NAME or query=SQL"
            )
        # A warehouse's result may be cut short, which only a count can show.
        is_peek = request.mode == "peek" and dialect_of(request.address).has_transactions
        lister = _peek if is_peek and not self.settings.split_by else _list
        return list(_safely(request.address, lister)(request, self.settings))

    def outline(self, file: InputFile) -> Outline:
        piece = _PIECE.decode(file.pin)
        sample = _safely(file.address, _sample)(file.address, self.settings, file.stamp, piece)
        found = [(schema_of(batch), batch.nbytes, len(batch)) for batch in sample]
        schema = unify_schemas([schema for schema, _, _ in found], self.settle)
        row_bytes = sum(nbytes for _, nbytes, _ in found) / max(1, sum(rows for _, _, rows in found))
        rows, _ = piece.totals
        # With no key, one statement reads whatever rows there then are.
        return Outline(schema, int(rows * row_bytes), rows if piece.key else None)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        blocks = _PIECE.decode(file.pin).blocks
        if not outline.rows:
            return [Split.of(outline.nbytes, outline.rows, msgspec.msgpack.encode((0, len(blocks))))]
        row_bytes, start, splits = outline.nbytes / outline.rows, 0, []
        for group in in_batches(blocks, lambda block: int(block.rows * row_bytes), size):
            rows, edges = sum(block.rows for block in group), (start, start := start + len(group))
            splits.append(Split.of(int(rows * row_bytes), rows, msgspec.msgpack.encode(edges)))
        return splits

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        whole = _PIECE.decode(file.pin)
        piece, every = whole.between(*msgspec.msgpack.decode(detail)), whole.relation.columns
        is_wanted = self.keeps if reading.columns is None else reading.columns.__contains__
        columns = [column for column in every if is_wanted(column.name)] or [every[0]]
        # `verify` compares the rows themselves.
        version = "" if self.reference or file.stamp == UNPINNED else file.stamp
        scan = Scan(file.address, self.settings, version, piece, columns, reading.schema, piece == whole)
        with retrying(file.address):
            yield from _safely(file.address, _scan)(scan)

    def settle(self, types: frozenset[Type]) -> Type:
        """Choose a type for SQLite's mixed columns, and for numbers that have outgrown their decimal type."""
        arrows = [kind.arrow for kind in types if isinstance(kind, Scalar)]
        decimals = list(filter(pa.types.is_decimal, arrows))
        if decimals and len(decimals) + sum(map(pa.types.is_integer, arrows)) == len(types):
            digits, scale = max(one.precision for one in decimals), max(one.scale for one in decimals)
            return scalar((pa.decimal256 if digits > 38 else pa.decimal128)(digits, scale))
        return BYTES if BYTES in types else settle_inferred(types)


def _safely(address: str, generator: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """Skip the isolation of a client that needs none. PostgreSQL's must stay, to hold its snapshot."""
    return generator.__wrapped__ if dialect_of(address).survives_fork else generator  # type: ignore[attr-defined]


@isolated
def _list(request: ListingRequest, settings: SqlSettings) -> Iterator[ListedInput]:
    held = [_PIECE.decode(listed.pin) for listed in request.held]
    rows, checksum = (sum(piece.totals[place] for piece in held) for place in (0, 1))
    kept: Sequence[ListedInput] = []
    with dialect_of(request.address)(request.address, settings) as database:
        if held and request.mode == "append" and settings.split_by:
            piece, kept = survey(database, held[-1].last, has_nulls=False), request.held
            if piece.key and not settings.keys_only_grow:
                refuse_late_rows(keys_then_and_now(database, piece.key, held), settings.split_by)
            is_news = bool(piece.blocks)
        else:
            piece = survey(database)
            is_news = piece.totals != (rows, checksum) or {one.relation for one in held} != {piece.relation}
        version = digest(settings, piece.relation, piece.after, str(piece.totals))
        if is_news:
            database.share_snapshot(version)
    new = ListedInput(piece_name(settings.table or "query", kept), version, msgspec.msgpack.encode(piece))
    yield from [*kept, new] if is_news else request.held


@isolated
def _peek(request: ListingRequest, settings: SqlSettings) -> Iterator[ListedInput]:
    with dialect_of(request.address)(request.address, settings) as database:
        piece = unsurveyed(database)
    yield ListedInput(settings.table or "query", UNPINNED, msgspec.msgpack.encode(piece))


@isolated
def _sample(address: str, settings: SqlSettings, version: str, piece: Piece) -> Iterator[pa.RecordBatch]:
    with dialect_of(address)(address, settings) as database:
        database.join_snapshot(version)
        yield from database.read(piece.relation.columns, f"LIMIT {_SAMPLE_ROWS}", Record(()))


@isolated
def _scan(scan: Scan) -> Iterator[pa.RecordBatch]:
    piece, rows = scan.piece, 0
    with dialect_of(scan.address)(scan.address, scan.settings) as database:
        if scan.version:
            database.join_snapshot(scan.version)
        order = piece.relation.order if piece.key is None else ()
        if key := scan.settings.split_by:
            order = tuple(dict.fromkeys([database.quote(key), *database.tie_breakers(piece.relation)]))
        ordering = f" ORDER BY {', '.join(order)}" if order else ""
        statements = [where + ordering for where in filters(database, piece)]
        for clauses in statements:
            for batch in database.read(scan.columns, clauses, scan.schema):
                rows += len(batch)
                yield batch
        if not scan.version:
            return
        expected, _ = piece.totals
        is_one_version = scan.is_whole and (database.has_transactions or len(statements) == 1)
        if rows == expected and (is_one_version or database.is_in_snapshot(piece.relation)):
            return
        if not has_same_rows(database, piece):
            if piece.key:  # One stream with no key is a snapshot of its own.
                raise_changed(scan.address)
        elif rows != expected:
            raise TransientError(f"{scan.address} sent {rows:,} rows of a result that has {expected:,}")
