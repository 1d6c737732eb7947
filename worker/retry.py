"""The one retry policy of both runners. Bad input never gets here: it fails its file at once."""

import signal
from typing import Literal, NamedTuple

from shardmill.tasks.progress import Unit
from shardmill.tasks.spec import JobSpec

_TRIES = {"transient": 6, "crash": 3, "hang": 3}
_BASE_SECONDS = 300
_STEP_SECONDS = 3600
_SLOWEST_BYTES_PER_SECOND = 1e6


class Setback(NamedTuple):
    """Why an attempt did not end."""

    kind: Literal["transient", "crash", "hang"]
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


def retry_delay(setback: Setback, attempts: int) -> float | None:
    """Seconds to wait after this many failed attempts, or None to give up."""
    if attempts >= _TRIES[setback.kind]:
        return None
    return 0.25 * 2**attempts if setback.kind == "transient" else 0


def time_limit(spec: JobSpec, unit: Unit) -> float:
    allowance = round(unit.nbytes / _SLOWEST_BYTES_PER_SECOND)
    if unit.kind in ("probe", "convert"):
        return spec.options.time_limit or _BASE_SECONDS + allowance
    return _STEP_SECONDS + allowance
