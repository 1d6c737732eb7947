"""Lay out the new dataset: the stored rows that stay, with the fresh files' splits in their places."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import msgspec

from shardmill.storage.dataset.manifest import Part, Skipped, Span
from shardmill.storage.inputs import InputFile
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.shards import LARGEST_SHARD, InputSplit, ShardSplit
from shardmill.tasks.readers.stored import StoredDataset, cut_part, rename_span, select, splits_by_file

# A part that nothing touches, a split to convert, or None where a shard must end.
Slot: TypeAlias = Part | ShardSplit | None


def extend(listing: Listing, splits: Mapping[str, Sequence[InputSplit]]) -> Iterator[Slot]:
    """Yield the dataset's slots: changed files keep their place, and new ones go last.

    A fresh file with no `splits` has failed.
    """
    placed: set[str] = set()
    dropped = {*listing.gone, *splits}
    for dataset in listing.carried:
        for part in dataset.catalog.parts:
            if dropped.isdisjoint(span.file for span in part.spans):
                yield part
                continue
            for is_dropped, group in itertools.groupby(
                splits_by_file(dataset.location, part), lambda stored: stored.part.spans[0].file in dropped
            ):
                run = list(group)
                spans = [span for stored in run for span in stored.part.spans]
                if not is_dropped:
                    yield select(dataset.location, part, run[0].first_row, spans)
                    continue
                for name in dict.fromkeys(span.file for span in spans):
                    if name not in placed:
                        placed.add(name)
                        yield from splits.get(name, ())
    for file in listing.fresh:
        if file.name not in placed:
            # A gap is left for a failed file, so that its neighbours' work holds after a repair.
            yield from splits.get(file.name, [None])


def replaces_whole_table(listing: Listing, splits: Mapping[str, Sequence[InputSplit]]) -> bool:
    """Whether no row from a table stays. Then nor need its columns, which may have been renamed."""
    held = [file for dataset in listing.carried for file in dataset.catalog.files]
    if not splits or not held or not all(file.own.address for file in held):
        return False
    dropped = {*listing.gone, *splits}
    parts = (part for dataset in listing.carried for part in dataset.catalog.parts)
    return all(span.file in dropped or not span.rows for part in parts for span in part.spans)


def room_to_rewrite(listing: Listing) -> int:
    """Return a shard size at which a sync leaves each part that it touches whole, if it grows a little."""
    dropped = {*listing.gone, *(file.name for file in listing.fresh)}
    parts = (part for dataset in listing.carried for part in dataset.catalog.parts)
    sizes = (part.file.nbytes for part in parts if not dropped.isdisjoint(span.file for span in part.spans))
    return min(LARGEST_SHARD, max(sizes, default=0)) * 5 // 4


def repack(dataset: StoredDataset, size: int | None) -> Iterator[Slot]:
    """List all of a dataset's rows as splits, with any part larger than `size` cut up."""
    if dataset.stays and not dataset.root:
        yield from dataset.catalog.parts
        return
    files = {file.name: dataset.renamed(file).name for file in dataset.catalog.files if dataset.root}

    def renamed(spans: list[Span]) -> list[Span]:
        return [rename_span(span, files[span.file]) for span in spans]

    def new_names(spans: list[Span]) -> dict[str, str]:
        return {old.source: new.source for old, new in zip(spans, renamed(spans), strict=True)}

    is_mixed = files and any(part.is_interleaved for part in dataset.catalog.parts)
    every = new_names([span for part in dataset.catalog.parts for span in part.spans]) if is_mixed else {}
    for part in dataset.catalog.parts:
        for stored in cut_part(dataset.location, part, size):
            if files:
                names = every if part.is_interleaved else new_names(stored.part.spans)
                listed = msgspec.structs.replace(stored.part, spans=renamed(stored.part.spans))
                stored = msgspec.structs.replace(stored, part=listed, renamed=names)
            yield stored


def catalog_files(listing: Listing, failed: Mapping[str, str]) -> tuple[list[InputFile], list[Skipped]]:
    """Return the files that the new dataset holds, and those that it skipped."""
    files: dict[str, InputFile] = {}
    skipped: dict[str, Skipped] = {}
    for dataset in listing.carried:
        files |= {file.name: file for file in map(dataset.renamed, dataset.catalog.files)}
    held = {file.location for file in files.values()}
    for dataset in listing.carried:
        own = {dataset.renamed(file).name for file in dataset.catalog.files}
        for entry in dataset.catalog.skipped:
            file = dataset.renamed(entry.file)
            if file.name in own or file.location not in held:  # Otherwise another dataset has it, repaired.
                skipped[file.name] = Skipped(file, entry.cause)
    files |= {file.name: file for file in listing.moved}
    for name in listing.gone:
        files.pop(name, None)
        skipped.pop(name, None)
    for file in listing.fresh:
        if file.name in failed:
            skipped[file.name] = Skipped(file, failed[file.name])
        else:
            files[file.name] = file
            skipped.pop(file.name, None)
    return list(files.values()), list(skipped.values())
