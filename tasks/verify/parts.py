"""Check one part against what the dataset records of it."""

import msgspec

from shardmill.storage.columns.types import part_schema
from shardmill.storage.dataset import parts
from shardmill.storage.dataset.manifest import Part, PartFile
from shardmill.storage.errors import StorageError
from shardmill.storage.inputs import Failure
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.readers.batches import joined_runs, runs_in
from shardmill.tasks.readers.stored import StoredForm


class PartCheck(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The check of a part's checksums, rows, schema and sources."""

    part: Part

    @property
    def label(self) -> str:
        return self.part.file.path or self.part.files[-1].path

    @property
    def nbytes(self) -> int:
        return self.part.file.nbytes

    def run(self, dataset: str, form: StoredForm, watcher: Watcher) -> list[Failure]:
        watcher.reading(self.label)
        store = open_store(dataset)
        for file in self.part.files:
            if file.path and (damage := _damage(store, file)):
                remedy = "restore it from a copy, or replace all rows with --mode overwrite"
                return [Failure(file.path, f"{damage}: {remedy}")]
        fault = self._mismatch(store, form) if self.part.file.path else ""
        return [Failure(self.label, f"{self.label} {fault}")] if fault else []

    def _mismatch(self, store: Store, form: StoredForm) -> str:
        """Say how the part's contents differ from its record, if they do."""
        part = self.part
        schema, batch_rows = parts.describe_file(store, part.file.path)
        counted = part.file.rows if part.is_reordered else sum(span.rows for span in part.spans)
        if batch_rows != part.batch_rows or not sum(batch_rows) == part.file.rows == counted:
            return f"has {sum(batch_rows):,} rows, which is not what the dataset records"
        if schema != part_schema(form.schema, form.encoding.tensors):
            return "does not have the dataset's schema"
        if not part.is_interleaved:
            columns = parts.read_sources(store, part.file.path, range(len(batch_rows)))
            found = joined_runs(run for column in columns for run in runs_in(column))
            if [*found] != [*joined_runs((span.source, span.rows) for span in part.spans)]:
                return "has other sources than the catalog says: replace all rows with --mode overwrite"
        return ""


def _damage(store: Store, file: PartFile) -> str:
    """Say how a file differs from the one that was written, if it does."""
    try:
        parts.check_file(store, file)
    except StorageError as error:
        if not str(error).startswith(f"{store.location}/{file.path} "):
            raise  # The store has failed, as with expired credentials. The file may be whole.
        return str(error).removeprefix(f"{store.location}/")
    return ""
