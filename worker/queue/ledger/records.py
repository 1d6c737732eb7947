"""The ledger's records. Times are seconds since the epoch, on Redis's clock."""

import re
from typing import Literal, NamedTuple, TypeAlias, get_args

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.units import PlanSummary, StageName, Unit
from shardmill.worker.retry import ADVANCE

DEFAULT_QUEUE = "default"

LedgerState: TypeAlias = Literal[
    "queued", "running", "failed", "cancelled", "committed", "unchanged", "verified"
]
# "interrupted" is an unfinished job that is in storage and not in Redis.
State: TypeAlias = Literal[LedgerState, "interrupted"]
ACTIVE_STATES = ("queued", "running")
LEDGER_STATES: tuple[str, ...] = get_args(LedgerState)


def check_queue(name: str) -> str:
    """Return the name, or raise `UsageError` if a queue cannot have it."""
    if not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a queue: use letters, digits, '.', '_' and '-'")
    return name


class Submission(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A queued run: enough to find its spec in storage, and so to restore it."""

    id: str
    run: str
    action: str
    inputs: str  # The first few, for display.
    output: str
    queue: str
    time_limit: float | None = None
    submitted: float | None = None
    target: str = ""  # The dataset that a verification checks, or where an export goes.
    sink: str = ""  # An export's.
    mode: str = ""  # The save mode. A job that writes no rows has none.
    is_resumed: bool = False

    @property
    def place(self) -> str:
        """What the job writes or checks. `output` is where it keeps its state, which may be elsewhere."""
        return self.target or self.output


class Kept(NamedTuple):
    """The parts of a dataset that an append or a sync leaves as they are."""

    parts: int
    rows: int
    nbytes: int


NOTHING_KEPT = Kept(0, 0, 0)


class JobStatus(Submission, frozen=True, kw_only=True, omit_defaults=False):
    """A job's state, stage, counts, rate and times at one moment."""

    state: State
    stage: StageName = "list"
    probes: int = 0  # Batches of files.
    probes_done: int = 0
    # The figures below are of the whole job, with the work of its earlier runs and the rows that an append
    # keeps. `counted` is the stage whose units they count: the latest that is parallel and not the probing.
    counted: StageName | Literal[""] = ""
    units: int = 0
    units_done: int = 0
    running: int = 0
    rows: int = 0
    nbytes: int = 0
    total_bytes: int = 0
    kept_parts: int = 0  # The `kept_` figures are the share of these that the output held already.
    kept_rows: int = 0
    kept_bytes: int = 0
    rate: float = 0  # Bytes a second: recent while units run, and the run's mean once it has ended.
    failed_files: int = 0
    message: str = ""  # Why it failed or, while it runs, why a unit is being tried again.
    started: float | None = None
    ended: float | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def has_succeeded(self) -> bool:
        return self.state in ("committed", "unchanged", "verified")

    @property
    def units_left(self) -> int:
        """The units of the present stage that have not ended."""
        if self.stage == "probe":
            return self.probes - self.probes_done
        return self.units - self.units_done if self.stage == self.counted else 1

    @property
    def seconds_left(self) -> float | None:
        is_known = self.is_active and self.rate >= 1
        return (self.total_bytes - self.nbytes) / self.rate if is_known else None

    @property
    def submission(self) -> Submission:
        return msgspec.convert(self, Submission, from_attributes=True)


class Figures(msgspec.Struct, frozen=True):
    """A job's status, plan and map at one moment."""

    status: JobStatus
    plan: PlanSummary | None
    unit_states: str  # A letter for each unit that the status counts: waiting, running, done or failed.


class JobEvent(msgspec.Struct, frozen=True):
    """An entry in a job's log."""

    time: float
    kind: Literal["submitted", "resumed", "restored", "retried", "worker lost", "slot lost", "ended"]
    who: str  # A user or a worker.
    detail: str  # Why a unit was tried again, or the state in which the job ended.


class StageStart(msgspec.Struct, frozen=True, array_like=True):
    """When a run began a stage."""

    stage: StageName
    time: float


class Ticket(msgspec.Struct, frozen=True):
    """The ledger's record of a unit that has been sent to a queue and has not ended."""

    task: str
    worker: str
    rows: int
    nbytes: int
    entry: str | None = None
    attempts: int = 0
    deaths: int = 0  # Leases that ran out.
    lost_to: str | None = None

    @property
    def unit(self) -> Unit:
        return msgspec.json.decode(self.entry, type=tuple[int, Unit])[1] if self.entry else ADVANCE


class Activity(msgspec.Struct, frozen=True):
    """A unit that is running, or has run."""

    job: str
    unit: str
    task: str
    label: str  # Its first file, and how many more there are.
    worker: str
    seconds: float
    rows: int
    nbytes: int
    total_bytes: int
    attempt: int


class WorkerStatus(msgspec.Struct, frozen=True):
    """What a worker reports of itself at each tick."""

    name: str
    queues: list[str]
    slots: int
    memory: int  # Bytes, over all its processes.
    started: float
    seen: float = 0  # When it last answered.


class Backlog(msgspec.Struct):
    """The work that waits on one queue, and the workers that serve it."""

    queue: str
    jobs: int = 0
    units: int = 0  # Known, and neither running nor done.
    nbytes: int = 0
    workers: int = 0
    slots: int = 0


class ProgressSample(msgspec.Struct, frozen=True, array_like=True):
    """A job's totals at one moment. They fall back if a failed file makes it plan again."""

    time: float
    rows: int
    nbytes: int


class Cause(msgspec.Struct, frozen=True):
    """One reason for which files of a job have failed."""

    cause: str
    count: int
    files: list[str]  # The first twenty.
    offset: int  # Where they begin in `Monitor.failures`.


class JobPage(msgspec.Struct, frozen=True):
    """A page of the list of jobs, with the counts of the whole list."""

    active: int
    total: int
    counts: dict[str, int]  # By state. A search narrows them, and a choice of state does not.
    jobs: list[JobStatus]
