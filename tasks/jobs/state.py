"""One run of a job, and where its records are kept. Storage is the truth; a runner holds nothing else.

A run is a series of rounds. A round's units run in parallel, and then a serial stage decides the next.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from shardmill.storage import records
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import Failure
from shardmill.storage.records import BOOKKEEPING, staging_folder
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Outcome, PlanSummary, StageName, Unit

JOBS = f"{BOOKKEEPING}/jobs"
RUNS_KEPT = 20
_RECORD = re.compile(r"[0-9a-f]+-[0-9a-f]+\.(spec|aim|outcome)\.json")


class Round(msgspec.Struct, frozen=True):
    """Units that run in parallel, and the serial stage that follows them."""

    number: int
    units: list[Unit]
    then: StageName
    # The key of the units' instructions. Beside it, `.shared` is for all and `.then` for the next stage.
    table: str
    plan: PlanSummary | None = None


class CommitGoal(msgspec.Struct, frozen=True):
    """The commit that a run is working towards."""

    generation: int = 0
    change: str = ""


class RunState:
    """Reads and writes the records of one run, in the job's output."""

    def __init__(self, spec: JobSpec, goal: CommitGoal | None = None) -> None:
        """Open a run's state. With a `goal`, it need not `begin`, and so stores nothing to resume from."""
        self.spec = spec
        self._record = f"{JOBS}/{spec.run}-{spec.id}"
        self._goal = goal
        self._shared: tuple[str, Any] = ("", None)
        self._found_folder = os.path.isdir(spec.output)

    @classmethod
    def load(cls, output: str, job_id: str | None = None, run: str | None = None) -> "RunState":
        """Open a stored run: the newest in this output, unless the job or the run is named."""
        store = open_store(output)
        names = [f"{run}-{job_id}.spec.json"] if run else store.names(JOBS)
        names = [name for name in names if name.endswith(f"{job_id or ''}.spec.json")]
        spec = records.find(store, f"{JOBS}/{names[-1]}", JobSpec) if names else None
        if spec is None:
            raise UsageError(f"there is no job {f'{job_id} ' if job_id else ''}in {output}")
        return cls(msgspec.structs.replace(spec, output=output))

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.spec.output)

    def save(self) -> None:
        records.save(self.store, f"{self._record}.spec.json", self.spec)

    def outcome(self) -> Outcome | None:
        return records.find(self.store, f"{self._record}.outcome.json", Outcome)

    def conclude(self, outcome: Outcome) -> Outcome:
        """Store how the run ended, unless it has ended already, and return the outcome that stands.

        A run that never began, as on a finished output, stores nothing.
        """
        key = f"{self._record}.outcome.json"
        if not self.store.stat(f"{self._record}.spec.json"):
            return outcome
        if not records.save(self.store, key, outcome):
            return records.load(self.store, key, Outcome)
        with contextlib.suppress(OSError, ShardmillError):  # The next run tries again.
            self._forget_old_runs()
        return outcome

    def _forget_old_runs(self) -> None:
        """Delete the records of all but the latest runs and any that may yet go on."""
        names = {name for name in self.store.names(JOBS) if _RECORD.fullmatch(name)}
        ended_jobs: set[str] = set()
        for age, record in enumerate(sorted({name.partition(".")[0] for name in names}, reverse=True)):
            run, job_id = record.split("-")
            if f"{record}.outcome.json" in names:
                ended_jobs.add(job_id)
            if age >= RUNS_KEPT and job_id in ended_jobs:
                RunState(msgspec.structs.replace(self.spec, run=run, id=job_id))._forget()

    def _forget(self) -> None:
        """Delete this run's own records."""
        if self.generation:
            # A probe that lacks a file is of no use without the record of why.
            failed, probes = set(self.store.names(self.own("failures"))), self.staged("probes")
            spent = [name for name in self.store.names(probes) if name in failed or self.spec.run in name]
            self.store.delete(f"{probes}/{name}" for name in spent)
            self.store.delete_folder(self.own("").rstrip("/"))
        self.store.delete(f"{self._record}.{kind}.json" for kind in ("spec", "aim", "outcome"))

    @property
    def goal(self) -> CommitGoal:
        self._goal = self._goal or records.find(self.store, f"{self._record}.aim.json", CommitGoal)
        return self._goal or CommitGoal()

    @property
    def generation(self) -> int:
        """The generation of the dataset that this run is to commit, or 0 before it has begun."""
        return self.goal.generation

    def begin(self, goal: CommitGoal) -> None:
        """Store the run's spec and goal. If another process has stored a goal, that one stands."""
        self.store.check_write_new()
        self.save()
        if records.save(self.store, f"{self._record}.aim.json", goal):
            self._goal = goal

    def discard(self) -> None:
        """Remove the traces of a run that was refused, and the output folder if it was made for them."""
        self._forget()
        staging = os.path.dirname(staging_folder(0))
        keys = [entry.key for entry in self.store.walk(BOOKKEEPING)]
        if all(key.startswith(staging) and "/runs/" not in key for key in keys):
            self.store.delete(keys)  # By name, for another writer may be starting just now.
            empty = [folder for folder, _, _ in os.walk(f"{self.spec.output}/{BOOKKEEPING}", topdown=False)]
            for folder in empty + [self.spec.output] * (not self._found_folder):
                with contextlib.suppress(OSError):  # It holds something else, or is a URL.
                    os.rmdir(folder)

    def staged(self, key: str) -> str:
        """Return a key that all runs towards this generation share, so that each reuses the others' work."""
        return f"{staging_folder(self.generation)}/{key}"

    @property
    def workspace_key(self) -> str:
        """The folder through which the readers of the query share their work. A verification reuses none."""
        return self.own("workspace") if self.spec.action == "verify" else self.staged("workspace")

    @property
    def workspace(self) -> str:
        return f"{self.store.location}/{self.workspace_key}"

    def own(self, key: str) -> str:
        """Return a staged key that belongs to this run alone."""
        return self.staged(f"runs/{self.spec.run}/{key}")

    def last_round(self) -> Round | None:
        names = self.store.names(self.own("rounds"))
        return records.load(self.store, self.own(f"rounds/{names[-1]}"), Round) if names else None

    def add_round(
        self,
        number: int,
        work: Sequence[tuple[Unit, Any]],
        shared: Any,
        then: StageName,
        plan: PlanSummary | None = None,
        for_next: Any = None,
    ) -> None:
        """Store units with their instructions, so that each can fetch its own with one ranged read."""
        table = self.own(f"tables/{os.urandom(6).hex()}")
        encoded = [msgspec.msgpack.encode(instructions) for _, instructions in work]
        offsets = itertools.accumulate(map(len, encoded), initial=0)
        units = [
            msgspec.structs.replace(unit, table=table, offset=offset, size=len(data))
            for (unit, _), offset, data in zip(work, offsets, encoded, strict=False)
        ]
        self.store.together(
            lambda: self.store.write(table, b"".join(encoded)),
            lambda: records.save(self.store, f"{table}.shared", shared),
            lambda: for_next and records.save(self.store, f"{table}.then", for_next),
        )
        records.save(self.store, self.own(f"rounds/{number:06}"), Round(number, units, then, table, plan))

    def instructions(self, unit: Unit, kind: Any) -> Any:
        with self.store.open(unit.table) as blob:
            return msgspec.msgpack.decode(blob.read(unit.offset, unit.size), type=kind)

    def shared(self, table: str, kind: Any) -> Any:
        """Read what all the units of a round share, once in each process."""
        if self._shared[0] != table:
            self._shared = table, records.load(self.store, f"{table}.shared", kind)
        return self._shared[1]

    def record_failures(self, unit_id: str, failures: Iterable[Failure]) -> None:
        key = self.own(f"failures/{unit_id}")
        self.store.write(key, records.encode(key, [*self.failures_of(unit_id), *failures]))

    def failures_of(self, unit_id: str) -> list[Failure]:
        return records.find(self.store, self.own(f"failures/{unit_id}"), list[Failure]) or []

    def failures(self) -> dict[str, str]:
        """Return the cause for each file that has failed in this run."""
        found = self.store.for_each(self.failures_of, self.store.names(self.own("failures")))
        return {failure.file: failure.cause for failures in found for failure in failures}

    def failed_before(self) -> set[str]:
        """Return the files that have failed in other runs towards this generation."""
        keys = [
            entry.key for entry in self.store.walk(self.staged("runs"), lambda key: self.spec.run not in key)
        ]
        found = (
            records.find(self.store, key, list[Failure])
            for key in keys
            if "/failures/" in key and "/." not in key
        )
        return {failure.file for failures in found for failure in failures or ()}
