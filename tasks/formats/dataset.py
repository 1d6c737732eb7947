"""A committed dataset as an input. Its rows keep their sources, and its sources their constants."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NoReturn

import msgspec

from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Bounds, load_catalog, load_manifest
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.layout.alignment.comparing import common_meanings, stored_meanings
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reading, Rows, Split
from shardmill.tasks.readers.fills import common_fills
from shardmill.tasks.readers.meanings import Meaning
from shardmill.tasks.readers.row_sources import naming_sources
from shardmill.tasks.readers.stored import StoredDataset, StoredSplit, cut_part, read_stored, unlisted_sources
from shardmill.tasks.readers.stream import Outline, StreamReader


class _Detail(msgspec.Struct, array_like=True):
    stored: StoredSplit
    schema: Record


@functools.lru_cache(maxsize=16)
def load_dataset(file: InputFile) -> StoredDataset:
    store = open_store(file.location)
    manifest = load_manifest(store)
    dataset = StoredDataset(file.location, manifest, load_catalog(store, manifest))
    if file.has_changed():
        raise InputError("it changed while it was being read: run again once it is complete")
    return dataset


class DatasetReader(StreamReader):
    sentence = "A row is one row of the dataset."
    skips_rows = True

    def outline(self, file: InputFile) -> Outline:
        if not file.marker:
            raise InputError("it is not a dataset: name the output folder of a finished job")
        manifest = load_dataset(file).manifest
        return Outline(manifest.schema, manifest.nbytes, manifest.rows)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if earlier and any(probed.file.name not in earlier.decision.decode().split("\0") for probed in files):
            raise UsageError("another dataset cannot join this one, as their sources may clash: merge them")
        sources = Counter(name for probed in files for name in load_dataset(probed.file).catalog.sources)
        if twice := [name for name, count in sources.items() if count > 1]:
            raise UsageError(
                f"several of the datasets hold the source {twice[0]!r}: "
                "combine them with sm.read(a).concat(sm.read(b)), which tells them apart"
            )
        names = "\0".join(sorted(probed.file.name for probed in files))
        layout = earlier or msgspec.structs.replace(super().arrange(files, None), decision=names.encode())
        fills = common_fills(load_dataset(probed.file).manifest.fills for probed in files)
        places = {probed.file.location: self._meanings(probed.file) for probed in files}
        return msgspec.structs.replace(layout, fills=fills, meanings=common_meanings(places))

    def _meanings(self, file: InputFile) -> dict[str, Meaning]:
        stored = {} if self.options.align == "none" else stored_meanings(load_dataset(file).catalog)
        return {name: meaning for name, meaning in stored.items() if self.keeps(name)}

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> NoReturn:
        raise NotImplementedError("a dataset's batches belong to many sources, so `read` yields them itself")

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        dataset = load_dataset(probed.file)
        schema = Record(tuple(field for field in dataset.manifest.schema.fields if self.keeps(field[0])))
        counts = Counter[str]()
        splits: list[Split] = []
        if dataset.catalog.is_reordered:
            return Cut(schema, _reordered_splits(dataset, schema, size))
        is_mixed, every = any(part.is_interleaved for part in dataset.catalog.parts), dataset.catalog.sources
        for stored in (at for part in dataset.catalog.parts for at in cut_part(dataset.location, part, size)):
            detail, spans = msgspec.msgpack.encode(_Detail(stored, schema)), stored.part.spans
            if is_mixed:  # A split may have rows of any source, and where it starts in each is not known.
                sources = every if stored.rows else [span.source for span in spans]
                splits.append(Split(sources, stored.nbytes, stored.rows, None if splits else 0, detail))
            elif sources := [span.source for span in spans]:
                splits.append(Split(sources, stored.nbytes, stored.rows, counts[sources[0]], detail))
                counts.update({span.source: span.rows for span in spans})
        return Cut(schema, splits or [Split([], 0, 0)])

    def bounds(self, file: InputFile, split: Split, column: str) -> list[tuple[int, Bounds | None]]:
        stored = msgspec.msgpack.decode(split.detail, type=_Detail).stored
        return [(stored.rows, stored.part.bounds.get(column))]

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        if not split.detail:
            return
        detail = msgspec.msgpack.decode(split.detail, type=_Detail)
        wanted = [
            field for field in detail.schema.fields if reading.columns is None or field[0] in reading.columns
        ]
        if split.is_reordered:
            yield naming_sources(unlisted_sources(detail.stored))
        for item in read_stored(detail.stored, Record(tuple(wanted)), reading.needs):
            # A source that began in an earlier split gave its constants there.
            if isinstance(item, Rows) or not (split.start and item.source == split.sources[0]):
                yield item


def _reordered_splits(dataset: StoredDataset, schema: Record, size: int) -> list[Split]:
    """Cut a shuffled dataset into splits with its rows, and others with its sources and their constants."""

    def detail(stored: StoredSplit) -> bytes:
        return msgspec.msgpack.encode(_Detail(stored, schema))

    parts, location = dataset.catalog.parts, dataset.location
    lists = [
        Split([span.source for span in part.spans], 0, 0, 0, detail(StoredSplit(location, part, 0, 0, False)))
        for part in parts
        if part.spans
    ]
    unlisted = (
        msgspec.structs.replace(part, spans=[], is_interleaved=True) for part in parts if part.file.rows
    )
    rows = [stored for part in unlisted for stored in cut_part(location, part, size)]
    start = 0 if len(rows) == 1 else None
    return lists + [Split([], stored.nbytes, stored.rows, start, detail(stored)) for stored in rows]
