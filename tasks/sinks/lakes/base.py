"""What the sinks of all versioned tables share: a commit that happens once, however often it is tried.

No table format makes a commit idempotent. So each commit carries its publication's id, is made only after
the log was searched for that id, and succeeds only as the very next version after the one that was searched.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import Schema, arrow_schema
from shardmill.storage.errors import TransientError, UsageError
from shardmill.storage.records import EXPORTED_CONSTANTS
from shardmill.tasks.sinks.export.folder import FolderSink
from shardmill.tasks.sinks.export.publications import ExportedRows, Publication

COMMIT_PROPERTY = "shardmill.commit"  # Holds the publication's id in the table's log.
NO_VERSION = -1
_MOST_TRIES = 10
_DATA_FILE = re.compile(r"(data/)?part-[0-9]{5,}-[0-9]{5,}-[0-9a-f]{24}\.\w+")  # As `arrange` names them.

# Whether a table has a commit's rows. It is "unknown" if that part of the log has been cleaned up.
Standing: TypeAlias = Literal["absent", "held", "replaced", "unknown"]


class NewFile(msgspec.Struct, frozen=True):
    name: str  # From the table's folder.
    nbytes: int
    rows: int
    detail: bytes


class TableChange(msgspec.Struct, frozen=True):
    """A commit, as the process that runs the table's library is told of it."""

    mode: str
    packed_schema: bytes
    id: str = ""
    since: int = NO_VERSION  # The table's version when the commit was decided.
    files: list[NewFile] = []

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.packed_schema))


class TableState(msgspec.Struct, frozen=True):
    """A table's newest version, and how a change stands there."""

    version: int = NO_VERSION
    standing: Standing = "absent"
    obstacle: str = ""  # Why the table cannot take the change.
    has_sources: bool = False  # Whether it has rows, and the column `_source`.


def standing_in(log: Iterable[tuple[str | None, bool]], commit_id: str, versions: int) -> Standing:
    """Look for a commit in a log, which has `versions` entries unless it was cleaned up.

    The newest entry comes first. Each is a commit's id, and whether that commit replaced all rows.
    """
    count, is_replaced = 0, False
    for found, replaces in log:
        if found == commit_id:
            return "replaced" if is_replaced else "held"
        count, is_replaced = count + 1, is_replaced or replaces
    return "unknown" if count < versions and not is_replaced else "absent"


class TableSink(FolderSink):
    """Moves the staged files into a table's folder, where no reader sees them before the table's commit."""

    data_folder = ""  # Within the table, with a final slash.
    extension: str

    @abstractmethod
    def look(self, change: TableChange) -> TableState:
        """Read the table's newest version."""

    @abstractmethod
    def commit_after(self, version: int, change: TableChange) -> bool:
        """Commit the change as the version after this one. Return False if another writer has taken that."""

    def look_briefly(self) -> TableState:
        """Read the table's newest version, with no change to judge."""
        return self.look(TableChange("", b""))

    def check_columns(self, schema: Schema, mode: str) -> None:
        if mode != "create":
            self._refuse_obstacle(self.look(TableChange(mode, self._packed(schema))))

    def holds(self, publication: Publication) -> bool:
        return self.look(self._change(publication)).standing in ("held", "unknown")

    def looks_exported(self) -> bool:
        return any(map(_DATA_FILE.fullmatch, self.names())) or self.look_briefly().has_sources

    def arrange(self, publication: Publication) -> dict[str, str]:
        keys = [key for shard in publication.shards if shard.rows for key in shard.files]
        stem = f"{self.data_folder}part-{publication.generation:05}"
        return {key: f"{stem}-{at:05}-{publication.id}{self.extension}" for at, key in enumerate(keys)}

    def prepare(self, publication: Publication, earlier: ExportedRows | None) -> Publication:
        publication = super().prepare(publication, earlier)
        state = TableState() if publication.mode == "create" else self.look_briefly()
        # Earlier versions still need their data files, until the table's own clean-up.
        obsolete = [name for name in publication.obsolete if name.startswith(f"{EXPORTED_CONSTANTS}/")]
        return replace(publication, obsolete=obsolete, detail=str(state.version).encode())

    def publish(self, publication: Publication) -> None:
        change = self._change(publication)
        self.move_files(publication)
        for _ in range(_MOST_TRIES):
            state = self.look(change)
            if state.standing not in ("held", "replaced"):
                if change.mode == "create" and state.version != NO_VERSION:
                    state = replace(state, obstacle="another program has created it meanwhile")
                if state.obstacle:
                    self.store.delete(publication.moves.values())
                self._refuse_obstacle(state)
                if not self.commit_after(state.version, change):
                    continue
            self.store.delete(publication.obsolete)
            return
        raise TransientError(f"other writers keep committing to {self.location}")

    def _refuse_obstacle(self, state: TableState) -> None:
        if state.obstacle:
            raise UsageError(
                f"{self.location} cannot take these rows, as {state.obstacle}: export to another table"
            )

    def _packed(self, schema: Schema) -> bytes:
        return arrow_schema(schema, self.tensors).serialize().to_pybytes()

    def _change(self, publication: Publication) -> TableChange:
        files = [
            NewFile(publication.moves[key], nbytes, shard.rows, shard.detail)
            for shard in publication.shards
            if shard.rows
            for key, nbytes in shard.files.items()
        ]
        return TableChange(
            publication.mode,
            self._packed(publication.columns),
            publication.id,
            int(publication.detail),
            files,
        )
