"""Find out from storage which job's dataset an output holds, without letting slow storage hold up a page."""

import functools
import threading

import msgspec

from shardmill.storage import records
from shardmill.storage.dataset.manifest import MANIFESTS, generation_key, newest_generation
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.stores import Store, open_store
from shardmill.storage.stores.base import Entry
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.planning.resuming import expected_generation
from shardmill.tasks.sinks.export.publications import ENDED, expected_export_generation, latest_publication
from shardmill.worker.queue.ledger.records import JobStatus, Submission

_FIRST_WAIT_SECONDS, _WAIT_SECONDS = 3, 0.05
_MOST_WATCHED = 256


class Holding(msgspec.Struct, frozen=True):
    """What a job's output holds now."""

    job: str | None = None  # That which last committed to it. None if none has.
    rows: int = 0
    refusal: str = ""  # Why the job cannot be resumed, if it cannot.
    problem: str = ""  # Why storage could not be asked. The other fields then say nothing.


def find_holding(job: JobStatus, *, may_resume: bool) -> Holding:
    """Look at the job's output. If that takes over 50 ms, return what the last look found.

    With `may_resume`, also find out whether a later commit bars the job from going on.
    """
    return _watch(job.submission, job.state, may_resume).look()


class _Watch:
    """Looks at one output, in at most one thread at a time, which a dead mount may keep for ever."""

    def __init__(self, job: Submission, may_resume: bool) -> None:
        self._job, self._may_resume, self._lock = job, may_resume, threading.Lock()
        self._thread: threading.Thread | None = None
        self._holding = Holding(problem="storage is slow to answer")
        self._commits: list[Entry] | None = None  # As they were when `_holding` was read.

    def look(self) -> Holding:
        with self._lock:
            patience = _WAIT_SECONDS if self._thread else _FIRST_WAIT_SECONDS
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._refresh, daemon=True)
                self._thread.start()
        self._thread.join(patience)
        return self._holding

    def _refresh(self) -> None:
        job = self._job
        folder, read = (ENDED, _read_export) if job.sink else (MANIFESTS, _read_dataset)
        try:
            store = open_store(job.output if job.sink else job.place)
            if (commits := list(store.walk(folder))) != self._commits:
                self._holding, self._commits = read(store, job, self._may_resume), commits
        except (OSError, ShardmillError) as error:
            self._holding, self._commits = Holding(problem=str(error)), None


class _PartRows(msgspec.Struct, gc=False):
    rows: int


class _Committed(msgspec.Struct):
    """The fields of a manifest that are needed here. Reading all of it takes several times as long."""

    job: str
    parts: list[_PartRows]


def _read_dataset(store: Store, job: Submission, may_resume: bool) -> Holding:
    if not (generation := newest_generation(store)):
        return Holding()
    latest = records.load(store, generation_key(MANIFESTS, generation), _Committed)
    rows = sum(part.rows for part in latest.parts)
    try:
        if may_resume:
            expected_generation(_stored_run(job))
    except UsageError as error:
        return Holding(latest.job, rows, str(error))
    return Holding(latest.job, rows)


def _read_export(store: Store, job: Submission, may_resume: bool) -> Holding:
    if not (latest := latest_publication(store)):
        return Holding()
    rows = sum(shard.rows for shard in latest.contents.shards)
    try:
        if may_resume:
            expected_export_generation(_stored_run(job))
    except UsageError as error:
        return Holding(latest.job, rows, str(error))
    return Holding(latest.job, rows)


def _stored_run(job: Submission) -> RunState:
    return RunState.load(job.output, job.id, job.run)


@functools.lru_cache(_MOST_WATCHED)
def _watch(job: Submission, _state: str, may_resume: bool) -> _Watch:
    """The state is part of the key, so that no look from before a commit is shown after it."""
    return _Watch(job, may_resume)
