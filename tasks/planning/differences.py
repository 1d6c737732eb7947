"""Work out how a run's inputs differ from those of the dataset that it extends."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardmill.storage import records
from shardmill.storage.errors import ShardmillError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.inputs.finding import take_name
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.planning.comparison import Comparison, depends_on_all_inputs, splits_of_files
from shardmill.tasks.planning.dependencies import Absorbed, absorbed_by, real_place
from shardmill.tasks.planning.identity import Match, Place, SameRows, match_files, place_of, updated_record
from shardmill.tasks.readers.stored import StoredDataset


class Differences(NamedTuple):
    """What has become of a dataset's files, and which others there are."""

    fresh: list[InputFile]  # All that is to be read, in order, under the names that they are to have.
    new: list[InputFile]
    changed: list[InputFile]  # These three are the dataset's own records.
    gone: list[InputFile]
    renamed: dict[str, str]  # The new name of each file that `sync` reads again for its name's sake.
    moved: list[InputFile]  # New records of files whose rows stay, but whose place, time or inode differs.
    absorbed: list[InputFile]  # Passed over, since a held file has given their rows.
    last_seen: list[InputFile]  # The stored files, where earlier runs last found them.


def find_differences(dataset: StoredDataset, found: Sequence[InputFile], mode: str) -> Differences:
    """Compare the found files with the dataset's, as the save mode sees them."""
    stored = {file.name: file for file in dataset.catalog.files}
    skipped = {entry.file.name: entry.file for entry in dataset.catalog.skipped}
    seen = stored | {file.name: file for file in _load_sightings(dataset)}
    # A changed file that failed is both stored and skipped. Only `create` takes its failure as settled.
    held = seen | skipped if mode == "create" else skipped | seen
    same_rows = _row_comparer(dataset)

    def is_same(file: InputFile) -> bool:
        record = held[file.name]
        return record.fingerprint == file.fingerprint if record is skipped.get(file.name) else same_rows(file)

    matches = {match.held.name: match for match in match_files(list(held.values()), found, is_same)}
    gone = [file for name, file in held.items() if name not in matches]
    changed = [
        file
        for name, file in held.items()
        if name in matches and not matches[name].is_same and (name in stored or mode == "create")
    ]
    misnamed = {name for name, match in matches.items() if mode == "sync" and _is_misnamed(match)}
    staying = {
        name: updated_record(match.held, match.found)
        for name, match in matches.items()
        if match.is_same and name not in misnamed and (name not in skipped or mode == "create")
    }
    differences = Differences([], [], changed, gone, {}, [], [], list(seen.values()))
    drawn_on = absorbed_by([*staying.values(), *(gone if mode == "append" else ())])
    taken = held.keys() - misnamed - {file.name for file in gone if mode == "sync"}
    held_at = {place_of(match.found): match.held for match in matches.values()}
    for file in found:
        if (record := held_at.get(place_of(file))) is None:
            if drawn_on and _is_drawn_on(file, drawn_on):
                differences.absorbed.append(file)
            else:
                differences.fresh.append(named := take_name(file, taken))
                differences.new.append(named)
        elif record.name in misnamed:
            differences.fresh.append(named := take_name(file, taken))
            differences.renamed[record.name] = named.name
        elif record.name not in staying:
            differences.fresh.append(file.named_like(record))

    latest = seen | {name: file for name, file in staying.items() if name not in skipped}
    differences.moved.extend(file for name, file in latest.items() if _is_outdated(stored[name], file))
    if not differences.fresh and any(
        _is_outdated(seen[name], file) and not file.pin for name, file in latest.items()
    ):
        _save_sightings(dataset, differences.moved)
    return differences


def _row_comparer(dataset: StoredDataset) -> SameRows:
    """Return a test of whether a file gives exactly the rows that are stored under its name."""
    catalog = dataset.catalog
    splits = functools.cache(lambda: splits_of_files(dataset.location, catalog))

    def has_same_rows(file: InputFile) -> bool:
        if catalog.origin is None or depends_on_all_inputs(catalog):
            return False
        comparison = Comparison([(file, splits().get(file.name, []))], 0, 1)
        return not comparison.run(catalog.origin, dataset.manifest.schema, Watcher())

    return has_same_rows


def _is_drawn_on(file: InputFile, drawn_on: Mapping[Place, Absorbed]) -> bool:
    absorbed = drawn_on.get(real_place(file))
    return absorbed is not None and absorbed.record.fingerprint == file.own.fingerprint


def _is_misnamed(match: Match) -> bool:
    """Whether a file now has another name. A name can be data, such as a label, so `sync` follows it."""
    held, name = match.held, match.found.name
    return held.name != name and not (held.path == name and held.name.endswith(f"/{name}"))


def _is_outdated(record: InputFile, file: InputFile) -> bool:
    """Whether a record is out of date. One of format 1 is not so merely for lacking an inode."""
    if file == record or record.own.inode:
        return file != record
    return any(getattr(file.own, name) != getattr(record.own, name) for name in ("location", "stamp", "pin"))


def _sightings_key(dataset: StoredDataset) -> str:
    """Return where a run that commits nothing notes the files that have moved, for the next commit."""
    token = records.digest(dataset.manifest.catalog)
    return f"{records.staging_folder(dataset.manifest.generation + 1)}/sightings-{token}"


def _load_sightings(dataset: StoredDataset) -> list[InputFile]:
    return records.find(open_store(dataset.location), _sightings_key(dataset), list[InputFile]) or []


def _save_sightings(dataset: StoredDataset, files: list[InputFile]) -> None:
    key = _sightings_key(dataset)
    with contextlib.suppress(OSError, ShardmillError):  # A finished output may be read-only.
        open_store(dataset.location).write(key, records.encode(key, files))
