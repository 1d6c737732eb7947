"""Lay out the new dataset: the stored rows that stay, with the fresh files' ranges in their places."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import msgspec

from shardmill.storage.files import InputFile
from shardmill.storage.manifest import Part, Skipped, Span
from shardmill.tasks.listing import Carried, Listing
from shardmill.tasks.shards import FileRange, Piece
from shardmill.tasks.stored import StoredRange, ranges_by_file, select

# A part that nothing touches, a range to convert, or None where a shard must end.
Item: TypeAlias = Part | Piece | None


def extend(listing: Listing, ranges: Mapping[str, Sequence[FileRange]]) -> Iterator[Item]:
    """Changed files keep their place and new ones go last. One with no `ranges` has failed."""
    placed: set[str] = set()
    dropped = {*listing.gone, *ranges}
    for dataset in listing.carried:
        for part in dataset.catalog.parts:
            if dropped.isdisjoint(span.file for span in part.spans):
                yield part
                continue
            for is_dropped, group in itertools.groupby(
                ranges_by_file(dataset.location, part), lambda stored: stored.part.spans[0].file in dropped
            ):
                run = list(group)
                spans = [span for stored in run for span in stored.part.spans]
                if not is_dropped:
                    yield select(dataset.location, part, run[0].first_row, spans)
                    continue
                for name in dict.fromkeys(span.file for span in spans):
                    if name not in placed:
                        placed.add(name)
                        yield from ranges.get(name, ())
    for file in listing.fresh:
        if file.name not in placed:
            # A gap is left for a failed file, so that its neighbours' work holds after a repair.
            yield from ranges.get(file.name, [None])


def repack(dataset: Carried, size: int | None) -> Iterator[StoredRange]:
    """All of a dataset's rows, with any part larger than `size` cut up."""
    names = {file.name: file.under(dataset.root).name for file in dataset.catalog.files if dataset.root}
    for part in dataset.catalog.parts:
        for stored in _cut(dataset.location, part, size):
            if names:
                old = stored.part.spans
                new = [Span(names[span.file], _rename(span, names[span.file]), span.rows) for span in old]
                renamed = {before.source: after.source for before, after in zip(old, new, strict=True)}
                part_renamed = msgspec.structs.replace(stored.part, spans=new)
                stored = msgspec.structs.replace(stored, part=part_renamed, renamed=renamed)
            yield stored


def _rename(span: Span, file: str) -> str:
    return file.removesuffix(span.file) + span.source


def _cut(dataset: str, part: Part, size: int | None) -> Iterator[StoredRange]:
    step = max(1, part.file.rows * (size or part.file.nbytes) // part.file.nbytes)
    first_row, room = 0, step
    spans: list[Span] = []
    for span in part.spans:
        left = span.rows
        while left > room:
            yield select(
                dataset, part, first_row, [*spans, Span(span.file, span.source, room)] if room else spans
            )
            first_row, left, room, spans = first_row + step, left - room, step, []
        spans.append(Span(span.file, span.source, left))
        room -= left
    yield select(dataset, part, first_row, spans)


def catalog_files(listing: Listing, failed: Mapping[str, str]) -> tuple[list[InputFile], list[Skipped]]:
    """The files that the new dataset holds, and those that it skipped."""
    files: dict[str, InputFile] = {}
    skipped: dict[str, Skipped] = {}
    for dataset in listing.carried:
        renamed = (file.under(dataset.root) if dataset.root else file for file in dataset.catalog.files)
        files |= {file.name: file for file in renamed}
        skipped |= {entry.file.name: entry for entry in dataset.catalog.skipped}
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
