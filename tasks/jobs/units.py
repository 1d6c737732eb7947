"""What a job tells its runner: the units that are due, the plan, and how it ended."""

from typing import Literal, TypeAlias, get_args

import msgspec

from shardmill.storage.inputs import Failure

SerialStageName: TypeAlias = Literal["list", "plan", "commit", "compare", "report"]
ParallelStageName: TypeAlias = Literal["probe", "count", "spill", "combine", "sift", "convert", "check"]
StageName: TypeAlias = Literal[SerialStageName, ParallelStageName]


class Unit(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One piece of work. Running it twice, even at once, does no harm."""

    kind: StageName
    id: str
    label: str = ""  # Its first file, how many more there are, and its number among units with the same.
    nbytes: int = 0  # An estimate of the data that it covers.
    rows: int | None = None
    table: str = ""  # Where its instructions are stored.
    offset: int = 0
    size: int = 0

    @property
    def is_parallel(self) -> bool:
        """Whether it is one of a round's units, and not the serial stage between two rounds."""
        return self.kind in get_args(ParallelStageName)


class Role(msgspec.Struct, frozen=True):
    """What becomes of one named thing in the input."""

    name: str
    role: str  # "column", "constant" or "excluded".
    type: str
    note: str = ""


class PlanSummary(msgspec.Struct, frozen=True):
    """A plan as users see it: what a row is, what becomes of each array, and how much there is to do."""

    reader: str
    sentence: str
    roles: list[Role]
    notes: list[str]
    files: int
    rows: int | None  # None: known only after reading.
    nbytes: int  # An estimate, before compression.
    shards: int
    failures: list[Failure]


class Due(msgspec.Struct, frozen=True):
    """The units that may run now. Nothing else is due until they have all ended."""

    units: list[Unit]
    finished: list[Unit] = []  # Those of the same round that have ended already.
    plan: PlanSummary | None = None


class ChangedInputs(msgspec.Struct, frozen=True):
    """Some inputs, by name, and their number of rows."""

    files: list[str]
    rows: int


class Changes(msgspec.Struct, frozen=True):
    """What an `append` or a `sync` did to a dataset."""

    added: ChangedInputs
    redone: ChangedInputs
    dropped: ChangedInputs
    replaced_rows: int  # Those that the redone files had before.


class Outcome(msgspec.Struct, frozen=True):
    """How a run ended."""

    state: Literal["committed", "unchanged", "inspected", "verified", "failed", "cancelled"]
    message: str = ""
    exit_status: int = 0
    failures: list[Failure] = []  # If the job has not failed, these files were skipped.
    rows: int = 0
    parts: int = 0
    nbytes: int = 0
    location: str = ""  # Of an export that keeps its state elsewhere.
    compared: int = 0  # The inputs that a verification read again.
    plan: PlanSummary | None = None
    changes: Changes | None = None
    unmatched: dict[str, int] = {}  # Of the rows read, those with no match in the right side of each join.
    is_snapshot_lost: bool = False  # It failed for that alone, so a new run may well succeed.
