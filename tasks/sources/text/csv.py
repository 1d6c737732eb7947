"""CSV and TSV files. Arrow's parser cuts the cells, and we choose their types, so that nothing is mangled."""

import codecs
import collections
import csv
import functools
import io
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardmill.storage import arrays
from shardmill.storage.conform import schema_of
from shardmill.storage.encode import texts
from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.types import MAX_COLUMNS, NULL, Record
from shardmill.tasks.sources.base import Constant, Reading
from shardmill.tasks.sources.stream import Outline
from shardmill.tasks.sources.text.base import Block, Extent, Grammar, TextSourceBase, sample_bytes
from shardmill.tasks.sources.text.cells import parse_as, parse_columns
from shardmill.tasks.sources.text.dialect import CsvSettings, Dialect, sniff
from shardmill.tasks.sources.text.quoting import CsvGrammar
from shardmill.tasks.sources.text.spelling import why_text

csv.field_size_limit(2 * CsvGrammar.longest_record)

_USUAL_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_HEAD_LINES = 70
_HEAD_BYTES = 4 << 20  # Past this, fewer lines must do.
_BYTES_PER_COLUMN = 4 << 10  # Wide files need larger blocks, for each column of each has a cost.


class CsvSource(TextSourceBase):
    sentence = "A row is one record of a file."
    settings_type = CsvSettings
    settings: CsvSettings

    def outline(self, file: InputFile) -> Outline:
        usual = next((mark for end, mark in _USUAL_DELIMITERS.items() if end in file.name.lower()[-9:]), ",")
        with self.open(file) as stream:
            head, is_whole = self._head(stream, sample_bytes(file))
            text = head.decode("utf-8-sig")
        if "\0" in text[:4]:
            raise InputError("it holds NUL bytes: if it is text, give --reader-option encoding=utf-16-le")
        if not (found := sniff(text, self.settings, usual)):
            raise InputError("it has no header and no rows: check the file, and any skip_rows")
        dialect, notes = found
        self._check_names(dialect)
        dialect.body = len(text[: dialect.body].encode()) + 3 * head.startswith(codecs.BOM_UTF8)
        sample = head[dialect.body :]
        if not is_whole:
            sample = sample[: self._grammar(dialect).last_end(sample)]
        batch = self._batch(file, Block(dialect.body, sample), dialect, Reading(b"", Record(())))
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if column.type == pa.large_string() and not self.settings.types.keys() & {name, "*"}:
                cells = (cell.strip() for cell in column[:_HEAD_LINES].to_pylist())
                values = [cell for cell in cells if cell and cell not in self.settings.nulls]
                notes += why_text(name, values, dialect.spelling)
        can_split = self.settings.split and not self.settings.escape
        nbytes, detail = self.measure(
            file, msgspec.msgpack.encode(dialect), body=dialect.body, can_split=can_split
        )
        return Outline(schema_of(batch), nbytes, len(batch) if is_whole else None, detail, tuple(notes))

    def _head(self, stream: BinaryIO, size: int) -> tuple[bytes, bool]:
        """Enough whole lines to judge by, and whether they are all that there is."""
        head = b""
        lines = _HEAD_LINES + (self.settings.skip_rows or 0)
        while more := stream.read(max(size, len(head))):
            head += more
            found = head.count(b"\n") or head.count(b"\r")
            if found - head.count(b"\n#") > lines or (found > 2 and len(head) > _HEAD_BYTES):
                return head[: Grammar().last_end(head)], False
            if len(head) > CsvGrammar.longest_record:
                raise InputError("its first lines are over the limit of 64 MiB: check that it is CSV")
        return head, True

    def _check_names(self, dialect: Dialect) -> None:
        if len(dialect.names) > MAX_COLUMNS:
            raise InputError(f"it has {len(dialect.names):,} columns, past the limit of {MAX_COLUMNS:,}")
        if unknown := self.settings.types.keys() - {*dialect.names, "*"}:
            raise InputError(f"it has no column {min(unknown)!r}, which the reader option types names")

    def _grammar(self, dialect: Dialect) -> CsvGrammar:
        return CsvGrammar(dialect.delimiter, self.settings.quote, self.settings.escape, spaced=dialect.spaced)

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        extent = msgspec.msgpack.decode(detail, type=Extent)
        dialect = msgspec.msgpack.decode(extent.notes, type=Dialect)
        if dialect.preamble and not extent.start:
            yield Constant(file.name, "@preamble", texts([dialect.preamble]))
        size = min(max(1 << 20, len(dialect.names) * _BYTES_PER_COLUMN), 16 << 20)
        with self.open(file) as stream:
            blocks = functools.partial(self.blocks, stream, grammar=self._grammar(dialect), skip=dialect.body)
            try:
                for block in blocks(extent, size=size):
                    yield self._batch(file, block, dialect, reading)
            except InputError:
                if extent.start:  # If the cut before this extent was wrong, that is the fault to report.
                    collections.deque(blocks(Extent(stop=extent.start, step=extent.step)), 0)
                raise

    def _batch(self, file: InputFile, block: Block, dialect: Dialect, reading: Reading) -> pa.RecordBatch:
        cells = None if self.reference else self._cut_quickly(block.data, dialect)
        cells = cells or self._cut(file, block, dialect)
        if len(cells) > 1 and not self.settings.keep_empty_rows:
            cells = _without_empty_rows(cells)
        hints = dict(reading.schema.fields)
        columns = {
            name: column
            for place, (name, column) in enumerate(zip(dialect.names, cells, strict=True))
            if (place < dialect.named or name in hints or pc.any(_filled(column)).as_py())
            and (reading.columns is None or name in reading.columns or not place)
        }
        spelling, chosen = dialect.spelling, self.settings.chosen_types()
        inferred = [] if "*" in chosen else [name for name in columns if name not in chosen]
        parsed = parse_columns(
            [columns[n] for n in inferred], [hints.get(n, NULL) for n in inferred], spelling
        )
        typed = dict(zip(inferred, parsed, strict=True))
        for name in columns.keys() - typed.keys():
            try:
                typed[name] = parse_as(columns[name], chosen.get(name) or chosen["*"], spelling)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(f"the column {name!r} is not of the type given in types: {error}") from None
        return pa.RecordBatch.from_arrays([typed[name] for name in columns], list(columns))

    def _cut_quickly(self, data: bytes, dialect: Dialect) -> list[pa.Array] | None:
        """The cells of well-formed records, column by column; None if any is not."""
        comment = self.settings.comment.encode()
        if dialect.delimiter == " " or (comment and comment in data) or data.startswith(codecs.BOM_UTF8):
            return None
        if not self._grammar(dialect).is_regular(data):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=dialect.names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=self.settings.quote or False,
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(dialect.names, pa.large_string())),
            )
        except pa.ArrowInvalid:
            return None
        cells = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table]
        return [pc.ascii_ltrim(column, " ") for column in cells] if dialect.spaced else cells

    def _cut(self, file: InputFile, block: Block, dialect: Dialect) -> list[pa.Array]:
        """The same through Python's parser, which copes with more and can tell where a fault is."""
        width, settings = len(dialect.names), self.settings
        lines = io.StringIO(block.data.decode(), newline="")
        reader = settings.reader(lines, dialect.delimiter, spaced=dialect.spaced, strict=True)
        rows, line = [], 0

        def fault(problem: str) -> InputError:
            return InputError(f"line {self.line_at(file, block.offset) + line:,} {problem}")

        try:
            for row in reader:
                if row and not (settings.comment and row[0].startswith(settings.comment)):
                    if len(row) == width:
                        rows.append(row)
                    elif "".join(row).strip():
                        if "".join(row[width:]).strip() or (len(row) < dialect.named and not settings.pad):
                            raise fault(_misshapen(len(row), dialect))
                        rows.append([*row, *[""] * width][:width])
                line = reader.line_num
        except csv.Error:
            raise fault(
                "has a quote that is never closed, or text after a closing quote: check that the file is "
                "whole, or give --reader-option escape='\\' if quotes are escaped with a backslash, "
                "or quote= if they are only text"
            ) from None
        return [texts(column) for column in zip(*rows, strict=True)] or [texts([])] * width


def _misshapen(count: int, dialect: Dialect) -> str:
    cells = f"has {count} cell{'s' * (count > 1)} where the header has {dialect.named}"
    if count < dialect.named:
        return (
            f"{cells}: check that the file is whole, or give --reader-option pad=true to fill short lines, "
            "or comment=X to skip those that begin with X"
        )
    return f"{cells}: quote any value that holds {dialect.delimiter!r}, or give --reader-option delimiter=X"


def _filled(column: pa.Array) -> pa.Array:
    return pc.binary_length(column).cast(pa.bool_())


def _without_empty_rows(cells: list[pa.Array]) -> list[pa.Array]:
    """A spreadsheet saves a blank line as a row of delimiters."""
    kept = np.zeros(len(cells[0]), bool)
    for column in cells:
        kept |= arrays.unwrap(_filled(column), bool)
        if kept.all():
            return cells
    return [column.filter(arrays.wrap(kept)) for column in cells]
