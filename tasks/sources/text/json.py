"""JSON Lines, and JSON files that hold an array of records or one document."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from shardmill.storage import arrays
from shardmill.storage.conform import conform_batch, schema_of
from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.types import List, Record, Type, arrow_type
from shardmill.storage.values import EXACT_IN_FLOAT, MAX_DEPTH, from_records
from shardmill.tasks.sources.base import Reading
from shardmill.tasks.sources.stream import Outline
from shardmill.tasks.sources.text.base import (
    BLOCK_BYTES,
    Extent,
    Grammar,
    TextSettings,
    TextSourceBase,
    record_too_long,
    sample_bytes,
)

_LINES, _DOCUMENT = b"lines", b"document"
_SPACE = re.compile(r"[ \t\r\n\x1e\ufeff]*")  # With the marks that begin joined files and JSON sequences.
_MARGIN = 32  # A value or a fault this near the end of what has been read may only be cut off.


class JsonSettings(TextSettings, frozen=True):
    field: str = ""  # The key of each document under which its rows are.


class _Fault(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


class JsonSource(TextSourceBase):
    sentence = "A row is one line of JSON Lines, one element of a JSON array, or else a whole document."
    settings_type = JsonSettings
    settings: JsonSettings

    def outline(self, file: InputFile) -> Outline:
        size = sample_bytes(file)
        with self.open(file) as stream:
            form = _form(stream.read(max(size, 64 << 10)))
        rows: list[Any] = next(self._values(file, Extent(form), size, Record(())), [])
        notes = []
        if len(rows) == 1 and isinstance(rows[0], dict) and not self.settings.field:
            tables = [key for key, value in rows[0].items() if _is_table(value)]
            notes = [
                f"The reader option field={key} makes a row of each of its records." for key in tables[:1]
            ]
        nbytes, detail = self.measure(file, form, can_split=form == _LINES)
        schema = schema_of(self._batch(rows, Record(())))
        return Outline(schema, nbytes, None, detail, tuple(notes) if form == _DOCUMENT else ())

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        for rows in self._values(
            file, msgspec.msgpack.decode(detail, type=Extent), BLOCK_BYTES, reading.schema
        ):
            yield self._batch(rows, reading.schema, reading.columns) if isinstance(rows, list) else rows

    def _batch(self, rows: list[Any], schema: Record, wanted: frozenset[str] | None = None) -> pa.RecordBatch:
        records = [row if type(row) is dict else {"value": row} for row in rows]
        if wanted is not None or self.options.include or self.options.exclude:
            names = {name for row in records for name in row} if wanted is None else wanted
            kept = {name for name in names if self.keeps(name) or not schema.fields}
            records = [{name: value for name, value in row.items() if name in kept} for row in records]
        return from_records(records, lenient=True, hint=schema)

    def _values(self, file: InputFile, extent: Extent, size: int, schema: Record) -> Iterator[Any]:
        """Lists of rows, or batches where Arrow's parser can make them in the job's schema."""
        offset = 0
        is_quick = bool(schema.fields) and not self.reference and not self.settings.field
        try:
            with self.open(file) as stream:
                if extent.notes == _DOCUMENT:
                    yield from filter(None, map(self._rows, _Document(stream, size).values()))
                    return
                for offset, data in self.blocks(stream, extent, Grammar(), size):  # noqa: B007
                    batch = _parse_quickly(data, schema) if is_quick else None
                    yield self._rows(_lines(data)) if batch is None else batch
        except _Fault as fault:
            line = self.line_at(file, offset) + fault.line - 1
            raise InputError(
                f"line {line:,} is not valid JSON ({fault.problem}): "
                "check that the file is whole, and has no comments or trailing commas"
            ) from None
        except RecursionError:
            raise InputError(f"it is nested over {MAX_DEPTH} levels deep, which is the limit") from None

    def _rows(self, values: list[Any]) -> list[Any]:
        if not (field := self.settings.field):
            return values
        if not all(isinstance(value, dict) and isinstance(value.get(field), list) for value in values):
            raise InputError(f"it has no array under the key {field!r}, which the reader option field names")
        return [row for value in values for row in value[field]]


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _form(head: bytes) -> bytes:
    first, newline, rest = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if not rest.strip():
        return _LINES if newline and first.startswith(b"{") else _DOCUMENT
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return _DOCUMENT
    return _LINES


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"an object has the key {key!r} twice, so one value would be lost: remove one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _skip_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _lines(data: bytes) -> list[Any]:
    text, values, at = data.decode(), [], 0
    try:
        while (at := _skip_space(text, at)) < len(text):
            value, at = _DECODER.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise _Fault(text.count("\n", 0, at) + 1, error.msg.lower()) from None
    return values


class _Document:
    """Reads values in bounded memory: one after another, with an outermost array giving its elements."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._text, self._at, self._lines_before, self._has_ended = "", 0, 0, False
        self._read: list[Any] = []

    def values(self) -> Iterator[list[Any]]:
        while mark := (yield from self._peek()):
            if mark != "[":
                yield from self._value()
                continue
            self._at += 1
            while (yield from self._peek()) != "]":
                yield from self._value()
                if (mark := (yield from self._peek())) not in (",", "]"):
                    raise self._fault(self._at, "expecting ',' or ']'")
                self._at += mark == ","
            self._at += 1
        yield self._read

    def _peek(self) -> Any:
        while (at := _skip_space(self._text, self._at)) == len(self._text) and not self._has_ended:
            self._at = at
            yield from self._refill()
        self._at = at
        return self._text[at : at + 1]

    def _value(self) -> Iterator[list[Any]]:
        while True:
            safe = len(self._text) - _MARGIN
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < safe or self._has_ended:
                    self._read.append(value)
                    self._at = end
                    return
            except json.JSONDecodeError as error:
                if self._has_ended or (error.pos < safe and not error.msg.startswith("Unterminated")):
                    raise self._fault(error.pos, error.msg.lower()) from None
            yield from self._refill()

    def _refill(self) -> Iterator[list[Any]]:
        """Hands over the values read so far, so that a batch is as large as one read."""
        yield self._read
        self._lines_before += self._text.count("\n", 0, self._at)
        rest = self._text[self._at :]
        if len(rest) > Grammar.longest_record:
            raise record_too_long(Grammar())
        data = self._stream.read(max(self._size, 3 * len(rest)))
        self._has_ended = not data
        self._text, self._at, self._read = rest + self._decoder.decode(data, self._has_ended), 0, []

    def _fault(self, at: int, problem: str) -> _Fault:
        return _Fault(self._lines_before + self._text.count("\n", 0, at) + 1, problem)


def _parse_quickly(data: bytes, schema: Record) -> pa.RecordBatch | None:
    """The lines in just this schema; None if they have other keys or types, or anything might be rounded."""
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(list(_parsed_type(schema))), unexpected_field_behavior="error"
            ),
        )
        (batch,) = table.to_batches()
        batch.validate(full=True)
    except (ValueError, pa.ArrowException):
        return None
    return None if any(map(_may_be_rounded, batch.columns)) else conform_batch(batch, schema)


def _parsed_type(kind: Type) -> pa.DataType:
    """Arrow's parser makes no large lists."""
    if isinstance(kind, List):
        return pa.list_(_parsed_type(kind.element))
    if isinstance(kind, Record):
        return pa.struct([(name, _parsed_type(field)) for name, field in kind.fields])
    return arrow_type(kind)


def _may_be_rounded(column: pa.Array) -> bool:
    if pa.types.is_struct(column.type):
        return any(_may_be_rounded(column.field(place)) for place in range(column.type.num_fields))
    if pa.types.is_list(column.type):
        return _may_be_rounded(column.values)
    return column.type == pa.float64() and bool((np.abs(arrays.unwrap(column, "f8")) >= EXACT_IN_FLOAT).any())
