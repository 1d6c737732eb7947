"""The base of every sink that writes another program's format.

The commit is decided by storing its `Publication` in the journal, which only one writer can do. From
then on any process may carry it out, any number of times, until its `Ending` is stored.
"""

import contextlib
import importlib.util
import os
from collections.abc import Sequence

from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.commit import clear_staging
from shardmill.storage.dataset.manifest import (
    Part,
    PartFile,
    Skipped,
    generation_key,
    generations,
    newest_generation,
)
from shardmill.storage.errors import MissingExtraError, ShardmillError, UsageError
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Outcome
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.shards import InputSplit
from shardmill.tasks.sinks.base import Commit
from shardmill.tasks.sinks.export.modes import list_export
from shardmill.tasks.sinks.export.publications import (
    DECIDED,
    ENDED,
    Ending,
    ExportedRows,
    Publication,
    Written,
    latest_publication,
    load_ending,
    load_publication,
    overtaken,
)
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.target import ExportTarget
from shardmill.tasks.sinks.shard_rows import ShardRows


class ExportSink(ExportTarget):
    """Writes shards in parallel where no reader sees them, and publishes them all in one step.

    A subclass implements `exists`, `holds`, `write_shard` and `publish`, and narrows `stored_type`.
    """

    def compare(self) -> Listing | Outcome:
        spec = self.job.spec
        if self.library and not importlib.util.find_spec(self.library[0]):
            raise UsageError(str(MissingExtraError(f"an export to {self.export.sink}", self.library[1])))
        was_committing = self._carry_out()
        generation, own = newest_generation(self.journal, ENDED) + 1, latest_publication(self.journal)
        exists = self.exists()
        recorded = self.recorded() if exists else None
        held = self._held(recorded or own) if exists else None
        if held and own and own.job != spec.id and spec.expects is not None and own.generation > spec.expects:
            raise overtaken(spec, own)
        if exists and spec.options.mode == "ignore":
            return self._outcome(held)
        listing = list_export(spec, self.export, generation, held.contents if held else None, exists=exists)
        if listing is None or (was_committing and held and held.change == listing.change):
            return self._outcome(held)
        if self.journal.location != self.job.store.location:  # The job checks its own store.
            self.journal.check_write_new()
        assert listing.export
        return replace(listing, export=replace(listing.export, follows=recorded.id if recorded else ""))

    def _held(self, latest: Publication | None) -> Publication | None:
        """Return the latest commit if the output still has its rows. Refuse an append that may repeat any."""
        if latest and latest.export.sink != self.export.sink:
            raise UsageError(
                f"{self.location} holds an export to {latest.export.sink}: choose another output"
            )
        if latest and self.holds(latest):
            return latest
        if (
            self.job.spec.options.mode == "append"
            and not self.is_empty()
            and (latest or self.looks_exported())
        ):
            cause = "was rolled back or replaced after" if latest else "has lost the record of"
            raise UsageError(
                f"{self.location} {cause} the last export, so an append cannot tell which inputs it holds: "
                "export the new ones to another output, or all with --mode overwrite, which drops its rows"
            )
        return None

    def write(self, name: str, shard: ShardRows) -> Part:
        first, splits = shard.splits[0], self.export.splits or ("",)
        assert isinstance(first, InputSplit)
        split = splits[first.file.sides[0] if len(splits) > 1 else 0]
        rows = ExportShard(
            name, split, shard, self.stored_schema(shard.schema), self.tensors, self.staging(name)
        )
        try:
            detail = self.write_shard(rows) or b""
        finally:
            if rows.error:
                raise rows.error
        if not rows.is_read:
            raise ShardmillError(
                f"the sink {self.export.sink} left some rows unread: report it to its author"
            )
        files, key = rows.staging.files, self.job.staged(f"written/{name}")
        nbytes = sum(files.values()) or rows.nbytes
        written = Written(name, split, rows.rows, nbytes, files, rows.constants.files, detail)
        records.save(self.job.store, key, written)
        return Part(PartFile(key, rows.rows, nbytes, ""), [], [], None)

    def discard(self, part: Part) -> None:
        self.store.delete_folder(self.staging(os.path.basename(part.file.path)).folder)

    def lost(self, parts: Sequence[Part]) -> list[Part]:
        def is_lost(part: Part) -> bool:
            written = records.find(self.job.store, part.file.path, Written)
            return written is None or not self.is_staged(written)

        return [part for part, gone in zip(parts, self.store.for_each(is_lost, parts), strict=True) if gone]

    def is_staged(self, written: Written) -> bool:
        """Whether all that was written for a shard is still in place."""
        sizes = written.files | written.constants
        return all((entry := self.store.stat(key)) and entry.size == size for key, size in sizes.items())

    def commit(self, commit: Commit) -> Outcome:
        job, goal, failed = self.job, commit.listing.export, commit.skipped
        assert goal
        shards = records.load_all(job.store, [part.file.path for part in commit.parts], Written)
        latest = self.recorded() if goal.follows else latest_publication(self.journal)
        earlier = latest.contents if latest and goal.mode != "create" else None
        kept = earlier if earlier and goal.schema else ExportedRows(commit.schema, {}, {}, {}, [])
        read = [file for file in commit.listing.fresh if file.name not in failed]
        skipped = [Skipped(file, failed[file.name]) for file in commit.listing.fresh if file.name in failed]
        contents = ExportedRows(
            commit.schema,
            kept.origins | {goal.settings: commit.origin},
            kept.inputs | {goal.settings: [*kept.inputs.get(goal.settings, []), *read]},
            kept.skipped | {goal.settings: skipped},
            [*kept.shards, *shards],
            kept.files,
        )
        publication = Publication(
            os.urandom(12).hex(),
            job.generation,
            job.goal.change,
            job.spec.id,
            self.export,
            goal.mode,
            self.stored_schema(commit.schema),
            shards,
            contents,
            run=job.spec.run,
            follows=goal.follows,
        )
        if not self.is_decided():
            publication = self.prepare(publication, earlier)
            records.save(self.journal, generation_key(DECIDED, job.generation), publication)
        return self.finish()

    def is_decided(self) -> bool:
        return newest_generation(self.journal, DECIDED) >= self.job.generation

    def is_published(self) -> bool:
        return newest_generation(self.journal, ENDED) >= self.job.generation

    def finish(self) -> Outcome:
        job = self.job
        self._carry_out()
        self._clear(job.generation)
        ending = load_ending(self.journal, job.generation)
        if ending.change != job.goal.change:
            return Outcome("failed", f"another job committed to {self.location} first: run this one again", 1)
        if ending.refusal:
            return Outcome("failed", ending.refusal, 1)
        return replace(self._outcome(latest_publication(self.journal)), state="committed")

    def _carry_out(self) -> bool:
        """Carry out the commit that was decided, if it has not ended, and say whether there was one."""
        journal = self.journal
        generation, ended = newest_generation(journal, DECIDED), newest_generation(journal, ENDED)
        if generation <= ended:
            if ended:  # Its process may have died before it had cleared up.
                with contextlib.suppress(OSError):  # A finished output may be read-only.
                    self._clear(ended)
            return False
        publication = load_publication(journal, generation)
        if publication.export.sink != self.export.sink:
            raise UsageError(
                f"{self.location} holds an unfinished export to {publication.export.sink}: run it again"
            )
        # It may be another job's commit, with other settings.
        export = replace(publication.export, location=self.location)
        owner = type(self)(RunState(replace(self.job.spec, export=export)))
        published = load_ending(journal, generation - 1).published if generation > 1 else 0
        try:
            owner.publish(publication)
            ending = Ending(publication.change, generation)
        except UsageError as error:
            ending = Ending(publication.change, published, str(error))
        records.save(journal, generation_key(ENDED, generation), ending)
        journal.delete(
            generation_key(DECIDED, old) for old in generations(journal, DECIDED) if old < published
        )
        self._clear(generation)
        return True

    def _clear(self, generation: int) -> None:
        self.clear(generation)
        clear_staging(self.job.store, generation)

    def _outcome(self, publication: Publication | None) -> Outcome:
        location = self.location if self.location != self.job.spec.output else ""
        if not publication:
            return Outcome("unchanged", f"Nothing to do: {self.location} exists.", location=location)
        shards, skipped = publication.contents.shards, publication.contents.skipped.values()
        return Outcome(
            "unchanged",
            failures=[Failure(entry.file.name, entry.cause) for entries in skipped for entry in entries],
            rows=sum(shard.rows for shard in shards),
            parts=sum(bool(shard.rows) for shard in shards),
            nbytes=sum(shard.nbytes for shard in shards),
            location=location,
        )
