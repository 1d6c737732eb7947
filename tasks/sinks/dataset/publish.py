"""Commit the parts that the receipts name. No rows move."""

import os
from collections.abc import Sequence

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.types import Schema, part_schema
from shardmill.storage.dataset.commit import Intent, commit
from shardmill.storage.dataset.manifest import (
    CATALOGS,
    CONSTANTS,
    DATA,
    Catalog,
    Encoding,
    Manifest,
    Origin,
    Part,
    PartFile,
    find_manifest,
    load_catalog,
)
from shardmill.storage.dataset.part_names import name_parts
from shardmill.storage.dataset.parts import PartWriter
from shardmill.storage.errors import StorageError
from shardmill.storage.stores import Store
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.planning.kept_rows import catalog_files
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.readers.base import Layout
from shardmill.tasks.sinks.base import Commit

_CHANGES_KEPT = 250  # By these, a writer that was held up learns whether its commit was the one that won.


def commit_parts(job: RunState, change: Commit) -> None:
    """Give the staged parts their final names, and commit them with a new catalog and manifest."""
    listing, schema, origin, parts, skipped = change
    store, token = job.store, os.urandom(6).hex()
    # Parts with no rows stay in the catalog for their sources' sake, but are not published.
    files = [part.file for part in parts if part.file.rows] or [
        _schema_part(job, schema, listing.encoding, token)
    ]
    paths = name_parts(
        [file.path if _is_published(file) else None for file in files], listing.encoding.format
    )
    moves = {file.path: path for file, path in zip(files, paths, strict=True) if file.path != path}
    for file in filter(None, (part.constants for part in parts)):
        if not _is_published(file):
            moves[file.path] = f"{CONSTANTS}/{token}-{len(moves)}.ipc"

    def moved(file: PartFile) -> PartFile:
        return msgspec.structs.replace(
            file, path=moves.get(file.path, file.path if _is_published(file) else "")
        )

    published = [
        msgspec.structs.replace(
            part, file=moved(part.file), constants=part.constants and moved(part.constants)
        )
        for part in parts
    ]
    catalog = Catalog(origin, *catalog_files(listing, skipped), published, listing.shard_size)
    previous = find_manifest(store)
    manifest = Manifest(
        generation=job.generation,
        job=job.spec.id,
        change=job.goal.change,
        schema=schema,
        encoding=listing.encoding,
        parts=list(map(moved, files)),
        catalog=f"{CATALOGS}/{job.generation:08}-{token}.json",
        fills=_fills(listing, origin, schema),
        run=job.spec.run,
        earlier_changes=[previous.change, *previous.earlier_changes][:_CHANGES_KEPT] if previous else [],
    )
    staged_catalog = job.staged(f"catalogs/{token}.json")
    records.save(store, staged_catalog, catalog)
    obsolete = _stored_keys(store, previous) - _keys(manifest, catalog.parts) if previous else set()
    commit(store, Intent(manifest, moves | {staged_catalog: manifest.catalog}, sorted(obsolete)))


def _fills(listing: Listing, origin: Origin | None, schema: Schema) -> dict[str, int]:
    """Return the layout's fill values or, with no layout, those on which all the carried datasets agree."""
    if origin:
        return {
            name: fill
            for name, fill in msgspec.convert(origin.layout, Layout).fills.items()
            if name in schema.names or name.partition(".")[0] in schema.names  # Or a field of a record.
        }
    manifests = [dataset.manifest for dataset in listing.carried]
    fills = {name: fill for manifest in manifests for name, fill in manifest.fills.items()}
    return {
        name: fill
        for name, fill in fills.items()
        if all(each.fills.get(name) == fill for each in manifests if name in each.schema.names)
    }


def _is_published(file: PartFile) -> bool:
    return file.path.startswith((f"{DATA}/", f"{CONSTANTS}/"))


def _schema_part(job: RunState, schema: Schema, encoding: Encoding, token: str) -> PartFile:
    """Write the part with no rows that an empty dataset keeps its schema in."""
    with PartWriter(
        job.store, job.staged(f"parts/{token}"), part_schema(schema, encoding.tensors), encoding
    ) as writer:
        pass
    return writer.file


def _stored_keys(store: Store, manifest: Manifest) -> set[str]:
    try:
        return _keys(manifest, load_catalog(store, manifest).parts)
    except (FileNotFoundError, StorageError):  # Overwriting is how a damaged dataset is mended.
        return _keys(manifest, [])


def _keys(manifest: Manifest, parts: Sequence[Part]) -> set[str]:
    constants = (part.constants.path for part in parts if part.constants)
    return {manifest.catalog, *(file.path for file in manifest.parts), *constants}
