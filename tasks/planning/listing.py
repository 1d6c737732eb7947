"""What a run is to do: the files to read, and the stored rows to keep."""

from typing import Any

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import DATA, Catalog, Encoding, Manifest, Origin, newest_generation
from shardmill.storage.dataset.parts import misplaced
from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.options import WriteOptions
from shardmill.tasks.jobs.query import Query
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.readers.stored import StoredDataset

_DEFAULT_COMPRESSION = {"arrow": "none", "parquet": "zstd"}


class ExportGoal(msgspec.Struct, frozen=True):
    """What the plan and the commit of an export need to know of its output."""

    settings: str  # A digest of the query, the sink and its options.
    mode: str  # "create" if the output does not exist, and otherwise "append" or "overwrite".
    has_splits: bool  # Each side of the query is a split, and has shards of its own.
    schema: Record | None  # Of the exported rows that the new ones join.
    origin: Origin | None  # How those were read, if the new ones must be read alike.
    follows: str = ""  # The id of the latest commit, if the output records that itself.


class Listing(msgspec.Struct, frozen=True):
    """The result of the stage "list": the inputs to read, and what becomes of the stored rows."""

    generation: int  # The one to commit.
    change: str  # The same for two runs only if either one's commit will do for both.
    query: Query  # As the dataset stores it: with its reader named and, if linear, without its inputs.
    encoding: Encoding
    fresh: list[InputFile] = []  # To be read. Each replaces any carried file of its name.
    gone: list[str] = []  # The names of the carried files whose rows are dropped.
    moved: list[InputFile] = []  # New records of carried files whose rows stay.
    carried: list[StoredDataset] = []
    notes: list[str] = []  # For the plan.
    shard_size: int | None = None  # The user's, from this run or the one that made the dataset.
    repacks: bool = False  # All the carried rows are packed into shards anew, as a merge does.
    renamed: dict[str, str] = {}  # For each file that is gone only to be read again: its new name.
    export: ExportGoal | None = None


def passed_over_note(reason: str, names: list[str]) -> list[str]:
    """Write the plan's note on files that were passed over, if there are any."""
    return [f"Passed over, as {reason}: {some_of(names)}."] if names else []


def new_listing(
    spec: JobSpec,
    manifest: Manifest | None,
    kept: StoredDataset | None,
    change: str,
    query: Query,
    encoding: Encoding | None = None,
    **more: Any,
) -> Listing:
    """Make the listing of a commit after `manifest`. It takes the settings of a dataset that is `kept`."""
    encoding = encoding or choose_encoding(spec.write, kept.manifest.encoding if kept else None)
    refuse_changes(spec, changed_fields(kept.manifest.encoding, encoding) if kept else [])
    settings: dict[str, Any] = {
        "encoding": encoding,
        "carried": [kept] if kept else [],
        "shard_size": spec.options.shard_size or (kept and kept.catalog.shard_size),
    }
    return Listing(manifest.generation + 1 if manifest else 1, change, query, **settings | more)


def kept_by_mode(spec: JobSpec, manifest: Manifest | None) -> StoredDataset | None:
    """Return the dataset that new rows are added to, for a job that has no files to compare with it."""
    mode = spec.options.mode
    if mode == "sync":
        raise UsageError(f"{spec.action} cannot sync, which follows files: use the mode append or overwrite")
    if manifest and mode == "create":
        raise UsageError(
            f"{spec.output} already holds a dataset: use --mode append to add to it, "
            "or --mode overwrite to replace it"
        )
    return carry_dataset(spec.output, manifest) if manifest and mode == "append" else None


def carry_dataset(location: str, manifest: Manifest) -> StoredDataset:
    """Load a dataset whose rows are to be kept, and check that its parts are there."""
    store = open_store(location)
    missing = misplaced(store, [DATA], manifest.parts)
    catalog = records.find(store, manifest.catalog, Catalog)
    if missing or not catalog:
        if newest_generation(store) > manifest.generation:
            raise TransientError(f"another job committed to {location} while it was being read")
        raise StorageError(
            f"{location} has lost {some_of(missing or [manifest.catalog])}: "
            "restore that, or replace all its rows with --mode overwrite"
        )
    return StoredDataset(location, manifest, catalog)


def choose_encoding(write: WriteOptions, inherited: Encoding | None = None) -> Encoding:
    """Complete the user's write options from a dataset's encoding, or else from the defaults."""
    format = write.format or (inherited.format if inherited else "arrow")
    usual = (
        inherited.compression if inherited and inherited.format == format else _DEFAULT_COMPRESSION[format]
    )
    compression = write.compression or usual
    if format == "arrow" and compression not in ("none", "lz4", "zstd"):
        raise UsageError(
            f"Arrow files cannot be compressed with {compression}: choose lz4, zstd or --format parquet"
        )
    return Encoding(format, compression, write.tensors or (inherited.tensors if inherited else "arrow"))


def changed_fields(old: msgspec.Struct, new: msgspec.Struct) -> list[str]:
    return [
        f"{name} was {getattr(old, name)!r} and is now {getattr(new, name)!r}"
        for name in old.__struct_fields__
        if getattr(old, name) != getattr(new, name)
    ]


def refuse_changes(spec: JobSpec, changes: list[str]) -> None:
    if changes:
        raise UsageError(
            f"{spec.output} already holds a dataset with other settings ({'; '.join(changes)}): "
            "use --mode overwrite to replace all of its rows"
        )
