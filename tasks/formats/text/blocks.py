"""Read text in blocks of whole records, and share a large file out by ranges of its bytes."""

import codecs
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import BinaryIO, ClassVar, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import Type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import settle_inferred
from shardmill.tasks.readers.base import Split
from shardmill.tasks.readers.compression import open_stream
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

BLOCK_BYTES = 1 << 20
_WINDOW_BYTES = 256 << 10  # How far to look for the start of a record.
SMALL_FILE_BYTES = 4 << 20  # Guessing the types of each smaller file would cost more than a wrong guess.
_USUAL_RATIO = 4  # By which compressed text expands.


class TextSettings(Settings, frozen=True):
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"there is no encoding {self.encoding!r}: try cp1252 or utf-16") from None

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")


class TextRange(msgspec.Struct, array_like=True):
    """A split of a text file: the records from the first boundary after `start` to the first after `stop`."""

    syntax: bytes = b""  # How the file is written, as its reader encodes that.
    start: int = 0
    stop: int | None = None
    step: int = 0  # From one cut to the next. Where no boundary is found, the range before reads on.


class LineError(Exception):
    """A fault in a block of text. Its lines count from 1, and `TextReaderBase.locate` finds the file's."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


class TextBlock(NamedTuple):
    """Some whole records of a file."""

    offset: int  # In the file's text, as UTF-8.
    data: bytes
    is_regular: bool | None = None  # Whether its quotes follow RFC 4180, if that is known.
    is_last: bool = False  # Whether it ends the file.


class Grammar:
    """Finds where records end. This base class is for records that are lines."""

    longest_record = 512 << 20
    may_hide_newlines = False

    def last_end(self, data: bytes) -> tuple[int, bool]:
        """Find where the last whole record ends, or 0, and tell whether all the quotes are regular.

        The data must begin with a record.
        """
        return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1, True

    def first_start(self, window: bytes) -> int | None:
        """Find where a record starts, in bytes from anywhere in a file."""
        return window.find(b"\n") + 1 or None


class TextReaderBase(StreamReader):
    """What the readers of CSV, JSON and lines share: encodings, blocks of records, and splits."""

    settings_type: ClassVar[type[Settings]] = TextSettings
    settings: TextSettings

    def settle(self, types: frozenset[Type]) -> Type:
        return settle_inferred(types)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        text_range = msgspec.msgpack.decode(outline.detail, type=TextRange)
        count = math.ceil(outline.nbytes / size) if text_range.stop else 1
        if count <= 1:
            return [
                Split.of(outline.nbytes, outline.rows, msgspec.msgpack.encode(TextRange(text_range.syntax)))
            ]
        step = math.ceil((file.size - text_range.start) / count)
        edges = [0, *range(text_range.start + step, file.size, step), file.size]
        return [
            Split.of(
                outline.nbytes // count,
                None,
                msgspec.msgpack.encode(TextRange(text_range.syntax, *pair, step)),
            )
            for pair in itertools.pairwise(edges)
        ]

    def measure(
        self, file: InputFile, stream: BinaryIO, syntax: bytes = b"", *, body: int = 0, can_split: bool = True
    ) -> tuple[int, bytes]:
        """Return an outline's `nbytes` and `detail`. The file is cut only after `body` bytes."""
        can_split = can_split and stream.seekable() and body < file.size
        text_range = TextRange(syntax, body, file.size if can_split else None)
        return file.size * (1 if stream.seekable() else _USUAL_RATIO), msgspec.msgpack.encode(text_range)

    @contextlib.contextmanager
    def open(self, file: InputFile) -> Iterator[BinaryIO]:
        """Open the file's text as a stream of UTF-8, decompressed."""
        encoding = self.settings.encoding
        try:
            with open_stream(file, self.settings) as stream:
                yield (
                    stream
                    if self.settings.is_utf8
                    else pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf8")
                )
        except UnicodeError:
            raise InputError(
                f"it is not {encoding} text: give --reader-option encoding=NAME, such as cp1252 or utf-16"
            ) from None

    def blocks(
        self,
        stream: BinaryIO,
        text_range: TextRange,
        grammar: Grammar,
        size: int = BLOCK_BYTES,
        skip: int = 0,
    ) -> Iterator[TextBlock]:
        """Yield whole records, about `size` bytes at a time, after a byte-order mark or `skip` bytes."""
        offset, stop = 0, None
        if text_range.step:
            start = _boundary(stream, text_range.start, grammar) if text_range.start else 0
            if start is None:
                return
            cuts = range(text_range.stop or 0, stream.seek(0, 2), text_range.step)
            stop = next(filter(None, (_boundary(stream, cut, grammar) for cut in cuts)), None)
            offset = stream.seek(start)
        position = offset

        def read(count: int) -> bytes:
            nonlocal position
            data = stream.read(count if stop is None else max(0, min(count, stop - position)))
            position += len(data)
            return data

        data = read(size + skip)
        if not offset:
            data = data[skip:] if skip else data.removeprefix(codecs.BOM_UTF8)
            offset = position - len(data)
        end = 1
        while more := read(size if end else len(data)):
            end, is_regular = grammar.last_end(data)
            if end:
                yield TextBlock(offset, data[:end], is_regular)
            elif len(data) > grammar.longest_record:
                raise record_too_long(grammar)
            offset, data = offset + end, data[end:] + more
        if stop is not None and grammar.may_hide_newlines and grammar.last_end(data)[0] != len(data):
            raise InputError(
                "a quote is never closed, or a quoted value is so long that the file was cut inside it: "
                "mend the quote, or give --reader-option split=false"
            )
        if data:
            yield TextBlock(offset, data, None, stop is None)

    def locate(self, file: InputFile, offset: int, error: LineError) -> InputError:
        """Word a fault in the block at `offset` with its line in the file, which is read again for that."""
        line = error.line
        with self.open(file) as stream:
            while offset and (data := stream.read(min(offset, BLOCK_BYTES))):
                line, offset = line + count_lines(data), offset - len(data)
        return InputError(f"line {line:,} {error.problem}")


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def record_too_long(grammar: Grammar) -> InputError:
    hint = (
        "look for a quote that is never closed" if grammar.may_hide_newlines else "break it into smaller ones"
    )
    return InputError(f"one record is over the limit of {grammar.longest_record >> 20} MiB: {hint}")


def sample_bytes(file: InputFile) -> int:
    """Choose how much to read to guess types. It grows with the file, as a wrong guess costs a pass."""
    return min(max(file.size // 256, 4 << 10), 256 << 10)


def _boundary(stream: BinaryIO, cut: int, grammar: Grammar) -> int | None:
    stream.seek(cut)
    found = grammar.first_start(stream.read(_WINDOW_BYTES))
    return None if found is None else cut + found
