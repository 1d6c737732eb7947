"""The sink that writes a shardmill dataset."""

from collections.abc import Sequence

from msgspec.structs import replace

from shardmill.storage.columns.types import Schema, arrow_schema
from shardmill.storage.dataset.commit import clear_staging, is_decided, recover
from shardmill.storage.dataset.manifest import DATA, Manifest, Part, load_catalog, newest_generation
from shardmill.storage.dataset.parts import misplaced
from shardmill.storage.errors import StorageError
from shardmill.storage.inputs import Failure, some_of
from shardmill.tasks.jobs.units import Outcome
from shardmill.tasks.planning.kept_rows import catalog_files
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.losses import count_changes
from shardmill.tasks.planning.modes import make_listing
from shardmill.tasks.readers.stored import StoredSplit, check_parts
from shardmill.tasks.sinks.base import Commit, Sink
from shardmill.tasks.sinks.dataset.parts import copy_part, write_part
from shardmill.tasks.sinks.dataset.publish import commit_parts
from shardmill.tasks.sinks.shard_rows import ShardRows


class DatasetSink(Sink):
    def compare(self) -> Listing | Outcome:
        listing = make_listing(self.job.spec, self.job.store)
        return _unchanged(listing) if isinstance(listing, Manifest) else listing

    def check(self, listing: Listing, schema: Schema) -> None:
        if listing.encoding.format == "parquet":
            from shardmill.storage.dataset.parquet import check_types

            check_types(arrow_schema(schema))

    def write(self, name: str, shard: ShardRows) -> Part:
        store, keys = self.job.store, (self.job.staged(f"parts/{name}"), self.job.staged(f"constants/{name}"))
        if part := copy_part(store, keys, shard.splits, shard.shard_plan):
            return part
        stored = [split for split in shard.splits if isinstance(split, StoredSplit)]
        # Where every row is carried, a part that is cut up is checked once, with its first.
        check_parts(split for split in stored if not (split.first_row and shard.shard_plan.repacks))
        return write_part(store, keys, shard)

    def discard(self, part: Part) -> None:
        self.job.store.delete(file.path for file in part.files)

    def lost(self, parts: Sequence[Part]) -> list[Part]:
        folders = [self.job.staged("parts"), self.job.staged("constants")]
        gone = set(misplaced(self.job.store, folders, [file for part in parts for file in part.files]))
        return [part for part in parts if any(file.path in gone for file in part.files)]

    def commit(self, commit: Commit) -> Outcome:
        listing = commit.listing
        if listing.carried and not listing.repacks:
            kept = listing.carried[0]
            files = catalog_files(listing, commit.skipped)
            if commit.parts == kept.catalog.parts and files == (kept.catalog.files, kept.catalog.skipped):
                return _unchanged(kept.manifest)
        staying = [part.file for part in commit.parts if part.file.path.startswith(f"{DATA}/")]
        if gone := staying and misplaced(self.job.store, [DATA], staying):
            raise StorageError(
                f"{self.job.spec.output} has lost all or some of {some_of(gone)}: "
                "restore that, or replace all its rows with --mode overwrite"
            )
        commit_parts(self.job, commit)
        outcome = self.finish()
        if outcome.state == "committed" and listing.carried and self.job.spec.action == "convert":
            return replace(outcome, changes=count_changes(listing, commit.parts, commit.skipped))
        return outcome

    def is_decided(self) -> bool:
        return is_decided(self.job.store, self.job.generation)

    def is_published(self) -> bool:
        return newest_generation(self.job.store) >= self.job.generation

    def finish(self) -> Outcome:
        job, output = self.job, self.job.spec.output
        manifest = recover(job.store)
        clear_staging(job.store, job.generation)
        winner = manifest and manifest.change_at(job.generation)
        if manifest and winner is None and manifest.generation > job.generation:
            return Outcome("failed", f"{output} has had too many commits since: see if it has these rows", 1)
        if manifest is None or winner != job.goal.change:
            return Outcome("failed", f"another job committed to {output} first: run this one again", 1)
        try:
            skipped = load_catalog(job.store, manifest).skipped
        except FileNotFoundError:
            if newest_generation(job.store) == manifest.generation:
                raise
            return self.finish()  # One more commit has replaced the catalog.
        failures = [Failure(entry.file.name, entry.cause) for entry in skipped]
        return replace(_unchanged(manifest), state="committed", failures=failures)


def _unchanged(manifest: Manifest) -> Outcome:
    return Outcome("unchanged", rows=manifest.rows, parts=len(manifest.parts), nbytes=manifest.nbytes)
