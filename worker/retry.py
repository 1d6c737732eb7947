"""The one retry policy of both runners. Bad input never gets here: it fails its file at once."""

import signal
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Outcome, Unit

ADVANCE = Unit("list", "advance")  # Asks storage what is due.

# A unit that dies with its whole worker is seldom the cause, so it gets many tries.
_TRIES = {"transient": 6, "io": 6, "crash": 3, "hang": 3, "death": 10}
BACKOFF_SECONDS = 0.25
_BASE_SECONDS = 300
_SERIAL_SECONDS = 3600
_SLOWEST_BYTES_PER_SECOND = 1e6
_RESTARTS = 2  # A table that never stands still would restart its job for ever.
RESTART_NOTICE = "The version that was being read is gone, so the job starts again on the new one."


class AttemptFailure(NamedTuple):
    """Why an attempt at a unit stopped short. Its kind decides how often the unit is tried again."""

    # "transient" is never a file's fault. "io" is an error that a bad disk under one file also gives.
    kind: Literal["transient", "io", "crash", "hang", "death"]
    cause: str

    @classmethod
    def crash(cls, exit_code: int | None) -> "AttemptFailure":
        if exit_code == -signal.SIGKILL:
            return cls("crash", "the process reading it was killed, most likely for lack of memory")
        how = signal.Signals(-exit_code).name if exit_code and exit_code < 0 else f"status {exit_code}"
        return cls("crash", f"the process reading it crashed ({how}): check that it is not damaged")

    @classmethod
    def hang(cls, seconds: float) -> "AttemptFailure":
        return cls(
            "hang", f"reading it took over {seconds:g} s: check that it is not damaged, or raise --time-limit"
        )

    def outcome(self, output: str) -> Outcome:
        """Return the outcome of a run that this failure has stopped."""
        return Outcome(
            "failed", f"cannot go on with {output}: {self.cause}. Finished work is kept, for a rerun", 1
        )


DEATH = AttemptFailure("death", "each worker that read it died, most likely for lack of memory")


class Attempt(NamedTuple):
    """One try at a unit."""

    unit: Unit
    failed: int = 0  # The attempts before it.
    lost_to: str | None = None  # If set, the unit is not to be run but given up, with this cause.
    delay: float = 0  # Seconds to wait first.

    def after(self, failure: AttemptFailure) -> "Attempt | None":
        """Return what to try next, or None if the run cannot go on."""
        delay = retry_delay(failure, self.failed + 1)
        if delay is not None:
            return self._replace(failed=self.failed + 1, delay=delay)
        if failure.kind == "transient" or self.lost_to or self.unit == ADVANCE:
            return None
        return Attempt(self.unit, lost_to=failure.cause)

    def time_limit(self, chosen: float | None) -> float:
        """Return the seconds until the attempt counts as hung. A `chosen` limit is for parallel units."""
        allowance = round(self.unit.nbytes / _SLOWEST_BYTES_PER_SECOND)
        if self.unit.is_parallel:
            return chosen or _BASE_SECONDS + allowance
        return _SERIAL_SECONDS + allowance


def restart_of(spec: JobSpec, outcome: Outcome) -> JobSpec | None:
    """Return the run that takes over from one whose version of a table is gone, or None if the job ends."""
    # A verification needs the dataset's own version, so a newer one is of no use.
    if not outcome.is_snapshot_lost or spec.restarts >= _RESTARTS or spec.action == "verify":
        return None
    # Every worker that meets the loss names the same run, which sorts before any that a user starts later.
    return replace(spec, run=f"{int(spec.run, 16) + 1:0{len(spec.run)}x}", restarts=spec.restarts + 1)


def retry_delay(failure: AttemptFailure, attempts: int) -> float | None:
    """Return the seconds to wait after this many failed attempts, or None to give up."""
    if attempts >= _TRIES[failure.kind]:
        return None
    return BACKOFF_SECONDS * 2**attempts if failure.kind in ("transient", "io") else 0
