"""Count the rows that a run adds, replaces and drops, and refuse a loss that the user may not have meant."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from shardmill.storage.dataset.manifest import Catalog, Part
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.tasks.jobs.units import ChangedInputs, Changes
from shardmill.tasks.planning.differences import Differences
from shardmill.tasks.planning.listing import Listing

_MOST_FILES, _MOST_ROWS = 1 / 2, 3 / 4  # The shares of an input that `sync` drops unasked.


def rows_by_file(parts: Iterable[Part]) -> Counter[str]:
    """Count the rows under each input's name."""
    rows = Counter[str]()
    for span in (span for part in parts for span in part.spans):
        rows[span.file] += span.rows
    return rows


def describe_rows(files: Collection[InputFile], catalog: Catalog) -> str:
    """Write a phrase such as "the 120 rows of 3 files"."""
    rows = rows_by_file(catalog.parts)
    total = sum(rows[file.name] for file in files)
    counted = "rows" if catalog.is_reordered else f"{total:,} row{'s' * (total != 1)}"
    return f"the {counted} of {len(files):,} file{'s' * (len(files) != 1)}"


def refuse_large_loss(catalog: Catalog, differences: Differences) -> None:
    """Refuse to drop every file of a folder or most of an input, which is how an absent disk looks."""
    held, names = differences.last_seen, {file.name for file in differences.gone}
    # A table says itself which of its files count, and compaction replaces them all.
    lost = [file for file in held if file.name in names and not file.own.address]
    if not lost:
        return
    left = {
        file.own.folder for file in held if file.name not in names and file.name not in differences.renamed
    }
    emptied = {file.own.folder for file in lost} - {above for folder in left for above in _down_to(folder)}
    reasons = [f"every file of {some_of(sorted(emptied))}"] if emptied else []
    rows = rows_by_file(catalog.parts)
    for root in sorted({file.own.root for file in lost}):
        had = [rows[file.name] for file in held if file.own.root == root]
        loses = [rows[file.name] for file in lost if file.own.root == root]
        if len(loses) > len(had) * _MOST_FILES or sum(loses) > sum(had) * _MOST_ROWS:
            reasons.append(f"most of {root}")
    if reasons:
        raise UsageError(
            f"sync would drop {describe_rows(lost, catalog)} ({some_of([file.name for file in lost])}) "
            f"out of {describe_rows(catalog.files, catalog)}, which is {reasons[0]}: "
            "if a disk is absent, mount it; to drop those rows, add --delete"
        )


def _down_to(folder: str) -> Iterator[str]:
    return itertools.chain(["/"], itertools.accumulate(folder.split("/"), "{}/{}".format))


def count_changes(listing: Listing, parts: Sequence[Part], failed: Collection[str]) -> Changes:
    """Count what a commit of these parts does to the dataset that it extends."""
    before, after = rows_by_file(listing.carried[0].catalog.parts), rows_by_file(parts)
    read = [file.name for file in listing.fresh if file.name not in failed]
    renamed = {old: new for old, new in listing.renamed.items() if new in after and new not in failed}
    held = {file.name for file in listing.carried[0].catalog.files}
    redone = (held - set(listing.gone)) | set(renamed.values())

    def changed(names: list[str], rows: Counter[str]) -> ChangedInputs:
        return ChangedInputs(names, sum(rows[name] for name in names))

    replaced = [*renamed, *((held - set(listing.gone)) & set(read))]
    return Changes(
        added=changed([name for name in read if name not in redone], after),
        redone=changed([name for name in read if name in redone], after),
        dropped=changed([name for name in listing.gone if name in held and name not in renamed], before),
        replaced_rows=changed(replaced, before).rows,
    )
