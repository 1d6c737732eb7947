"""The one retry policy of both runners. Bad input never gets here: it fails its file at once."""

import signal
from typing import Literal, NamedTuple

from shardmill.tasks.jobs.units import Outcome, Unit

ADVANCE = Unit("list", "advance")  # Asks storage what is due.

# A unit that dies with its whole worker is seldom the cause, so it gets many tries.
_TRIES = {"transient": 6, "io": 6, "crash": 3, "hang": 3, "death": 10}
BACKOFF_SECONDS = 0.25
_BASE_SECONDS = 300
_STEP_SECONDS = 3600
_SLOWEST_BYTES_PER_SECOND = 1e6


class Setback(NamedTuple):
    """Why an attempt did not end."""

    # "transient" is never a file's fault. "io" is an error that a bad disk under one file also gives.
    kind: Literal["transient", "io", "crash", "hang", "death"]
    cause: str

    @classmethod
    def crash(cls, exit_code: int | None) -> "Setback":
        if exit_code == -signal.SIGKILL:
            return cls("crash", "the process reading it was killed, most likely for lack of memory")
        how = signal.Signals(-exit_code).name if exit_code and exit_code < 0 else f"status {exit_code}"
        return cls("crash", f"the process reading it crashed ({how}): check that it is not damaged")

    @classmethod
    def hang(cls, seconds: float) -> "Setback":
        return cls(
            "hang", f"reading it took over {seconds:g} s: check that it is not damaged, or raise --time-limit"
        )

    def ending(self, output: str) -> Outcome:
        """The outcome of a run that this has stopped."""
        return Outcome(
            "failed", f"cannot go on with {output}: {self.cause}. Finished work is kept, for a rerun", 1
        )


DEATH = Setback("death", "each worker that read it died, most likely for lack of memory")


class Attempt(NamedTuple):
    unit: Unit
    failed: int = 0  # The attempts before it.
    lost_to: str | None = None  # If set, the unit is not to be run but given up, with this cause.
    delay: float = 0  # Seconds to wait first.

    def after(self, setback: Setback) -> "Attempt | None":
        """What to try next, or None if the run cannot go on."""
        delay = retry_delay(setback, self.failed + 1)
        if delay is not None:
            return self._replace(failed=self.failed + 1, delay=delay)
        if setback.kind == "transient" or self.lost_to or self.unit == ADVANCE:
            return None
        return Attempt(self.unit, lost_to=setback.cause)

    def time_limit(self, chosen: float | None) -> float:
        """Seconds until it counts as hung. The user's choice is for the units that read files."""
        allowance = round(self.unit.nbytes / _SLOWEST_BYTES_PER_SECOND)
        if self.unit.kind in ("probe", "convert"):
            return chosen or _BASE_SECONDS + allowance
        return _STEP_SECONDS + allowance


def retry_delay(setback: Setback, attempts: int) -> float | None:
    """Seconds to wait after this many failed attempts, or None to give up."""
    if attempts >= _TRIES[setback.kind]:
        return None
    return BACKOFF_SECONDS * 2**attempts if setback.kind in ("transient", "io") else 0
