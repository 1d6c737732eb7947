"""Commit the parts that the receipts name. No rows move."""

import os
from collections.abc import Sequence

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.types import Schema, part_schema
from shardmill.storage.dataset.commit import Intent, clear_staging, commit, recover
from shardmill.storage.dataset.manifest import (
    CATALOGS,
    CONSTANTS,
    DATA,
    Catalog,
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
from shardmill.storage.inputs import Failure
from shardmill.storage.stores import Store
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.tasks.planning.kept_rows import catalog_files
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.shards import ShardPlan
from shardmill.tasks.readers.base import Layout

_CHANGES_KEPT = 250  # By these, a writer that was held up learns whether its commit was the one that won.


def commit_parts(
    job: RunState, listing: Listing, shard_plan: ShardPlan, origin: Origin | None, parts: Sequence[Part]
) -> None:
    """`parts` are in row order: staged ones, and those of the dataset that stay."""
    store, token = job.store, os.urandom(6).hex()
    # Parts with no rows stay in the catalog for their sources' sake, but are not published.
    files = [part.file for part in parts if part.file.rows] or [_schema_part(job, shard_plan, token)]
    paths = name_parts(
        [file.path if _is_published(file) else None for file in files], shard_plan.encoding.format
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
    catalog = Catalog(origin, *catalog_files(listing, job.failures()), published, listing.shard_size)
    previous = find_manifest(store)
    manifest = Manifest(
        generation=job.generation,
        job=job.spec.id,
        change=job.goal.change,
        schema=shard_plan.schema,
        encoding=shard_plan.encoding,
        parts=list(map(moved, files)),
        catalog=f"{CATALOGS}/{job.generation:08}-{token}.json",
        fills=_fills(listing, origin, shard_plan.schema),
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
            if name in schema.names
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


def _schema_part(job: RunState, shard_plan: ShardPlan, token: str) -> PartFile:
    schema = part_schema(shard_plan.schema, shard_plan.encoding.tensors)
    with PartWriter(job.store, job.staged(f"parts/{token}"), schema, shard_plan.encoding) as writer:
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


def unchanged(manifest: Manifest) -> Outcome:
    return Outcome("unchanged", rows=manifest.rows, parts=len(manifest.parts), nbytes=manifest.nbytes)


def after_commit(job: RunState, summary: PlanSummary | None = None) -> Outcome:
    """How the run ends, now that some writer has won its generation."""
    manifest = recover(job.store)
    clear_staging(job.store, job.generation)
    if manifest is None or manifest.change != job.goal.change:
        return Outcome("failed", f"another job committed to {job.spec.output} first: run this one again", 1)
    skipped = [Failure(entry.file.name, entry.cause) for entry in load_catalog(job.store, manifest).skipped]
    return msgspec.structs.replace(unchanged(manifest), state="committed", failures=skipped, plan=summary)
