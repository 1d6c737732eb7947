"""The base of formats whose files are simply streams of record batches."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

import msgspec
import pyarrow as pa

from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import Record, apart_from_source
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.faults import is_transient
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.base import (
    Constant,
    Cut,
    Layout,
    Probe,
    Probed,
    Reader,
    Reading,
    Role,
    Rows,
    Split,
)
from shardmill.tasks.readers.lookalikes import HEAD_BYTES, refuse_lookalike

_TREE_OPTIONS = ("rows", "axis", "groups", "constant", "attach", "nest")


class Outline(msgspec.Struct, array_like=True):
    """What can be told of a file without reading all of it."""

    schema: Record  # Provisional. Shards are written again if their batches need a wider one.
    nbytes: int  # An estimate of the decoded size.
    rows: int | None = None  # If set, a file that gives another number fails.
    detail: bytes = b""  # The reader's own notes.
    notes: tuple[str, ...] = ()  # For people. Of those that agree up to a colon, one is shown.


_OUTLINE = msgspec.msgpack.Decoder(Outline)


class StreamReader(Reader):
    """The base of readers whose files are streams of record batches.

    Write `batches`. Add `outline` if a header tells the schema, and `divide` to share out one file.

    `--include` and `--exclude` are applied to the columns here.
    """

    sentence: ClassVar[str] = "A row is one record of a file."
    allows_no_bytes: ClassVar[bool] = False

    @abstractmethod
    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        """Yield the rows of the split that has this `detail`, about `BATCH_BYTES` at a time."""

    def outline(self, file: InputFile) -> Outline:
        """Tell a file's schema, decoded size and row count from its header. The default reads one batch."""
        for batch in self.batches(file, b"", Reading(b"", Record(()))):
            if not isinstance(batch, Constant) and len(batch):
                return Outline(schema_of(batch), max(file.size, batch.nbytes))
        return Outline(Record(()), 0, 0)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        """Cut a file into at least one split, each of about `size` decoded bytes, the same way every time."""
        return [Split.of(outline.nbytes, outline.rows, outline.detail)]

    def keeps(self, column: str) -> bool:
        """Whether `--include` and `--exclude` leave this column in."""
        include, exclude = self.options.include or ("*",), self.options.exclude
        return _matches(column, include) and not _matches(column, exclude)

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        usual = ReadOptions()
        for name in _TREE_OPTIONS:
            if getattr(self.options, name) != getattr(usual, name):
                raise UsageError(
                    f"--{name} is for trees of arrays (HDF5, NumPy, Zarr), not {self.options.reader} files: "
                    "leave it out"
                )
        if not file.size and not self.allows_no_bytes:
            raise InputError("the file is empty (0 bytes): copy it again or leave it out")
        try:
            outline = self.outline(file)
        except Exception as error:
            # A file that seems damaged may be a sound one of another format.
            if (
                not isinstance(error, UsageError)
                and not is_transient(error)
                and file.size
                and not file.marker
            ):
                with contextlib.suppress(OSError), file.open() as blob:
                    refuse_lookalike(blob.read(0, min(blob.size, HEAD_BYTES)), self.options.reader or "")
            raise
        return Probe(outline.nbytes, msgspec.msgpack.encode(outline))

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        details = dict.fromkeys(file.probes[0].detail for file in files)
        outlines = list(map(_OUTLINE.decode, details))
        schemas = dict.fromkeys(outline.schema for outline in outlines)
        columns = {name: kind for schema in schemas for name, kind in schema.fields}
        kept = set(filter(self.keeps, columns))
        if columns and not kept:
            raise UsageError(f"--include and --exclude leave no column: the files have {', '.join(columns)}")
        roles = [Role(name, "excluded", str(kind)) for name, kind in columns.items() if name not in kept]
        notes = sorted(note for outline in outlines for note in outline.notes)
        if earlier:
            roles, notes = [*earlier.roles, *roles], [*earlier.notes, *notes]
        topics = {note.partition(": ")[0]: note for note in notes}
        return Layout(self.sentence, b"", tuple(dict.fromkeys(roles)), tuple(topics.values()))

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        outline = _OUTLINE.decode(probed.probes[0].detail)
        splits: list[Split] = []
        start: int | None = 0
        for split in self.divide(probed.file, outline, size):
            splits.append(Split([probed.file.name], split.nbytes, split.rows, start, split.detail))
            start = None if start is None or split.rows is None else start + split.rows
        schema = outline.schema
        if self.options.include or self.options.exclude:
            schema = Record(tuple(field for field in schema.fields if self.keeps(field[0])))
        return Cut(_renamed(schema, apart_from_source) if self._renames(schema.names) else schema, splits)

    def _renames(self, names: Container[str]) -> bool:
        """Whether some of these columns may be the `_source` of an export, which must make way for ours."""
        return self.options.revision > 1 and ("_source" in names or "__source" in names)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        if self._renames(reading.schema.names) or self._renames(reading.columns or ()):
            columns = reading.columns and frozenset(map(_own_name, reading.columns))
            reading = reading._replace(schema=_renamed(reading.schema, _own_name), columns=columns)
        for batch in self.batches(file, split.detail, reading):
            if isinstance(batch, Constant):
                yield batch
                continue
            if self.options.include or self.options.exclude:
                batch = batch.select([at for at, name in enumerate(batch.schema.names) if self.keeps(name)])
            if self._renames(batch.schema.names):
                batch = batch.rename_columns(list(map(apart_from_source, batch.schema.names)))
            yield Rows(batch, [(file.name, len(batch))])


def _renamed(schema: Record, rename: Callable[[str], str]) -> Record:
    return Record(tuple((rename(name), kind) for name, kind in schema.fields))


def _own_name(name: str) -> str:
    """Undo `apart_from_source`."""
    return name[1:] if apart_from_source(name[1:]) == name else name


def _matches(column: str, globs: Sequence[str]) -> bool:
    return any(column == glob or fnmatchcase(column, glob) for glob in globs)
