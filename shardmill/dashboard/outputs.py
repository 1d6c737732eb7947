"""Find out from storage which job's dataset an output holds, without letting slow storage hold up a page."""

import functools
import threading
from collections.abc import Callable

import msgspec

from shardmill.storage import records
from shardmill.storage.dataset.manifest import MANIFESTS, Manifest, generation_key, newest_generation
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.stores import Store, open_store
from shardmill.storage.stores.base import Entry
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.planning.resuming import refuse_if_overtaken
from shardmill.tasks.sinks.export.publications import ENDED, latest_publication
from shardmill.tasks.sinks.export.resuming import expected_export_generation, open_journal
from shardmill.worker.queue.ledger.records import JobStatus, Submission

_FIRST_WAIT_SECONDS, _WAIT_SECONDS = 3, 0.05
_MOST_WATCHED = 256


class Holding(msgspec.Struct, frozen=True):
    """What a job's output holds now."""

    job: str | None = None  # The job that last committed to it, if any has.
    rows: int = 0
    refusal: str = ""  # Why the job cannot be resumed, if it cannot.
    problem: str = ""  # Why storage could not be asked. The other fields then say nothing.


def find_holding(job: JobStatus, *, may_resume: bool) -> Holding:
    """Look at the job's output. If that takes over 50 ms, return what the last look found.

    With `may_resume`, also find out whether a later commit bars the job from going on.
    """
    may_be_overtaken = may_resume and job.action != "verify"
    return _watch(job.submission, job.state, may_be_overtaken).look()


class _Watch:
    """Looks at one output, in at most one thread at a time, which a dead mount may keep for ever."""

    def __init__(self, job: Submission, may_resume: bool) -> None:
        self._job, self._may_resume, self._lock = job, may_resume, threading.Lock()
        self._thread: threading.Thread | None = None
        self._store: Store | None = None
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
            self._store = self._store or _open_commits(job)
            if (commits := list(self._store.walk(folder))) != self._commits:
                self._holding, self._commits = read(self._store, job, self._may_resume), commits
        except (OSError, ShardmillError) as error:
            self._holding, self._commits = Holding(problem=str(error)), None


def _open_commits(job: Submission) -> Store:
    """Return the store in which the commits to a job's output are recorded."""
    return open_journal(RunState.load(job.output)) if job.sink else open_store(job.place)


class _PartRows(msgspec.Struct, gc=False):
    rows: int


class _BriefManifest(Manifest, frozen=True, kw_only=True):
    """A manifest that has only the rows of each part. It is read ten times as fast."""

    parts: list[_PartRows]  # type: ignore[assignment]


def _read_dataset(store: Store, job: Submission, may_resume: bool) -> Holding:
    if not (generation := newest_generation(store)):
        return Holding()
    latest = records.load(store, generation_key(MANIFESTS, generation), _BriefManifest)
    refusal = _refusal(job, lambda run: refuse_if_overtaken(run, latest)) if may_resume else ""
    return Holding(latest.job, latest.rows, refusal)


def _read_export(store: Store, job: Submission, may_resume: bool) -> Holding:
    if not (latest := latest_publication(store)):
        return Holding()
    refusal = _refusal(job, expected_export_generation) if may_resume else ""
    return Holding(latest.job, sum(shard.rows for shard in latest.contents.shards), refusal)


def _refusal(job: Submission, check: Callable[[RunState], object]) -> str:
    """Return why `check` refuses to resume the job's stored run, if it does."""
    try:
        check(RunState.load(job.output, job.id, job.run))
    except UsageError as error:
        return str(error)
    return ""


@functools.lru_cache(_MOST_WATCHED)
def _watch(job: Submission, _state: str, may_resume: bool) -> _Watch:
    """Return the watch on a job's output. Each state has its own, so no look outlasts a commit."""
    return _Watch(job, may_resume)
