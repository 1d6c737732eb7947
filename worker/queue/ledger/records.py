"""What the ledger holds and tells. Times are seconds since the epoch, on Redis's clock."""

import re
from typing import Literal, TypeAlias

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.units import StageName, Unit
from shardmill.worker.retry import ADVANCE

DEFAULT_QUEUE = "default"

# "interrupted" is an unfinished job that is in storage and not in Redis.
State: TypeAlias = Literal[
    "queued", "running", "interrupted", "committed", "unchanged", "verified", "failed", "cancelled"
]


def check_queue(name: str) -> str:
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


class JobStatus(Submission, frozen=True, kw_only=True, omit_defaults=False):
    state: State
    stage: StageName = "list"
    # The counts are those of the latest parallel stage: batches of files while probing, and then shards.
    units: int = 0
    units_done: int = 0
    running: int = 0
    rows: int = 0
    nbytes: int = 0
    total_bytes: int = 0
    rate: float = 0  # Bytes a second: recent while the job runs, and its mean once it has ended.
    failed_files: int = 0
    message: str = ""  # Why it failed or, while it runs, why a unit is being tried again.
    started: float | None = None
    ended: float | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def seconds_left(self) -> float | None:
        is_known = self.is_active and self.stage in ("convert", "check") and self.rate >= 1
        return (self.total_bytes - self.nbytes) / self.rate if is_known else None

    @property
    def submission(self) -> Submission:
        return msgspec.convert(self, Submission, from_attributes=True)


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
    name: str
    queues: list[str]
    slots: int
    memory: int  # Bytes, over all its processes.
    started: float


class Backlog(msgspec.Struct):
    queue: str
    jobs: int = 0
    units: int = 0  # Known, and neither running nor done.
    nbytes: int = 0
    workers: int = 0
    slots: int = 0


class Sample(msgspec.Struct, frozen=True, array_like=True):
    """A job's totals at one moment. They fall back if a failed file makes it plan again."""

    time: float
    rows: int
    nbytes: int


class Cause(msgspec.Struct, frozen=True):
    cause: str
    count: int
    files: list[str]  # The first twenty. The job's outcome has them all.


class JobPage(msgspec.Struct, frozen=True):
    active: int
    total: int
    jobs: list[JobStatus] = []
