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
from shardmill.tasks.formats.databases.sql.dialect import SqlColumn, SqlSettings, database_class, decimal_type
from shardmill.tasks.formats.databases.sql.ranges import (
    KeyRange,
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
_RANGE = msgspec.msgpack.Decoder(KeyRange)


class SplitRead(msgspec.Struct, frozen=True):
    """One read of a split."""

    address: str
    settings: SqlSettings
    version: str  # Empty to read the rows as they are now, unchecked.
    key_range: KeyRange
    columns: list[SqlColumn]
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
        is_peek = request.mode == "peek" and database_class(request.address).has_transactions
        lister = _peek if is_peek and not self.settings.split_by else _list
        return list(_isolated_if_needed(request.address, lister)(request, self.settings))

    def outline(self, file: InputFile) -> Outline:
        key_range = _RANGE.decode(file.pin)
        sample = _isolated_if_needed(file.address, _sample)(
            file.address, self.settings, file.stamp, key_range
        )
        found = [(schema_of(batch), batch.nbytes, len(batch)) for batch in sample]
        schema = unify_schemas([schema for schema, _, _ in found], self.settle)
        row_bytes = sum(nbytes for _, nbytes, _ in found) / max(1, sum(rows for _, _, rows in found))
        rows, _ = key_range.totals
        # With no key, one statement reads whatever rows there then are.
        return Outline(schema, int(rows * row_bytes), rows if key_range.key else None)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        blocks = _RANGE.decode(file.pin).blocks
        if not outline.rows:
            return [Split.of(outline.nbytes, outline.rows, msgspec.msgpack.encode((0, len(blocks))))]
        row_bytes, start, splits = outline.nbytes / outline.rows, 0, []
        for group in in_batches(blocks, lambda block: int(block.rows * row_bytes), size):
            rows, edges = sum(block.rows for block in group), (start, start := start + len(group))
            splits.append(Split.of(int(rows * row_bytes), rows, msgspec.msgpack.encode(edges)))
        return splits

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        whole = _RANGE.decode(file.pin)
        key_range, every = whole.between(*msgspec.msgpack.decode(detail)), whole.relation.columns
        is_wanted = self.keeps if reading.columns is None else reading.columns.__contains__
        columns = [column for column in every if is_wanted(column.name)] or [every[0]]
        # `verify` compares the rows themselves.
        version = "" if self.reference or file.stamp == UNPINNED else file.stamp
        read = SplitRead(
            file.address, self.settings, version, key_range, columns, reading.schema, key_range == whole
        )
        with retrying(file.address):
            yield from _isolated_if_needed(file.address, _read)(read)

    def settle(self, types: frozenset[Type]) -> Type:
        """Choose a type for SQLite's mixed columns, and for numbers that have outgrown their decimal type."""
        arrows = [kind.arrow for kind in types if isinstance(kind, Scalar)]
        decimals = list(filter(pa.types.is_decimal, arrows))
        if decimals and len(decimals) + sum(map(pa.types.is_integer, arrows)) == len(types):
            digits, scale = max(one.precision for one in decimals), max(one.scale for one in decimals)
            return scalar(decimal_type(digits, scale))
        return BYTES if BYTES in types else settle_inferred(types)


def _isolated_if_needed(address: str, generator: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """Return an `isolated` generator, or its plain form if the client survives a fork.

    PostgreSQL's must run in the worker itself, whose connection then holds the snapshot.
    """
    return generator.__wrapped__ if database_class(address).survives_fork else generator  # type: ignore[attr-defined]


@isolated
def _list(request: ListingRequest, settings: SqlSettings) -> Iterator[ListedInput]:
    """Yield the held inputs if nothing has changed, and otherwise a new one, after them for an append."""
    held = [_RANGE.decode(listed.pin) for listed in request.held]
    rows, checksum = (sum(key_range.totals[place] for key_range in held) for place in (0, 1))
    kept: Sequence[ListedInput] = []
    with database_class(request.address)(request.address, settings) as database:
        if held and request.mode == "append" and settings.split_by:
            key_range, kept = survey(database, held[-1].last, has_nulls=False), request.held
            if key_range.key and not settings.keys_only_grow:
                refuse_late_rows(keys_then_and_now(database, key_range.key, held), settings.split_by)
            has_changed = bool(key_range.blocks)
        else:
            key_range = survey(database)
            has_changed = key_range.totals != (rows, checksum) or {one.relation for one in held} != {
                key_range.relation
            }
        version = digest(settings, key_range.relation, key_range.after, str(key_range.totals))
        if has_changed:
            database.share_snapshot(version)
    new = ListedInput(piece_name(settings.table or "query", kept), version, msgspec.msgpack.encode(key_range))
    yield from [*kept, new] if has_changed else request.held


@isolated
def _peek(request: ListingRequest, settings: SqlSettings) -> Iterator[ListedInput]:
    with database_class(request.address)(request.address, settings) as database:
        key_range = unsurveyed(database)
    yield ListedInput(settings.table or "query", UNPINNED, msgspec.msgpack.encode(key_range))


@isolated
def _sample(
    address: str, settings: SqlSettings, version: str, key_range: KeyRange
) -> Iterator[pa.RecordBatch]:
    with database_class(address)(address, settings) as database:
        database.join_snapshot(version)
        yield from database.read(key_range.relation.columns, f"LIMIT {_SAMPLE_ROWS}", Record(()))


@isolated
def _read(read: SplitRead) -> Iterator[pa.RecordBatch]:
    """Yield a split's rows, and then raise an error unless they were all of the version that was listed."""
    key_range, rows = read.key_range, 0
    with database_class(read.address)(read.address, read.settings) as database:
        if read.version:
            database.join_snapshot(read.version)
        order = key_range.relation.order if key_range.key is None else ()
        if key := read.settings.split_by:
            order = tuple(dict.fromkeys([database.quote(key), *database.tie_breakers(key_range.relation)]))
        ordering = f" ORDER BY {', '.join(order)}" if order else ""
        statements = [where + ordering for where in filters(database, key_range)]
        for clauses in statements:
            for batch in database.read(read.columns, clauses, read.schema):
                rows += len(batch)
                yield batch
        if not read.version:
            return
        expected, _ = key_range.totals
        is_one_version = read.is_whole and (database.has_transactions or len(statements) == 1)
        if rows == expected and (is_one_version or database.is_in_snapshot(key_range.relation)):
            return
        if not has_same_rows(database, key_range):
            if key_range.key:  # One stream with no key is a snapshot of its own.
                raise_changed(read.address)
        elif rows != expected:
            raise TransientError(f"{read.address} sent {rows:,} rows of a result that has {expected:,}")
