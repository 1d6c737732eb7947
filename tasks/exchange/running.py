"""Run the exchanges of a query: as rounds of a job, or at once in this process."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.tasks.exchange.planning import ExchangePlanner, InputsRefused, RoundDue
from shardmill.tasks.exchange.units import ExchangePlan, Ingesting, Task, perform_task
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import SerialStageName, Unit
from shardmill.tasks.planning.shards import LARGEST_SHARD
from shardmill.tasks.query.workspace import ExchangeRequest, Workspace

T = TypeVar("T")


class _Instructions(msgspec.Struct, array_like=True):
    task: Task
    names: dict[str, list[str]]  # As `JobExchanges._names` gives them.


class JobExchanges:
    """Answers the requests of a job's readers. `RoundDue` and `InputsRefused` pass up through those."""

    def __init__(self, job: RunState, files: Sequence[InputFile]) -> None:
        self._job, self._files = job, files
        self._unmatched: dict[str, Counter[str]] = {}

    def __call__(self, size: int, request: ExchangeRequest) -> str:
        planner = ExchangePlanner(request, self._job.workspace, size)
        key = planner.result()
        self._unmatched[key] = planner.unmatched
        return key

    @property
    def unmatched(self) -> dict[str, int]:
        """The rows that joins found no match for before they were spilled."""
        return dict(sum(self._unmatched.values(), Counter()))

    def _names(self, request: ExchangeRequest) -> dict[str, list[str]]:
        """Map the name by which a side of a combination knows each input to the job's names for it."""
        wanted = {probed.file for probed in request.files}
        names: dict[str, list[str]] = {}
        for file in self._files:
            for inner in _on_each_side(file):
                if inner in wanted:
                    names.setdefault(inner.name, []).append(file.name)
        return names

    def attempt(self, plan: Callable[[], T], number: int, then: SerialStageName) -> T | None:
        """Return what `plan` does if its exchanges are done. Otherwise add the round that is due."""
        while True:
            failed = len(self._job.failures())
            try:
                planned = plan()
                # An input that has just failed must have no say in the exchange, which was made with it.
                if len(self._job.failures()) == failed:
                    return planned
            except InputsRefused as refused:
                self._job.record_failures("plan", _renamed(refused.failures, self._names(refused.request)))
            except RoundDue as due:
                self._add_round(due, number, then)
                return None

    def _add_round(self, due: RoundDue, number: int, then: SerialStageName) -> None:
        names = self._names(due.request)

        def instructions(task: Task) -> _Instructions:
            splits = task.splits if isinstance(task, Ingesting) else []
            return _Instructions(task, {split.file.name: names[split.file.name] for split in splits})

        self._job.add_round(number, [(unit, instructions(task)) for unit, task in due.work], due.plan, then)


def _on_each_side(file: InputFile) -> Iterator[InputFile]:
    yield file
    if file.via:
        yield from _on_each_side(file.via.file)


def _renamed(failures: Iterable[Failure], names: dict[str, list[str]]) -> list[Failure]:
    return [Failure(name, failure.cause) for failure in failures for name in names[failure.file]]


class _Renaming(Watcher):
    """Tells another watcher which file is being read by the job's name for it."""

    def __init__(self, watcher: Watcher, names: dict[str, list[str]]) -> None:
        self._watcher, self._names = watcher, names

    def reading(self, file: str) -> None:
        self._watcher.reading(self._names[file][0] if file else "")

    def wrote(self, rows: int, nbytes: int) -> None:
        self._watcher.wrote(rows, nbytes)


def run_unit(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Do one unit of an exchange's round, and record any input that fails in it."""
    plan = job.shared(unit.table, ExchangePlan)
    task, names = msgspec.structs.astuple(job.instructions(unit, _Instructions))
    if failures := perform_task(plan, unit.id, task, _Renaming(watcher, names)):
        job.record_failures(unit.id, _renamed(failures, names))


def private_workspace() -> Workspace:
    """Return a workspace whose exchanges run in this process, in a temporary folder of its own."""
    folder = tempfile.mkdtemp(prefix="shardmill-")

    def exchange(request: ExchangeRequest) -> str:
        while True:
            try:
                return ExchangePlanner(request, folder, LARGEST_SHARD).result()
            except InputsRefused as refused:
                failures = refused.failures
            except RoundDue as due:
                results = (perform_task(due.plan, unit.id, task, Watcher()) for unit, task in due.work)
                failures = next(filter(None, results), [])
            if failures:
                raise InputError(f"{failures[0].file}: {failures[0].cause}")

    workspace = Workspace(folder, exchange)
    weakref.finalize(workspace, _remove, folder, os.getpid())
    return workspace


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader must leave it to its parent.
        shutil.rmtree(folder, ignore_errors=True)
