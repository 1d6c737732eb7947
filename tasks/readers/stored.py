"""Read rows back out of a committed part, as a reader would yield them."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.constants import read_constants
from shardmill.storage.dataset.gaps import gaps_within, read_gaps
from shardmill.storage.dataset.manifest import Catalog, Encoding, Manifest, Part, Span
from shardmill.storage.dataset.parts import check_file, read_batches, read_sources
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.readers.base import Constant, Rows
from shardmill.tasks.readers.batches import RunQueue, only_gaps
from shardmill.tasks.readers.row_sources import RowSources, from_columns

ALL_STORES = "*"  # As a `root`: no folder holds all the files, so their names begin with their own roots.


class StoredDataset(msgspec.Struct, frozen=True):
    """A dataset whose stored rows go into the new one."""

    location: str
    manifest: Manifest
    catalog: Catalog
    root: str | None = None  # Name its files from here instead, to tell them from another dataset's.
    stays: bool = False  # It is being merged onto, so its own parts are not packed anew.

    def renamed(self, file: InputFile) -> InputFile:
        if self.root == ALL_STORES:
            return file.named(f"{file.root.rstrip('/')}/{file.name}")
        return file.under(self.root) if self.root else file


def rename_span(span: Span, file: str) -> Span:
    """Move a span to a longer name of its file. Its source gains the same beginning."""
    return Span(file, file.removesuffix(span.file) + span.source, span.rows)


class StoredSplit(msgspec.Struct, frozen=True, tag="stored", array_like=True):
    """Consecutive rows of a part."""

    dataset: str
    part: Part  # With only the spans of these rows, under the names that they are to have.
    first_row: int
    rows: int
    is_whole: bool
    renamed: dict[str, str] = {}  # From stored source names, where they differ.
    continues: bool = False  # Its first source began in another split, which carries that source's constants.

    @property
    def nbytes(self) -> int:
        return self.part.file.nbytes * self.rows // max(1, self.part.file.rows)


class StoredForm(msgspec.Struct, frozen=True):
    schema: Record
    encoding: Encoding


def select(dataset: str, part: Part, first_row: int, spans: list[Span]) -> StoredSplit:
    """Make the split of some consecutive spans of a part."""
    if spans == part.spans:
        return StoredSplit(dataset, part, 0, part.file.rows, True)
    rows = sum(span.rows for span in spans)
    return StoredSplit(dataset, msgspec.structs.replace(part, spans=spans), first_row, rows, False)


def splits_by_file(dataset: str, part: Part) -> Iterator[StoredSplit]:
    """Cut a part into a split for each input."""
    row = 0
    for _, spans in itertools.groupby(part.spans, lambda span: span.file):
        stored = select(dataset, part, row, list(spans))
        row += stored.rows
        yield stored


def cut_part(dataset: str, part: Part, size: int | None) -> Iterator[StoredSplit]:
    """Cut a part into splits of about `size` stored bytes."""
    step = max(1, part.file.rows * (size or part.file.nbytes) // part.file.nbytes)
    if part.is_interleaved and step < part.file.rows:  # Only the column can tell whose rows each split has.
        spans = [Span(span.file, span.source, 0) for span in part.spans]
        for row in range(0, part.file.rows, step):
            listed = msgspec.structs.replace(part, spans=[] if row else spans)
            yield StoredSplit(dataset, listed, row, min(step, part.file.rows - row), False)
        return
    first_row, room, continues = 0, step, False
    spans = []
    for span in part.spans:
        left = span.rows
        while left > room:
            spans += [Span(span.file, span.source, room)] if room else []
            yield msgspec.structs.replace(select(dataset, part, first_row, spans), continues=continues)
            first_row, left, room, spans, continues = first_row + step, left - room, step, [], room > 0
        spans.append(Span(span.file, span.source, left))
        room -= left
    yield msgspec.structs.replace(select(dataset, part, first_row, spans), continues=continues)


class StoredRows:
    """Reads any rows of stored splits. It keeps the last batch, which neighbouring small files share."""

    def __init__(self, schema: Record) -> None:
        self._schema = schema
        self._batch = functools.lru_cache(maxsize=1)(self._load)

    def _load(self, dataset: str, path: str, number: int) -> pa.RecordBatch:
        (batch,) = read_batches(open_store(dataset), path, [number], self._schema.names)
        return conform_batch(batch, self._schema)

    def between(self, splits: Iterable[StoredSplit], start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield rows `start` to `stop`, counting through all of the splits."""
        for stored in splits:
            first, last = stored.first_row + max(start, 0), stored.first_row + min(stop, stored.rows)
            for number, rows in _overlaps(stored.part, first, last):
                yield self._batch(stored.dataset, stored.part.file.path, number)[rows]
            start, stop = start - stored.rows, stop - stored.rows


def _overlaps(part: Part, start: int, stop: int) -> list[tuple[int, slice]]:
    """Return the batches that hold these rows of a part, and the rows within each."""
    if start >= stop:
        return []
    edges = list(itertools.accumulate(part.batch_rows, initial=0))
    numbers = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
    return [(number, slice(max(0, start - edges[number]), stop - edges[number])) for number in numbers]


def check_parts(splits: Iterable[StoredSplit]) -> None:
    """Check the parts of these splits, so that damaged rows are not written anew under a fresh checksum."""
    for dataset, file in {(at.dataset, file) for at in splits for file in (at.part.file, at.part.constants)}:
        if file and file.path:
            check_file(open_store(dataset), file)


def read_stored(
    stored: StoredSplit, schema: Record, needs: Callable[[int, int], bool] = lambda *_: True
) -> Iterator[Rows | Constant]:
    """Yield a split's constants, then its rows in `schema`: the part's own, or some of its columns.

    Rows that are not needed, by their numbers in the split, may come with no columns.
    """
    store, part = open_store(stored.dataset), stored.part
    if part.constants and part.spans:
        own = {span.source for span in part.spans[stored.continues :]}
        sources = {old for old, new in stored.renamed.items() if new in own} if stored.renamed else own
        for source, name, value in read_constants(store, part.constants, sources):
            yield Constant(stored.renamed.get(source, source), name, value)
    gaps, row = read_gaps(store, part), stored.first_row
    if not stored.rows:
        yield from only_gaps(gaps_within(gaps, row, row))
        return
    overlaps = _overlaps(part, stored.first_row, stored.first_row + stored.rows)
    counts = [len(range(part.batch_rows[number])[rows]) for number, rows in overlaps]
    marks = list(itertools.starmap(needs, itertools.pairwise(itertools.accumulate(counts, initial=0))))
    numbers = [number for number, _ in itertools.compress(overlaps, marks)]
    batches, runs = read_batches(store, part.file.path, numbers, schema.names), RunQueue(stored_runs(stored))
    columns = _interleaved_sources(stored)
    for (_, rows), count, is_needed in zip(overlaps, counts, marks, strict=True):
        batch = conform_batch(next(batches)[rows], schema) if is_needed else batch_of({}, count)
        origins = next(columns) if part.is_interleaved else runs.take(count)
        yield Rows(batch, origins, gaps_within(gaps, row, row + count))
        row += count


def stored_runs(stored: StoredSplit) -> Iterator[tuple[str, int]]:
    """Yield each run of one source in the split, with its number of rows."""
    if stored.part.is_interleaved:
        return itertools.chain.from_iterable(_interleaved_sources(stored))
    return ((span.source, span.rows) for span in stored.part.spans)


def unlisted_sources(stored: StoredSplit) -> list[str]:
    """Return the sources that the rows of a reordered part may have, since its spans do not list them."""
    names: dict[str, None] = {}
    last: Sequence[str] = ()
    for sources in _interleaved_sources(stored):
        if sources.names is not last:
            names |= dict.fromkeys(last := sources.names)
    return list(names)


def _interleaved_sources(stored: StoredSplit) -> Iterator[RowSources]:
    """Read the split's `_source` column, a batch at a time."""
    part = stored.part
    overlaps = _overlaps(part, stored.first_row, stored.first_row + stored.rows)
    columns = read_sources(open_store(stored.dataset), part.file.path, [number for number, _ in overlaps])
    for (_, rows), sources in zip(overlaps, from_columns(columns, stored.renamed), strict=False):
        yield sources.take(rows)
