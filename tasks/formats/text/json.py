"""JSON Lines, and JSON files that hold an array of records or one document."""

import codecs
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.json

from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.sizes import least_bytes, most_rows
from shardmill.storage.columns.types import List, Record, Type, arrow_schema, arrow_type
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import MAX_DEPTH, from_records, has_huge_floats, in_chunks
from shardmill.tasks.formats.text.blocks import (
    BLOCK_BYTES,
    SMALL_FILE_BYTES,
    Grammar,
    LineError,
    TextRange,
    TextReaderBase,
    TextSettings,
    sample_bytes,
)
from shardmill.tasks.formats.text.json_text import Document, decode_lines
from shardmill.tasks.readers.base import Reading
from shardmill.tasks.readers.stream import Outline

_LINES, _DOCUMENT = b"lines", b"document"
_NAMED_FOR_LINES = re.compile(r"\.(jsonl|ndjson|jsonlines)(\.\w+)?$", re.IGNORECASE)
# With every digit as 0 and all else but a point as a space, an integer that a float may round has this in it.
_DIGITS = bytes(
    ord("0" if chr(code) in "0123456789" else "." if chr(code) == "." else " ") for code in range(256)
)
_LONG_INTEGER = b" " + b"0" * 16


class JsonSettings(TextSettings, frozen=True):
    field: str = ""  # The key of each document under which its rows are.


class JsonReader(TextReaderBase):
    sentence = "A row is one line of JSON Lines, one element of a JSON array, or else a whole document."
    settings_type = JsonSettings
    settings: JsonSettings

    _guess: Outline | None = None  # Of the latest file that was sampled. Small files reuse it.

    def outline(self, file: InputFile) -> Outline:
        with self.open(file) as stream:
            form = _form(stream, file.name)
            nbytes, detail = self.measure(file, stream, form, can_split=form == _LINES)
        if self._guess and self._guess.schema.fields and file.size <= SMALL_FILE_BYTES:
            return msgspec.structs.replace(self._guess, nbytes=nbytes, detail=detail)
        rows: list[Any] = next(self._values(file, TextRange(form), sample_bytes(file), Record(())), [])
        notes = []
        if form == _DOCUMENT and len(rows) == 1 and isinstance(rows[0], dict) and not self.settings.field:
            tables = [key for key, value in rows[0].items() if _is_table(value)]
            notes = [
                f"A document holds records: the reader option field={key} makes rows of them."
                for key in tables
            ]
        schema = unify_schemas(list(map(schema_of, self._batches(rows, Record(())))), self.settle)
        self._guess = Outline(schema, nbytes, None, detail, tuple(notes))
        return self._guess

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        for rows in self._values(
            file, msgspec.msgpack.decode(detail, type=TextRange), BLOCK_BYTES, reading.schema
        ):
            yield from (
                self._batches(rows, reading.schema, reading.columns) if isinstance(rows, list) else [rows]
            )

    def _batches(
        self, rows: list[Any], schema: Record, wanted: frozenset[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        records = [row if type(row) is dict else {"value": row} for row in rows]
        if wanted is not None or self.options.include or self.options.exclude:
            names = {name for row in records for name in row} if wanted is None else wanted
            kept = {name for name in names if self.keeps(name) or not schema.fields}
            records = [{name: value for name, value in row.items() if name in kept} for row in records]
        return (from_records(chunk, lenient=True, hint=schema) for chunk in in_chunks(records, schema))

    def _values(self, file: InputFile, text_range: TextRange, size: int, schema: Record) -> Iterator[Any]:
        """Yield lists of rows, or batches where Arrow's parser can make them in the job's schema."""
        offset = 0
        is_quick = schema.fields and not self.reference and not self.settings.field
        quickly = (
            functools.partial(_parse_quickly, schema=schema, form=text_range.syntax) if is_quick else None
        )
        try:
            with self.open(file) as stream:
                if text_range.syntax == _DOCUMENT:
                    for found in filter(len, Document(stream, size, quickly).values()):
                        yield self._rows(found) if isinstance(found, list) else found
                    return
                for offset, data, *_ in self.blocks(stream, text_range, Grammar(), size):  # noqa: B007
                    batch = quickly(data) if quickly else None
                    yield self._rows(decode_lines(data)) if batch is None else batch
        except LineError as error:
            raise self.locate(file, offset, error) from None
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


def _form(stream: BinaryIO, name: str) -> bytes:
    """Tell from a file's start whether it has a value on each line, or must be read as a document."""
    head = stream.read(2 << 10)
    if head.count(b"\n") < 2:
        head += stream.read(256 << 10)
    first, newline, rest = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if not rest.strip():
        # In a file named for lines, a lone array is a row like any other, unless it is one of records.
        is_row = first.startswith(b"{") or (_NAMED_FOR_LINES.search(name) and b"{" not in first)
        return _LINES if newline and is_row else _DOCUMENT
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return _DOCUMENT
    return _LINES


def _parse_quickly(data: bytes, schema: Record, form: bytes) -> pa.RecordBatch | None:
    """Parse lines with Arrow. None if they have other keys or types than the schema, or might be rounded."""
    # Arrow fills in every absent key of every row, so short rows of a wide schema would take gigabytes.
    most = most_rows(least_bytes(schema))
    if len(data) // len(b"{},") > most and data.count(b"\n" if form == _LINES else b"{") > most:
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            _parse_options(schema),
        )
        (batch,) = table.to_batches()
        batch.validate(full=True)
    except (ValueError, pa.ArrowException):
        return None
    if any(map(has_huge_floats, batch.columns)) and _LONG_INTEGER in data.translate(_DIGITS):
        return None
    return batch if batch.schema == arrow_schema(schema) else conform_batch(batch, schema)


@functools.lru_cache(maxsize=4)
def _parse_options(schema: Record) -> pyarrow.json.ParseOptions:
    return pyarrow.json.ParseOptions(
        explicit_schema=pa.schema(list(_parsed_type(schema))),
        unexpected_field_behavior="error",
        newlines_in_values=True,
    )


def _parsed_type(kind: Type) -> pa.DataType:
    """Return the type to ask of Arrow's JSON parser, which cannot make large lists."""
    if isinstance(kind, List):
        return pa.list_(_parsed_type(kind.element))
    if isinstance(kind, Record):
        return pa.struct([(name, _parsed_type(field)) for name, field in kind.fields])
    return arrow_type(kind)
