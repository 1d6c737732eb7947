"""The first step of a merge: find the datasets, and tell their sources apart."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from shardmill.storage.dataset.manifest import Manifest, Span, load_manifest
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.naming import common_root
from shardmill.storage.records import digest
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.layout.alignment.comparing import common_meanings, stored_meanings
from shardmill.tasks.planning.listing import (
    Listing,
    carry_dataset,
    choose_encoding,
    kept_by_mode,
    new_listing,
)
from shardmill.tasks.readers.stored import ALL_STORES, StoredDataset, rename_span


def list_datasets(spec: JobSpec, manifest: Manifest | None) -> Listing | Manifest:
    """Return what to do, or the output's manifest if it is to stay as it is."""
    mode = spec.options.mode
    carried = [carry_dataset(location, load_manifest(open_store(location))) for location in spec.inputs]
    first = manifest if manifest and mode == "append" else carried[0].manifest
    encoding, size = choose_encoding(spec.write, first.encoding), spec.options.shard_size
    # A catalog's key names one commit of one dataset, wherever that has been moved.
    keys, own = [dataset.manifest.catalog for dataset in carried], manifest and manifest.catalog
    change = digest(["" if key == own else key for key in keys], encoding, size)
    if manifest and manifest.change == change and (mode == "create" or (mode == "overwrite" and own in keys)):
        return carry_dataset(spec.output, manifest).manifest
    kept = kept_by_mode(spec, manifest)
    _check_meanings([kept, *carried] if kept else carried)
    if not kept:
        carried = _tell_apart(carried)
        return new_listing(spec, manifest, None, change, Scan(), encoding, carried=carried, repacks=True)
    held = _sources(kept).items()
    added = [dataset for dataset in carried if not _sources(dataset).items() <= held]
    carried = _tell_apart([msgspec.structs.replace(kept, stays=True), *added])
    listing = new_listing(spec, manifest, kept, digest(change, own), Scan(), carried=carried, repacks=True)
    return listing if added else kept.manifest


def _check_meanings(datasets: list[StoredDataset]) -> None:
    """Refuse datasets whose columns have other units, labels or fill values, as a merge only copies rows."""
    common_meanings({dataset.location: stored_meanings(dataset.catalog) for dataset in datasets})
    seen: dict[str, tuple[int, str]] = {}
    for dataset in datasets:
        for name, fill in dataset.manifest.fills.items():
            first, where = seen.setdefault(name, (fill, dataset.location))
            if first != fill:
                raise UsageError(
                    f"{name!r} has the fill value {first} in {where}, but {fill} in {dataset.location}: "
                    "convert their files together"
                )


def _sources(dataset: StoredDataset) -> dict[str, tuple[tuple[int, str], int]]:
    """Return the fingerprint and the rows of each source, by a name that does not depend on any root."""
    files = {file.name: file for file in dataset.catalog.files}
    rows = Counter[tuple[str, str]]()
    for span in (span for part in dataset.catalog.parts for span in part.spans):
        rows[span.file, span.source] += span.rows
    return {
        rename_span(Span(file, source, count), files[file].location).source: (files[file].fingerprint, count)
        for (file, source), count in rows.items()
    }


def _tell_apart(carried: list[StoredDataset]) -> list[StoredDataset]:
    """Refuse rows that would repeat. If files share a name, name them all from a folder above."""
    files = [file for dataset in carried for file in dataset.catalog.files]
    if twice := _repeated(location for location, _ in {(file.location, file.fingerprint) for file in files}):
        raise UsageError(f"the datasets hold different versions of {some_of(twice)}: leave one out")
    sources = (
        source
        for dataset in carried
        for source, (_, rows) in _sources(dataset).items()
        if rows or dataset.catalog.is_reordered
    )
    if twice := _repeated(sources):
        raise UsageError(
            f"several of the datasets hold {some_of(twice)}, whose rows would repeat: leave one out"
        )
    files += [entry.file for dataset in carried for entry in dataset.catalog.skipped]
    if not _repeated(name for name, _ in {(file.name, file.location) for file in files}):
        return carried
    root = common_root([file.root for file in files]) or ALL_STORES
    return [msgspec.structs.replace(dataset, root=root) for dataset in carried]


def _repeated(names: Iterable[str]) -> list[str]:
    return sorted(name for name, count in Counter(names).items() if count > 1)
