"""Read a frame's rows in this process, in order, with no job and no output."""

from collections.abc import Iterator

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Schema
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.query import Query, is_linear, with_reader
from shardmill.tasks.planning.absences import missing_columns
from shardmill.tasks.planning.cutting import cut_inputs
from shardmill.tasks.planning.dependencies import without_absorbed
from shardmill.tasks.planning.schema import agree
from shardmill.tasks.planning.shards import LARGEST_SHARD
from shardmill.tasks.query.columns import null_column, source_column
from shardmill.tasks.query.opening import find_query_inputs, open_query
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.query.wrapping import raising_faults_of
from shardmill.tasks.readers.base import Probed, Reading, Rows, probe_whole
from shardmill.tasks.readers.batches import cut_to_fit


class Stream:
    """The rows of a query. Every input is probed at once, so a wrong frame fails before its first row."""

    def __init__(
        self, query: Query, workspace: Workspace | None = None, *, trial: bool = False, is_peek: bool = False
    ) -> None:
        """`is_peek` says that only the first rows are wanted, so a database need not be counted."""
        # A join needs the sizes of its sides.
        choice = find_query_inputs(query, "", mode="peek" if is_peek and is_linear(query) else "create")
        self._reader = open_query(with_reader(query, choice.reader), workspace=workspace, trial=trial)
        files = without_absorbed([self._probe(file) for file in choice.files])
        layout = self._reader.arrange(files, None)
        self._decision, self.fills = layout.decision, layout.fills
        cuts = cut_inputs(self._reader, files, self._decision, LARGEST_SHARD)
        self._splits = [split for splits in cuts.splits.values() for split in splits]
        self.schema, conflicts = agree({}, cuts.claims, self._reader.settle)
        if failures := missing_columns(files, layout) or cuts.failures or conflicts:
            raise InputError(f"{failures[0].file}: {failures[0].cause}")

    def _probe(self, file: InputFile) -> Probed:
        with raising_faults_of(file, named=True):
            return probe_whole(self._reader, file)

    def no_rows(self) -> pa.RecordBatch:
        columns = {name: null_column(kind, 0) for name, kind in self.schema.fields}
        return batch_of(columns | {SOURCE_COLUMN: source_column([("", 0)])}, 0)

    def __iter__(self) -> Iterator[tuple[Schema, pa.RecordBatch]]:
        """Yield batches with `_source` last, each with its schema, which widens if a later row needs that."""
        schema = self.schema
        for file, split in map(msgspec.structs.astuple, self._splits):
            with raising_faults_of(file, named=True):
                items = self._reader.read(file, split, Reading(self._decision, schema))
                for item in cut_to_fit(items, schema):
                    if isinstance(item, Rows) and len(item.batch):
                        schema = self._schema_for(schema_of(item.batch), schema)
                        batch = conform_batch(item.batch, schema)
                        yield schema, batch.append_column(SOURCE_COLUMN, source_column(item.runs))

    def _schema_for(self, found: Schema, before: Schema) -> Schema:
        """Widen the schema for a batch. Where a column holds numbers and text, each batch keeps its own."""
        return exactly_wider(before, found) or unify_schemas([self.schema, found], self._reader.settle)


def exactly_wider(first: Schema, second: Schema) -> Schema | None:
    """Return the schema that holds both exactly, if there is one."""
    try:
        return unify_schemas([first, second])
    except TypeConflict:
        return None
