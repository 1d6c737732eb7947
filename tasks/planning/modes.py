"""The first step of a run: compare the inputs with the dataset, and decide by the save mode what to do."""

from os.path import realpath

from shardmill.storage.dataset.commit import INTENTS, recover
from shardmill.storage.dataset.manifest import DATA, Manifest, generations
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.records import digest
from shardmill.storage.stores import Store
from shardmill.tasks.inputs.finding import name_collision
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import (
    Query,
    Scan,
    inputs_of,
    is_linear,
    map_scans,
    reader_name,
    scans_in,
    stored_query,
    with_inputs,
    with_options,
    with_reader,
)
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.planning.listing import (
    Listing,
    carry_dataset,
    changed_fields,
    choose_encoding,
    new_listing,
    refuse_changes,
)
from shardmill.tasks.planning.memory import list_memory
from shardmill.tasks.planning.merging import list_datasets
from shardmill.tasks.planning.resuming import check_not_overtaken
from shardmill.tasks.query.opening import find_query_inputs
from shardmill.tasks.readers.stored import StoredDataset


def make_listing(spec: JobSpec, store: Store) -> Listing | Manifest:
    """What to do, or the dataset's manifest if it is to stay as it is."""
    mode = spec.options.mode
    was_committing = mode == "overwrite" and bool(generations(store, INTENTS))
    manifest = current_manifest(store)
    check_not_overtaken(spec, manifest)
    if manifest and mode == "ignore":
        return manifest
    if spec.action == "merge":
        return list_datasets(spec, manifest)
    if spec.action == "write":
        return list_memory(spec, manifest)
    if manifest and mode != "overwrite":
        return _list_changes(spec, carry_dataset(spec.output, manifest))
    choice = find_query_inputs(spec.query, spec.output)
    query, encoding = with_inputs(with_reader(spec.query, choice.reader), ()), choose_encoding(spec.write)
    change = digest(query, encoding, choice.files)
    if was_committing and manifest and manifest.change == change:
        catalog = carry_dataset(spec.output, manifest).catalog
        if not catalog.skipped and catalog.shard_size == spec.options.shard_size:
            return manifest  # This very overwrite was killed in its commit, which is now complete.
    passed_over = [file.name for file in choice.passed_over]
    return new_listing(spec, manifest, None, change, query, fresh=choice.files, passed_over=passed_over)


def current_manifest(store: Store) -> Manifest | None:
    """The dataset that a writer finds. Other readers take all of `data/` for rows, so none means empty."""
    if manifest := recover(store):
        return manifest
    visible = (entry for entry in store.walk(DATA) if "/." not in entry.key)
    stranger = store.stat(DATA) or next(visible, None)
    # Another writer may have begun its commit just now.
    if stranger and not (manifest := recover(store)):
        raise UsageError(f"{store.location}/{stranger.key} is no part of a dataset: choose another output")
    return manifest


def _list_changes(spec: JobSpec, existing: StoredDataset) -> Listing | Manifest:
    catalog, mode = existing.catalog, spec.options.mode
    query = _same_settings(spec, existing)
    held = {file.name: file for file in catalog.files}
    if mode == "create":
        held |= {skipped.file.name: skipped.file for skipped in catalog.skipped}
    choice = find_query_inputs(with_inputs(query, spec.inputs), spec.output, held.values())
    fresh = [file for file in choice.files if file.name not in held or not _is_same(held[file.name], file)]
    changed = [file for file in fresh if file.name in held]
    skipped, stale = {entry.file.name for entry in catalog.skipped}, {file.name for file in fresh}
    if mode == "sync":  # A skipped file may be back as it was when its rows were stored.
        fresh = [file for file in choice.files if file.name in stale or file.name in skipped]
    gone = [] if mode == "append" else sorted({*held, *skipped} - {file.name for file in choice.files})
    moved = [file for file in choice.files if file.name not in stale and file != held[file.name]]
    if not fresh and not gone and not (moved and mode == "sync"):
        return existing.manifest
    if mode == "create":
        new = [file.name for file in fresh if file.name not in held]
        kinds = {"new": new, "changed": [file.name for file in changed], "gone": gone}
        found = "; ".join(f"{kind}: {some_of(names)}" for kind, names in kinds.items() if names)
        modes = "sync to follow them" if changed or gone else "append to add them"
        raise UsageError(
            f"{spec.output} already holds a dataset, and the inputs differ ({found}): "
            f"use --mode {modes}, or --mode overwrite to start again"
        )
    if mode == "append" and changed:
        if not held[changed[0].name].has_changed():
            raise name_collision(held[changed[0].name], changed[0])
        names = some_of([file.name for file in changed])
        raise UsageError(f"files in the dataset have changed ({names}): use --mode sync to redo them")
    is_redone = catalog.is_reordered and mode == "sync"  # No part of it holds the rows of one input alone.
    return new_listing(
        spec,
        existing.manifest,
        existing,
        digest(fresh, gone, moved),
        query,
        fresh=choice.files if is_redone else fresh,
        gone=gone,
        moved=moved,
        carried=[] if is_redone else [existing],
        passed_over=[file.name for file in choice.passed_over],
    )


def _is_same(held: InputFile, found: InputFile) -> bool:
    """A file that has moved, or is reached through a link, is the same. A look-alike elsewhere is not."""
    if held.fingerprint != found.fingerprint:
        return False
    return held.root == found.root or held.has_changed() or realpath(held.root) == realpath(found.root)


def _same_settings(spec: JobSpec, existing: StoredDataset) -> Query:
    """Return the dataset's query. A job that extends it may leave out its settings, but not change them."""
    if existing.catalog.origin is None:
        raise UsageError(
            f"{spec.output} holds rows that were not all read in one way, so files cannot join it: "
            "convert them to another output and merge the two, or use --mode overwrite"
        )
    stored, inherits = stored_query(existing.catalog.origin.options), spec.options.mode != "create"
    first = scans_in(stored)[0].read
    asked = with_options(with_reader(with_inputs(spec.query, ()), first.reader), revision=first.revision)
    if inherits and asked == Scan((), ReadOptions(reader=first.reader, revision=first.revision)):
        if inputs_of(with_inputs(stored, spec.inputs)) != spec.inputs:
            raise UsageError(
                f"{spec.output} combines several frames, so only the same {reader_name(stored)} can extend it"
            )
        asked = stored
    held = existing.manifest.encoding
    encoding = choose_encoding(spec.write, held if inherits else None)
    refuse_changes(spec, [*_query_changes(stored, asked), *changed_fields(held, encoding)])
    return stored


def _query_changes(old: Query, new: Query) -> list[str]:
    changes = []
    if is_linear(old) and is_linear(new):
        changes = changed_fields(scans_in(old)[0].read, scans_in(new)[0].read)
        old, new = (map_scans(query, lambda _: Scan()) for query in (old, new))
    return changes + ["the frame's steps, or a function among them, have changed"] * (old != new)
