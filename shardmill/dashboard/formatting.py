"""The functions by which templates write numbers, times, names and a job's figures."""

import datetime
import time
from typing import Any
from urllib.parse import urlencode

from shardmill.dashboard.jobs import JobSearch
from shardmill.report.outcomes import printable
from shardmill.report.stages import STAGES, StageWords
from shardmill.worker.queue.ledger.records import JobStatus

_MOST_CHARACTERS = 2000


def number(value: Any, digits: int = 6) -> str:
    """Write a number with its thousands apart. A float gets about `digits` significant digits."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:,.{digits}g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)


def duration(seconds: float) -> str:
    """Write a length of time in its one or two largest units."""
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 9.95 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24:,} d {hours % 24} h"


def moment(seconds: float) -> str:
    """Write a time in ISO form, which the page's script turns into local time."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def text(words: str) -> str:
    """Bound a text's length, and escape any character that would hide or reorder its neighbours."""
    return printable(words[:_MOST_CHARACTERS]) + "…" * (len(words) > _MOST_CHARACTERS)


def sentence(message: str) -> str:
    """Make a sentence of an error's message, which is written to follow `Error:`."""
    message = text(message)
    if message.partition(" ")[0].isalpha():  # A path or a file's name keeps its case.
        message = message[0].upper() + message[1:]
    message = message.removesuffix(":")  # In a terminal, a list follows.
    return message + "." * (not message.endswith((".", "…")))


def last_name(location: str) -> str:
    """Return the last step of a path or URL."""
    return text(location.rstrip("/").rpartition("/")[2] or location)


def share(job: JobStatus) -> float:
    """Return how much of the job's data is done, from 0 to 1."""
    if job.has_succeeded:
        return 1
    return job.nbytes / job.total_bytes if job.total_bytes else job.units_done / max(job.units, 1)


def elapsed(job: JobStatus) -> str:
    """Write how long a job has run."""
    return duration(max((job.ended or time.time()) - job.started, 0)) if job.started else ""


def age(seconds: float) -> float:
    """Return how many seconds ago a time was."""
    return time.time() - seconds


def stage(job: JobStatus) -> str:
    """Say what a running job is doing, or the state of any other."""
    return STAGES[job.stage].doing if job.state == "running" else job.state.capitalize()


def counted_stage(job: JobStatus) -> StageWords:
    """Return the words for the stage that the job's figures are of, or will be."""
    return STAGES[job.counted or ("check" if job.action == "verify" else "convert")]


def page_link(search: JobSearch, **changes: Any) -> str:
    """Return the link to another page of the same list of jobs."""
    given = {"q": search.q, "state": search.state} | changes
    return "?" + urlencode({name: value for name, value in given.items() if value})


FILTERS = (number, duration, moment, age, text, sentence, last_name, share, elapsed, stage, counted_stage)
