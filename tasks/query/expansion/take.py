"""Read chosen rows, windows or patches of a dataset, in the order that they were chosen."""

import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage import records
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of, columns_of, join, take_column
from shardmill.storage.columns.conform import conform_batch, type_of
from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.dataset.constants import read_constants
from shardmill.storage.dataset.manifest import Part
from shardmill.storage.dataset.parts import read_batches
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.formats.dataset import load_dataset
from shardmill.tasks.jobs.expansions import Patches, Take, Windows
from shardmill.tasks.query.columns import divided, null_column, row_bytes, subset, widest_row
from shardmill.tasks.query.expansion import slices, windows
from shardmill.tasks.query.expansion.reader import ExpandingReader
from shardmill.tasks.query.expansion.window_reader import unwindowed_reading, windowed_schema
from shardmill.tasks.query.wrapping import WHOLE_FILE
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Cut, Layout, Probed, Reading, Rows, Split
from shardmill.tasks.readers.row_sources import RowSources
from shardmill.tasks.readers.stored import select, stored_runs

MAX_BYTES = 64 << 20  # Of the compressed numbers, which every worker holds.
CHUNK_ITEMS = 1 << 16
_HELD_BYTES = 48 << 20  # Of the rows that one pass over the dataset's batches gathers.


class Items(NamedTuple):
    """Rows, windows or patches. The fields that do not apply are zero."""

    rows: Integers  # A window's row is its anchor.
    follows_gap: Integers
    before: Integers  # As in `Anchors`.
    after: Integers
    tiles: Integers  # A patch's number within its row.

    def part(self, start: int, stop: int) -> "Items":
        return Items(*(each[start:stop] for each in self))


def take_of(chunks: Iterable[Items], parts: Sequence[Part], of: Windows | Patches | None) -> Take:
    """Record items of the dataset that has these parts. Each chunk but the last has `CHUNK_ITEMS`."""
    packed, count, nbytes = [], 0, 0
    for items in chunks:
        steps = np.diff(np.array(items, "<i8"), prepend=0).astype("<i8")
        packed.append(zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1))
        count, nbytes = count + len(items.rows), nbytes + len(packed[-1])
        if nbytes > MAX_BYTES:
            raise UsageError(
                f"this selection's order takes over {MAX_BYTES >> 20} MiB to record, which is the limit: "
                "keep the rows in stored order, and shuffle or sort the frame"
            )
    return Take(tuple(packed), count, len(parts), _digest(parts), of)


def _digest(parts: Sequence[Part]) -> str:
    return records.digest([part.file.checksum for part in parts])


@functools.lru_cache(maxsize=1)
def _unpacked(chunk: bytes) -> Items:
    planes = np.frombuffer(zlib.decompress(chunk), np.uint8).reshape(8, -1)
    return Items(*planes.T.copy().view("<i8").reshape(len(Items._fields), -1).cumsum(axis=1))


class _Stored:
    """Random access to a dataset's rows."""

    def __init__(self, file: InputFile) -> None:
        dataset = load_dataset(file)
        self._store, self._catalog = open_store(dataset.location), dataset.catalog
        self.parts = [part for part in dataset.catalog.parts if part.file.rows]
        self._part_edges = offsets_of(np.array([part.file.rows for part in self.parts], np.int64))
        self.names = dataset.catalog.sources
        codes = {name: code for code, name in enumerate(self.names)}
        runs = (
            run for part in self.parts for run in stored_runs(select(dataset.location, part, 0, part.spans))
        )
        table: Any = np.fromiter(((codes[name], count) for name, count in runs), np.dtype((np.int64, 2)))
        self._codes: Integers = table[:, 0]
        self._source_edges = offsets_of(table[:, 1])
        stored = dataset.manifest.nbytes // max(1, dataset.manifest.rows)
        self.row_bytes = max(1, stored, row_bytes(dataset.manifest.schema))

    def source_codes(self, rows: Integers) -> Integers:
        return self._codes[self._source_edges.searchsorted(rows, "right") - 1]

    def constants(self, sources: set[str]) -> Iterator[Constant]:
        for part in self._catalog.parts if sources else ():
            if part.constants and (own := sources.intersection(span.source for span in part.spans)):
                yield from itertools.starmap(Constant, read_constants(self._store, part.constants, own))

    def read(self, rows: Integers, schema: Schema) -> pa.RecordBatch:
        """Read ascending rows, opening each part and decoding each batch once."""
        pieces = []
        for number, within in divided(rows, self._part_edges):
            part = self.parts[number]
            wanted = dict(divided(within, offsets_of(np.array(part.batch_rows))))
            batches = read_batches(self._store, part.file.path, list(wanted), schema.names)
            for own, batch in zip(wanted.values(), batches, strict=True):
                columns = columns_of(conform_batch(batch, schema))
                is_all = len(own) == len(batch)  # Then a large row is not copied.
                pieces.append(batch_of({n: c if is_all else take_column(c, own) for n, c in columns.items()}))
        return (
            join(pieces) if pieces else batch_of({name: null_column(kind, 0) for name, kind in schema.fields})
        )


_stored = functools.lru_cache(maxsize=1)(_Stored)


class _Detail(msgspec.Struct, array_like=True):
    chunk: int
    start: int
    stop: int
    new_sources: list[str]  # Those that no earlier split has, whose constants this one gives.
    schema: Record


class TakeReader(ExpandingReader[Take]):
    """Its inner reader is that of one dataset."""

    @property
    def _named(self) -> tuple[str, ...]:
        return (of.name,) if isinstance(of := self._how.of, Patches) else ()

    def _check_types(self, kinds: dict[str, Type]) -> None:
        """The dataset's view has checked them."""

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        for probed in files:
            parts = [part for part in load_dataset(probed.file).catalog.parts if part.file.rows]
            if _digest(parts[: self._how.parts]) != self._how.digest:
                raise UsageError(
                    f"{probed.file.location} has changed since these rows were chosen: "
                    "open it and choose them again, and save them with mode='overwrite'"
                )
        return super().arrange(files, earlier)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        cut, of, stored = self._inner.cut(probed, decision, WHOLE_FILE), self._how.of, _stored(probed.file)
        self._fits(cut)
        schema = windowed_schema(of, cut.schema) if isinstance(of, Windows) else cut.schema
        if isinstance(of, Patches):
            first = (
                _unpacked(self._how.items[0]).part(0, 1)
                if self._how.count
                else Items(*[np.empty(0, np.int64)] * len(Items._fields))
            )
            column = stored.read(first.rows, subset(cut.schema, [of.name])).column(0)
            tiles = slices.cut_tiles(of, column, first.rows * 0, first.tiles)
            schema = Record.of(dict(schema.fields) | {name: type_of(each) for name, each in tiles.items()})
        each = max(1, stored.row_bytes * row_bytes(schema) // max(1, row_bytes(cut.schema)))
        splits, step, seen = list[Split](), max(1, size // each), set[str]()
        for number, chunk in enumerate(self._how.items):
            codes = stored.source_codes(_unpacked(chunk).rows)
            for start in range(0, len(codes), step):
                own = codes[start : start + step]
                sources = [stored.names[code] for code in dict.fromkeys(own.tolist())]
                detail = _Detail(
                    number, start, start + len(own), [s for s in sources if s not in seen], cut.schema
                )
                splits.append(
                    Split(
                        sources,
                        each * len(own),
                        len(own),
                        None if splits else 0,
                        msgspec.msgpack.encode(detail),
                    )
                )
                seen.update(sources)
        return Cut(schema, splits or [Split([], 0, 0)])

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        if not split.detail:
            return
        detail, stored, of = msgspec.msgpack.decode(split.detail, type=_Detail), _stored(file), self._how.of
        yield from stored.constants(set(detail.new_sources))
        if isinstance(of, Windows):
            schema = unwindowed_reading(of, reading._replace(schema=Record(())), detail.schema).schema
        else:
            schema = self._narrowed(reading, detail.schema).schema
        groups = windows.by_offsets(of, schema.names) if isinstance(of, Windows) else {None: schema.names}
        most = max(1, _HELD_BYTES // ((stored.row_bytes + 32) * sum(map(windows.length_of, groups))))
        rest = _unpacked(self._how.items[detail.chunk]).part(detail.start, detail.stop)
        while len(rest.rows):
            firsts = np.sort(np.unique(rest.rows, return_index=True)[1])
            count = firsts.item(most) if len(firsts) > most else len(rest.rows)
            items, rest = rest.part(0, count), rest.part(count, len(rest.rows))
            anchors = windows.Anchors(*(each[firsts[:most]] for each in _anchors(items)))
            rows = np.unique(
                np.concatenate([anchors.rows if o is None else anchors.spread(o) for o in groups])
            )
            yield from self._batches(items, rows, stored.read(rows, schema), stored)

    def _batches(self, items: Items, rows: Integers, held: pa.RecordBatch, stored: _Stored) -> Iterator[Rows]:
        first = self._made(items.part(0, 1), rows, held)
        growth = first.nbytes / max(1, held.nbytes / len(held))
        step = max(1, int(BATCH_BYTES / (8 + growth * sum(map(widest_row, held.columns)))))
        for start in range(0, len(items.rows), step):
            some = items.part(start, start + step)
            codes, numbers = np.unique(stored.source_codes(some.rows), return_inverse=True)
            runs = RowSources([stored.names[code] for code in codes], numbers.astype(np.int32))
            yield Rows(self._made(some, rows, held), runs, np.flatnonzero(some.follows_gap))

    def _made(self, items: Items, rows: Integers, held: pa.RecordBatch) -> pa.RecordBatch:
        """Make a row of each item, out of the ascending `rows` that are held."""

        def take(name: str, wanted: Integers) -> pa.Array:
            return take_column(held[name], rows.searchsorted(wanted))

        of, columns = self._how.of, columns_of(held)
        if isinstance(of, Windows):
            return windows.assemble(of, _anchors(items), columns, take)
        taken = {name: take(name, items.rows) for name in columns if name not in self._named}
        if of:
            taken |= slices.cut_tiles(of, held[of.name], rows.searchsorted(items.rows), items.tiles)
        return batch_of(columns | taken)


def _anchors(items: Items) -> windows.Anchors:
    return windows.Anchors(items.rows, items.before, items.after)
