"""Find out from storage which job's dataset an output holds, without letting slow storage hold up a page."""

import functools
import threading

import msgspec

from shardmill.storage.dataset.manifest import MANIFESTS, find_manifest
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.records import BOOKKEEPING
from shardmill.storage.stores import open_store
from shardmill.storage.stores.base import Entry
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.planning.resuming import expected_generation
from shardmill.worker.queue.ledger.records import JobStatus, Submission

_FIRST_WAIT_SECONDS, _WAIT_SECONDS = 3, 0.05
_MOST_WATCHED = 256


class Holding(msgspec.Struct, frozen=True):
    """What a job's output holds now."""

    job: str | None = None  # That which last committed to it. None: there is no dataset.
    rows: int = 0
    refusal: str = ""  # Why the job cannot be resumed, if it cannot.
    problem: str = ""  # Why storage could not be asked. The other fields then say nothing.


def dataset_of(job: Submission) -> str:
    """Return the place that a job writes or checks. A verification's output is only a folder within it."""
    return job.output.removesuffix(f"/{BOOKKEEPING}/verify") if job.action == "verify" else job.output


def find_holding(job: JobStatus) -> Holding:
    """Look at the job's output. If that takes over 50 ms, return what the last look found."""
    return _watch(job.submission, job.state).look()


class _Watch:
    """Looks at one output, in at most one thread at a time, which a dead mount may keep for ever."""

    def __init__(self, job: Submission) -> None:
        self._job, self._lock = job, threading.Lock()
        self._thread: threading.Thread | None = None
        self._holding = Holding(problem="storage is slow to answer")
        self._manifests: list[Entry] | None = None  # As they were when `_holding` was read.

    def look(self) -> Holding:
        with self._lock:
            patience = _WAIT_SECONDS if self._thread else _FIRST_WAIT_SECONDS
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._refresh, daemon=True)
                self._thread.start()
        self._thread.join(patience)
        return self._holding

    def _refresh(self) -> None:
        try:
            store = open_store(dataset_of(self._job))
            if (manifests := list(store.walk(MANIFESTS))) != self._manifests:
                manifest = find_manifest(store)
                held = Holding(manifest.job, manifest.rows, self._refusal()) if manifest else Holding()
                self._holding, self._manifests = held, manifests
        except (OSError, ShardmillError) as error:
            self._holding, self._manifests = Holding(problem=str(error)), None

    def _refusal(self) -> str:
        try:
            expected_generation(RunState.load(self._job.output, self._job.id, self._job.run))
        except UsageError as error:
            return str(error)
        return ""


@functools.lru_cache(_MOST_WATCHED)
def _watch(job: Submission, _state: str) -> _Watch:
    """The state is part of the key, so that no look from before a commit is shown after it."""
    return _Watch(job)
