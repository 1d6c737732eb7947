"""The first step of a run: compare the inputs with the dataset, and decide by the save mode what to do."""

from collections import Counter

import msgspec

from shardmill.storage.commit import recover
from shardmill.storage.errors import UsageError
from shardmill.storage.files import InputFile, some_of
from shardmill.storage.manifest import DATA, Catalog, Encoding, Manifest, load_catalog, load_manifest
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.inputs import common_root, find_inputs, name_collision
from shardmill.tasks.options import ReadOptions, WriteOptions
from shardmill.tasks.spec import JobSpec

_DEFAULT_COMPRESSION = {"arrow": "none", "parquet": "zstd"}


class Carried(msgspec.Struct, frozen=True):
    """A dataset whose stored rows go into the new one."""

    location: str
    manifest: Manifest
    catalog: Catalog
    root: str | None = None  # Name its files from here instead, to tell them from another dataset's.


class Listing(msgspec.Struct, frozen=True):
    generation: int  # The one to commit.
    read: ReadOptions  # With the reader settled.
    encoding: Encoding
    fresh: list[InputFile] = []  # To be read. Each replaces any carried file of its name.
    gone: list[str] = []  # Carried files whose rows are dropped.
    carried: list[Carried] = []
    passed_over: list[str] = []


def make_listing(spec: JobSpec, store: Store) -> Listing | Manifest:
    """What to do, or the dataset's manifest if it is to stay as it is."""
    manifest, mode = recover(store), spec.options.mode
    if manifest is None and (stranger := next(iter(store.names(DATA)), None)):
        raise UsageError(
            f"{spec.output}/{DATA} holds {stranger}, which is no part of a dataset: choose another output"
        )
    if manifest and mode == "ignore":
        return manifest
    generation = manifest.generation + 1 if manifest else 1
    existing = (
        Carried(spec.output, manifest, load_catalog(store, manifest))
        if manifest and mode != "overwrite"
        else None
    )
    if spec.action == "merge":
        return _list_datasets(spec, generation, existing)
    if existing is None:
        choice = find_inputs(spec.inputs, spec.output, spec.read)
        read = msgspec.structs.replace(spec.read, reader=choice.reader)
        passed_over = [file.name for file in choice.passed_over]
        return Listing(generation, read, _encoding(spec.write), choice.files, passed_over=passed_over)
    return _list_changes(spec, generation, existing)


def _encoding(write: WriteOptions, inherited: Encoding | None = None) -> Encoding:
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


def _list_changes(spec: JobSpec, generation: int, existing: Carried) -> Listing | Manifest:
    catalog, mode = existing.catalog, spec.options.mode
    read = _same_settings(spec, existing)
    held = {file.name: file for file in catalog.files}
    if mode == "create":
        held |= {skipped.file.name: skipped.file for skipped in catalog.skipped}
    choice = find_inputs(spec.inputs, spec.output, read, held.values())
    fresh = [file for file in choice.files if file.name not in held or not _is_same(held[file.name], file)]
    changed = [file for file in fresh if file.name in held]
    recorded = {*held, *(skipped.file.name for skipped in catalog.skipped)}
    gone = [] if mode == "append" else sorted(recorded - {file.name for file in choice.files})
    if not fresh and not gone:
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
    passed_over = [file.name for file in choice.passed_over]
    return Listing(generation, read, existing.manifest.encoding, fresh, gone, [existing], passed_over)


def _is_same(held: InputFile, found: InputFile) -> bool:
    """A file that has moved is the same file. A look-alike in another folder is not."""
    return held.fingerprint == found.fingerprint and (held.root == found.root or held.has_changed())


def _same_settings(spec: JobSpec, existing: Carried) -> ReadOptions:
    """The dataset's read options. A job that extends it may leave out its settings, but not change them."""
    if existing.catalog.origin is None:
        raise UsageError(
            f"{spec.output} holds rows that were not all read in one way, so files cannot join it: "
            "convert them to another output and merge the two, or use --mode overwrite"
        )
    stored = msgspec.convert(existing.catalog.origin.options, ReadOptions)
    inherits = spec.options.mode != "create"
    read = msgspec.structs.replace(spec.read, reader=spec.read.reader or stored.reader)
    if inherits and read == ReadOptions(reader=stored.reader):
        read = stored
    encoding = _encoding(spec.write, existing.manifest.encoding if inherits else None)
    _refuse_changes(spec, (stored, read), (existing.manifest.encoding, encoding))
    return stored


def _refuse_changes(spec: JobSpec, *pairs: tuple[msgspec.Struct, msgspec.Struct]) -> None:
    changes = [
        f"{name} was {getattr(old, name)!r} and is now {getattr(new, name)!r}"
        for old, new in pairs
        for name in old.__struct_fields__
        if getattr(old, name) != getattr(new, name)
    ]
    if changes:
        raise UsageError(
            f"{spec.output} already holds a dataset with other settings ({'; '.join(changes)}): "
            "use --mode overwrite to replace it"
        )


def _list_datasets(spec: JobSpec, generation: int, existing: Carried | None) -> Listing | Manifest:
    carried = []
    for location in spec.inputs:
        store = open_store(location)
        manifest = load_manifest(store)
        carried.append(Carried(location, manifest, load_catalog(store, manifest)))
    if existing:
        if existing.manifest.job == spec.id and _contents([existing]) == _contents(carried):
            return existing.manifest
        raise UsageError(f"{spec.output} already holds a dataset: use --mode overwrite to replace it")
    files = [file for dataset in carried for file in dataset.catalog.files]
    if twice := [name for name, count in Counter(file.name for file in files).items() if count > 1]:
        root = common_root([file.root for file in files])
        if root is None or len({file.location for file in files}) < len(files):
            raise UsageError(
                f"several of the datasets hold {some_of(twice)}, whose rows would repeat: leave one out"
            )
        carried = [msgspec.structs.replace(dataset, root=root) for dataset in carried]
    return Listing(
        generation, ReadOptions(), _encoding(spec.write, carried[0].manifest.encoding), carried=carried
    )


def _contents(datasets: list[Carried]) -> tuple[int, list[tuple[str, int, str]]]:
    files = [(file.location, *file.fingerprint) for dataset in datasets for file in dataset.catalog.files]
    return sum(dataset.manifest.rows for dataset in datasets), files
