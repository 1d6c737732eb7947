"""What each format tells an export: its settings, the columns that it can store, and how to write them."""

import functools
from abc import abstractmethod
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from shardmill.storage.columns.types import (
    SOURCE_COLUMN,
    TEXT,
    List,
    Ragged,
    Record,
    Schema,
    Tensor,
    TensorEncoding,
    Type,
)
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.stores import Store
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import PlanSummary
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.readers.settings import parse_settings
from shardmill.tasks.sinks.base import Sink
from shardmill.tasks.sinks.export.publications import ExportedRows, Publication
from shardmill.tasks.sinks.export.shard import SPLIT_COLUMN, ExportShard, Staging


class SinkSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A sink's own options. Subclass it with one field, and its default, for each `--sink-option`."""

    source: bool = True  # Whether to write the column `_source`.


class ExportTarget(Sink):
    """The half of `ExportSink` that a format implements or overrides."""

    settings_type: ClassVar[type[SinkSettings]] = SinkSettings
    modes: ClassVar[tuple[str, ...]] = ("create", "append", "overwrite", "ignore")
    schemes: ClassVar[tuple[str, ...]] = ()  # Of the URLs that it writes to, besides those of stores.
    state_folder: ClassVar[str] = ""  # The subfolder of an output for its journal and a job's state.
    tensors: ClassVar[TensorEncoding] = "arrow"
    has_split_column: ClassVar[bool] = True  # Whether a row's split is told by the column `_split`.
    library: ClassVar[tuple[str, str] | None] = None  # A module that it needs, and the extra that has it.
    constants_place: ClassVar[str]  # For the plan.

    def __init__(self, job: RunState) -> None:
        super().__init__(job)
        assert job.spec.export
        self.export, self.location = job.spec.export, job.spec.export.location

    @functools.cached_property
    def settings(self) -> Any:
        return parse_settings(self.settings_type, self.export.options, self.export.sink, "sink")

    @functools.cached_property
    def store(self) -> Store:
        """Where files are staged."""
        return self.job.store

    @functools.cached_property
    def journal(self) -> Store:
        """Where commits are decided and recorded."""
        return self.store

    @classmethod
    def locate(cls, location: str) -> str:
        """Check an output, and return it as any process will understand it, whatever its working folder."""
        return location

    @abstractmethod
    def exists(self) -> bool:
        """Whether the output holds any data, whoever wrote it."""

    def is_empty(self) -> bool:
        """Whether an output that exists is known to have no rows, so that an append can repeat none."""
        return False

    @abstractmethod
    def holds(self, publication: Publication) -> bool:
        """Whether the rows of this commit are still in the output."""

    def looks_exported(self) -> bool:
        """Whether the output shows signs of an export. If no record of that is left, `append` is refused."""
        return False

    def recorded(self) -> Publication | None:
        """Return the latest commit, if the output stores that apart from the `journal`.

        A sink that does so must refuse to publish an append unless that `follows` the stored commit.
        """
        return None

    def stored_type(self, kind: Type) -> Type | None:
        """Return the type that holds the values of `kind` exactly in the output, or None if there is none.

        By default a single value keeps its type, and the method is called again for those that are nested.
        """
        if isinstance(kind, Tensor | List | Ragged):
            element = self.stored_type(kind.element)
            return element and replace(kind, element=element)
        if isinstance(kind, Record):
            fields = {name: found for name, field in kind.fields if (found := self.stored_type(field))}
            return Record.of(fields) if fields and len(fields) == len(kind.fields) else None
        return kind

    def remedy(self) -> str:
        """Say what to do about a column that has no stored type."""
        return "leave it out with --exclude, or change it with --set"

    def check_columns(self, schema: Schema, mode: str) -> None:
        """Raise `UsageError` if the output cannot take columns of these names and stored types."""

    @abstractmethod
    def write_shard(self, shard: ExportShard) -> bytes | None:
        """Write all of a shard's batches durably and out of sight. Return what the commit needs to know."""

    def prepare(self, publication: Publication, earlier: ExportedRows | None) -> Publication:
        """Complete a commit's record before it is decided. `earlier` is what it adds to or replaces."""
        return publication

    @abstractmethod
    def publish(self, publication: Publication) -> None:
        """Bring the new shards into sight. A repeat, even at the same moment, must change nothing.

        Raise `UsageError` only if the commit has not happened and never can. It is then given up.
        """

    def clear(self, generation: int) -> None:
        """Delete all that was staged for a commit that has ended."""
        self.store.delete_folder(self._staging_folder(generation))

    def stored_schema(self, schema: Schema) -> Schema:
        """Return the columns that the output gets for rows of this schema. Raises `UsageError`."""
        added = [SOURCE_COLUMN] * self.settings.source
        added += [SPLIT_COLUMN] * (bool(self.export.splits) and self.has_split_column)
        if taken := set(added) & set(schema.names):
            raise UsageError(f"the export adds a column {min(taken)}, which the rows have: --exclude it")
        fields = [*schema.fields, *((name, TEXT) for name in added)]
        stored = {name: found for name, kind in fields if (found := self.stored_type(kind))}
        if unfit := [f"{name!r} ({kind})" for name, kind in fields if name not in stored]:
            raise UsageError(
                f"{self.export.sink} has no exact form for the column {some_of(unfit)}: {self.remedy()}"
            )
        return Record.of(stored)

    def check(self, listing: Listing, schema: Schema) -> None:
        assert listing.export
        if not schema.fields:  # Every input has failed, which the job goes on to report.
            return
        stored, held = self.stored_schema(schema), listing.export.schema
        if held and (other := set(stored.fields) - set(self.stored_schema(held).fields)):
            columns = some_of([f"{name!r} ({kind})" for name, kind in stored.fields if (name, kind) in other])
            raise UsageError(
                f"{self.location} has no column {columns}, and an append cannot change its columns: "
                "export all the inputs with --mode overwrite"
            )
        self.check_columns(stored, listing.export.mode)

    def notes(self, schema: Schema, plan: PlanSummary) -> list[str]:
        stored = dict(self.stored_schema(schema).fields)
        widened = [
            f"{name} from {kind} to {stored[name]}"
            for name, kind in schema.fields
            if str(stored[name]) != str(kind)
        ]
        notes = [f"Widened exactly for {self.export.sink}: {some_of(widened, 20)}."] if widened else []
        has_constants = plan.reader == "dataset" or any(role.role == "constant" for role in plan.roles)
        return notes + [f"Any constants go to {self.constants_place}."] * has_constants

    def staging(self, name: str) -> Staging:
        """Return a place for the files of one attempt, which has this name."""
        return Staging(self.store, f"{self._staging_folder(self.job.generation)}/{name}")

    def _staging_folder(self, generation: int) -> str:
        return f".shardmill-staging-{generation:08}"
