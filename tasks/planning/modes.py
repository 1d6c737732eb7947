"""The first step of a run: compare the inputs with the dataset, and decide by the save mode what to do."""

from shardmill.storage.dataset.commit import INTENTS, recover
from shardmill.storage.dataset.manifest import DATA, Catalog, Manifest, generations
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.records import EXPORTS, MANIFESTS, digest
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.inputs.duplicates import however_packed
from shardmill.tasks.inputs.finding import Choice, named_apart
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import (
    Query,
    Scan,
    exchanges_rows,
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
from shardmill.tasks.planning.comparison import depends_on_all_inputs
from shardmill.tasks.planning.dependencies import ABSORBED
from shardmill.tasks.planning.differences import Differences, find_differences
from shardmill.tasks.planning.listing import (
    Listing,
    carry_dataset,
    changed_fields,
    choose_encoding,
    new_listing,
    passed_over_note,
    refuse_changes,
)
from shardmill.tasks.planning.losses import describe_rows, refuse_large_loss
from shardmill.tasks.planning.memory import list_memory
from shardmill.tasks.planning.resuming import check_not_overtaken
from shardmill.tasks.query.opening import find_query_inputs
from shardmill.tasks.readers.stored import StoredDataset


def make_listing(spec: JobSpec, store: Store) -> Listing | Manifest:
    """Return what to do, or the dataset's manifest if it is to stay as it is."""
    mode = spec.options.mode
    was_committing = mode == "overwrite" and bool(generations(store, INTENTS))
    manifest = current_manifest(store)
    check_not_overtaken(spec, manifest)
    if manifest and mode == "ignore":
        return manifest
    if spec.action == "merge":
        from shardmill.tasks.planning.merging import list_datasets  # It loads much that only a merge needs.

        return list_datasets(spec, manifest)
    if spec.action == "write":
        return list_memory(spec, manifest)
    if manifest and mode != "overwrite":
        return _list_changes(spec, carry_dataset(spec.output, manifest))
    choice = find_query_inputs(spec.query, spec.output, mode=mode)
    query, encoding = with_inputs(with_reader(spec.query, choice.reader), ()), choose_encoding(spec.write)
    change = digest(query, encoding, choice.files)
    if was_committing and manifest and manifest.change == change:
        catalog = carry_dataset(spec.output, manifest).catalog
        if not catalog.skipped and catalog.shard_size == spec.options.shard_size:
            return manifest  # This very overwrite was killed in its commit, which is now complete.
    return new_listing(
        spec, manifest, None, change, query, fresh=choice.files, notes=passed_over_notes(choice)
    )


def current_manifest(store: Store) -> Manifest | None:
    """Return the output's dataset. With none, `data/` must be empty, as other readers take it for rows."""
    if manifest := recover(store):
        return manifest
    if any(store.walk(EXPORTS)):
        raise UsageError(f"{store.location} holds an export: choose another output")
    above, _, name = store.location.rpartition("/")
    if name == DATA and above and open_store(above).names(MANIFESTS):
        raise UsageError(f"{store.location} holds the rows of the dataset {above}: choose another output")
    visible = (entry for entry in store.walk(DATA) if "/." not in entry.key)
    stranger = store.stat(DATA) or next(visible, None)
    # Another writer may have begun its commit just now.
    if stranger and not (manifest := recover(store)):
        raise UsageError(f"{store.location}/{stranger.key} is no part of a dataset: choose another output")
    return manifest


def passed_over_notes(choice: Choice) -> list[str]:
    """Write a note for the plan on each reason for which files were passed over."""
    names: dict[str, list[str]] = {}
    for file in choice.passed_over:
        names.setdefault(choice.why_not(file), []).append(file.name)
    return [note for reason, files in names.items() for note in passed_over_note(reason, files)]


def _list_changes(spec: JobSpec, existing: StoredDataset) -> Listing | Manifest:
    """List the work of `append` or `sync`. For `create`, check that there is none."""
    catalog, mode = existing.catalog, spec.options.mode
    query = _same_settings(spec, existing)
    known = [*catalog.files, *(entry.file for entry in catalog.skipped)]
    choice = find_query_inputs(with_inputs(query, spec.inputs), spec.output, known, mode)
    differences = find_differences(existing, choice.files, mode)
    notes = passed_over_notes(choice) + passed_over_note(
        ABSORBED, [file.name for file in differences.absorbed]
    )
    gone = []
    if mode == "create":
        _refuse_differences(spec, catalog, differences)
    elif mode == "append":
        _refuse_rewrites(catalog, differences, choice.files)
    elif gone := [file.name for file in differences.gone]:
        if not spec.options.delete:
            refuse_large_loss(catalog, differences)
        notes.append(f"Dropping {describe_rows(differences.gone, catalog)}: {some_of(gone)}.")
    gone += differences.renamed
    if (
        not differences.fresh
        and not gone
        and not (mode == "sync" and _have_moved(catalog, differences.moved))
    ):
        return existing.manifest
    if mode == "append" and exchanges_rows(query):
        raise UsageError(
            f"the rows of {spec.output} were shuffled, sorted, sampled or made unique all together, "
            "so none can be appended: use --mode sync, which converts all the inputs again"
        )
    is_redone = mode == "sync" and depends_on_all_inputs(catalog)
    return new_listing(
        spec,
        existing.manifest,
        existing,
        digest(differences.fresh, gone, differences.moved),
        query,
        fresh=named_apart(choice.files) if is_redone else differences.fresh,
        gone=[] if is_redone else gone,
        moved=[] if is_redone else differences.moved,
        carried=[] if is_redone else [existing],
        notes=notes,
        renamed=differences.renamed,
    )


def _have_moved(catalog: Catalog, files: list[InputFile]) -> bool:
    """Whether a file has another name, place or stamp, so that `verify` needs a commit to find it."""

    def outline(file: InputFile) -> object:
        own = file.own
        return file.name, own.pin, [(at.location, at.stamp) for at in (own, *own.needed_files())]

    held = {file.name: file for file in catalog.files}
    return any(outline(file) != outline(held[file.name]) for file in files)


def _sync_advice(catalog: Catalog, changed: list[InputFile], gone: list[InputFile]) -> str:
    effects = [
        f"{verb} {describe_rows(files, catalog)}"
        for verb, files in (("replaces", changed), ("drops", gone))
        if files
    ]
    return f"use --mode sync, which {' and '.join(effects)}"


def _refuse_differences(spec: JobSpec, catalog: Catalog, differences: Differences) -> None:
    kinds = {"new": differences.new, "changed": differences.changed, "gone": differences.gone}
    if not any(kinds.values()):
        return
    found = "; ".join(
        f"{kind}: {some_of([file.name for file in files])}" for kind, files in kinds.items() if files
    )
    remedies = (
        ["use --mode append to add the new files"] if differences.new and not differences.changed else []
    )
    if differences.changed or differences.gone:
        remedies.append(_sync_advice(catalog, differences.changed, differences.gone))
    raise UsageError(
        f"{spec.output} already holds a dataset, and the inputs differ ({found}): "
        f"{'; or '.join(remedies)}; or --mode overwrite to replace all of its rows"
    )


def _refuse_rewrites(catalog: Catalog, differences: Differences, found: list[InputFile]) -> None:
    """Refuse an append that would keep stale rows, or add rows again from a new version of their file."""
    addresses = {file.own.address for file in found}
    moved = {file.name for file in differences.moved if file.own.address in addresses}
    addresses = (addresses | {file.own.address for file in catalog.files if file.name in moved}) - {""}
    unpacked = {however_packed(file.location) for file in differences.new}
    changed, gone = differences.changed, differences.gone
    if changed:
        problem = f"files in the dataset have changed ({some_of([file.name for file in changed])})"
    elif lost := [file.name for file in gone if file.own.address in addresses]:
        problem = f"the table no longer has {some_of(lost)}, whose rows may now be in other files"
    elif lost := [file.name for file in gone if however_packed(file.location) in unpacked]:
        problem = f"{some_of(lost)} seems to have been compressed or unpacked, so its rows would repeat"
    else:
        return
    raise UsageError(f"{problem}: {_sync_advice(catalog, changed, gone)}")


def _same_settings(spec: JobSpec, existing: StoredDataset) -> Query:
    """Return the dataset's query. A job that extends it may leave out its settings, but not change them."""
    if existing.catalog.origin is None:
        raise UsageError(
            f"{spec.output} holds rows that were not all read in one way, so files cannot join it: "
            "convert them to another output and merge the two, or replace all its rows with --mode overwrite"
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
