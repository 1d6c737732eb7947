"""Read CSV and TSV files. A library parses the cells, and we choose their types, so that none is altered."""

import codecs
import collections
import functools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import MAX_COLUMNS, NULL, TEXT, Record, Type
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.text.agreement import check_headers, with_units
from shardmill.tasks.formats.text.arrow_csv import parse_cells, parse_typed
from shardmill.tasks.formats.text.blocks import (
    BLOCK_BYTES,
    SMALL_FILE_BYTES,
    Grammar,
    LineError,
    TextBlock,
    TextRange,
    TextReaderBase,
    count_lines,
    sample_bytes,
)
from shardmill.tasks.formats.text.cells import first_misfit, parse_as, parse_columns, parse_local_dates
from shardmill.tasks.formats.text.csv_settings import CsvSettings
from shardmill.tasks.formats.text.dialect import Dialect, dialect_of, sniff, sniff_plain
from shardmill.tasks.formats.text.empty_rows import are_filled, without_empty_rows, without_padding
from shardmill.tasks.formats.text.python_csv import parse_cells_in_python
from shardmill.tasks.formats.text.quoting import CsvGrammar
from shardmill.tasks.formats.text.spelling import why_text
from shardmill.tasks.readers.base import Constant, Layout, Probed, Reading, Split
from shardmill.tasks.readers.format import COMPRESSED_SUFFIX
from shardmill.tasks.readers.lookalikes import HEAD_BYTES, refuse_lookalike
from shardmill.tasks.readers.stream import Outline

_USUAL_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_HEAD_LINES = 70
_HEAD_BYTES = 4 << 20  # Past this, fewer lines must do.
_BYTES_PER_COLUMN = 4 << 10  # Wide files need larger blocks, for each column of each has a cost.


class CsvReader(TextReaderBase):
    settings_type = CsvSettings
    settings: CsvSettings

    @functools.cached_property
    def _guesses(self) -> dict[bytes, tuple[Record, tuple[str, ...]]]:
        """The schema and notes guessed for each dialect. Further small files of that dialect reuse them."""
        return {}

    def outline(self, file: InputFile) -> Outline:
        with self.open(file) as stream:
            head, is_whole = self._head(stream, sample_bytes(file))
            dialect, notes = self._sniff(file, head)
            key, can_split = msgspec.msgpack.encode(dialect), self.settings.split and not self.settings.escape
            nbytes, detail = self.measure(file, stream, key, body=dialect.body, can_split=can_split)
            if file.size > SMALL_FILE_BYTES or key not in self._guesses:
                sample = head[dialect.body :]
                if not is_whole:
                    sample = sample[: self._grammar(dialect).last_end(sample)[0]]
                lenient = msgspec.structs.replace(dialect, keeps_empty_rows=True)
                batch = self._batch(file, TextBlock(dialect.body, sample), lenient, Reading(b"", Record(())))
                if is_whole and not len(batch):
                    return Outline(schema_of(batch), 0, 0, detail, tuple(notes))
                self._guesses[key] = schema_of(batch), tuple(self._why_text(file, batch, dialect))
        schema, reasons = self._guesses[key]
        return Outline(schema, nbytes, None, detail, (*notes, *reasons))

    def _sniff(self, file: InputFile, head: bytes) -> tuple[Dialect, list[str]]:
        notes: list[str] = []
        refuse_lookalike(head[:HEAD_BYTES], "csv")
        if not (dialect := sniff_plain(head, self.settings)):
            text, name = head.decode("utf-8-sig"), COMPRESSED_SUFFIX.sub("", file.name.lower())
            if "\0" in text[:4]:
                raise InputError("it holds NUL bytes: if it is text, give --reader-option encoding=utf-16-le")
            if not (
                found := sniff(
                    text, self.settings, _USUAL_DELIMITERS.get(name[-4:], ","), self.options.revision
                )
            ):
                raise InputError("it has no header and no rows: check the file, and any skip_rows")
            dialect, notes = found
            dialect.body += len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        if len(dialect.names) > MAX_COLUMNS:
            raise InputError(f"it has {len(dialect.names):,} columns, past the limit of {MAX_COLUMNS:,}")
        if unknown := self.settings.types.keys() - {*dialect.names, "*"}:
            raise InputError(f"it has no column {min(unknown)!r}, which the reader option types names")
        return dialect, notes

    def _why_text(self, file: InputFile, batch: pa.RecordBatch, dialect: Dialect) -> Iterator[str]:
        """Yield a note for each column of a sample that stays text though it looks like numbers or dates."""
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if column.type == pa.large_string() and not self.settings.types.keys() & {name, "*"}:
                cells = (cell.strip() for cell in column[:_HEAD_LINES].to_pylist())
                values = [cell for cell in cells if cell and cell not in self.settings.nulls]
                notes = list(why_text(name, values, dialect.spelling))
                start = _parse(name, NULL, dialect, column[:_HEAD_LINES]).type
                is_late = not notes and start not in (column.type, pa.null())
                yield from [_late_cell(file, name, NULL, dialect, column)] if is_late else notes

    def why_wider(self, file: InputFile, split: Split, batch: pa.RecordBatch, schema: Record) -> list[str]:
        dialect, hints = dialect_of(split.detail), dict(schema.fields)
        return [
            _late_cell(file, name, hints[name], dialect, column)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            if column.type == TEXT.arrow and hints.get(name, NULL) not in (NULL, TEXT)
        ]

    def check_append(self, stored: Record, wider: Record) -> None:
        texts_now = {name for name, kind in wider.fields if kind == TEXT}
        lost = [name for name, kind in stored.fields if kind == NULL and name in texts_now]
        if lost and self.options.revision > 1:
            raise UsageError(
                f"the column {lost[0]!r} holds text in the new files, but its cells so far (empty, or marks "
                "such as NA) were stored as nulls: convert all the files again with --mode overwrite"
            )

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if self.options.revision > 1 and self.settings.header is None and not self.settings.names:
            check_headers(files)
        layout = super().arrange(files, earlier)
        return layout if self.options.align == "none" else with_units(layout, files, self.keeps)

    def _head(self, stream: BinaryIO, size: int) -> tuple[bytes, bool]:
        """Read enough whole lines to work out the dialect. Also tell whether they are the whole file."""
        head = b""
        lines = _HEAD_LINES + (self.settings.skip_rows or 0)
        while more := stream.read(max(size, len(head))):
            head += more
            found = count_lines(head)
            remarks = head.count(b"\n#") if b"#" in head else 0
            if found - remarks > lines or (found > 2 and len(head) > _HEAD_BYTES):
                return head[: Grammar().last_end(head)[0]], False
            if len(head) > CsvGrammar.longest_record:
                raise InputError("its first lines are over the limit of 64 MiB: check that it is CSV")
        return head, True

    def _grammar(self, dialect: Dialect) -> CsvGrammar:
        return CsvGrammar(dialect.delimiter, self.settings.quote, self.settings.escape, spaced=dialect.spaced)

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        text_range = msgspec.msgpack.decode(detail, type=TextRange)
        dialect = dialect_of(detail)
        if dialect.preamble and not text_range.start:
            yield Constant(file.name, "@preamble", texts([dialect.preamble]))
        for name, unit in dialect.units.items() if not text_range.start else ():
            yield Constant(file.name, f"{name}@units", texts([unit]))
        size = min(max(BLOCK_BYTES, len(dialect.names) * _BYTES_PER_COLUMN), 16 << 20)
        with self.open(file) as stream:
            blocks = functools.partial(self.blocks, stream, grammar=self._grammar(dialect), skip=dialect.body)
            try:
                for block in blocks(text_range, size=size):
                    if block.is_last and not dialect.keeps_empty_rows and not self.settings.empty_rows:
                        block, padding = without_padding(block, dialect)
                        if padding:
                            yield Constant(file.name, "@empty_rows", arrays.wrap(np.array([padding])))
                    yield self._batch(file, block, dialect, reading)
            except InputError:
                if text_range.start:  # If the cut before this range was wrong, that is the fault to report.
                    collections.deque(blocks(TextRange(stop=text_range.start, step=text_range.step)), 0)
                raise

    def _batch(self, file: InputFile, block: TextBlock, dialect: Dialect, reading: Reading) -> pa.RecordBatch:
        """Parse a block in the quickest way that is exact for it."""
        settings, cells = self.settings, None
        if not self.reference and self._suits_arrow(block, dialect):
            if not settings.types and (batch := parse_typed(block.data, dialect, settings.quote, reading)):
                return batch
            cells = parse_cells(block.data, dialect, settings.quote)
        try:
            cells = cells or parse_cells_in_python(block.data, dialect, settings)
            if not dialect.keeps_empty_rows:
                cells = without_empty_rows(cells, block.data, may_drop=bool(settings.empty_rows))
        except LineError as error:
            raise self.locate(file, block.offset, error) from None
        return self._typed(cells, dialect, reading)

    def _typed(self, cells: list[pa.Array], dialect: Dialect, reading: Reading) -> pa.RecordBatch:
        """Give each wanted column its type. One with no name and nothing in it is left out."""
        hints, spelling, chosen = dict(reading.schema.fields), dialect.spelling, self.settings.chosen_types()
        columns = {
            name: column
            for place, (name, column) in enumerate(zip(dialect.names, cells, strict=True))
            if (place < dialect.named or name in hints or are_filled(column).any())
            and (reading.columns is None or name in reading.columns or not place)
        }
        inferred = [name for name in columns if not (chosen.keys() & {name, "*"} or name in dialect.dates)]
        parsed = parse_columns(
            [columns[n] for n in inferred], [hints.get(n, NULL) for n in inferred], spelling
        )
        typed = dict(zip(inferred, parsed, strict=True))
        for name in columns.keys() & dialect.dates.keys():
            typed[name] = _parse(name, hints.get(name, NULL), dialect, columns[name])
        for name in columns.keys() - typed.keys():
            try:
                typed[name] = parse_as(columns[name], chosen.get(name) or chosen["*"], spelling)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(f"the column {name!r} is not of the type given in types: {error}") from None
        return pa.RecordBatch.from_arrays([typed[name] for name in columns], list(columns))

    def _suits_arrow(self, block: TextBlock, dialect: Dialect) -> bool:
        """Whether Arrow's parser reads these records just as Python's does."""
        data, comment = block.data, self.settings.comment.encode()
        if dialect.delimiter == " " or (comment and comment in data) or data.startswith(codecs.BOM_UTF8):
            return False
        return self._grammar(dialect).is_regular(data) if block.is_regular is None else block.is_regular


def _parse(name: str, hint: Type, dialect: Dialect, cells: pa.Array) -> pa.Array:
    if pattern := dialect.dates.get(name):
        return parse_local_dates(cells, hint, dialect.spelling, pattern)
    return parse_columns([cells], [hint], dialect.spelling)[0]


def _late_cell(file: InputFile, name: str, hint: Type, dialect: Dialect, cells: pa.Array) -> str:
    """Word a note that names the first cell which keeps a column from having another type."""
    cell = first_misfit(cells, functools.partial(_parse, name, hint, dialect))
    return (
        f"The column {name!r} stays text: {file.name} holds {cell[:40]!r} in it. "
        "The reader option nulls=A,B names the marks of missing values."
    )
