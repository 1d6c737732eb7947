"""Turn records into HTML. Everything is escaped: no template marks anything as safe."""

import datetime
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shardmill import __version__
from shardmill.dashboard import charts
from shardmill.dashboard.jobs import FAILURES_PER_PAGE, JOBS_PER_PAGE, Listing, count_states
from shardmill.dashboard.names import short_inputs, short_names
from shardmill.job import no_worker
from shardmill.report.outcomes import count, printable, size
from shardmill.report.stages import STAGES, StageWords
from shardmill.worker.queue.ledger.records import JobStatus

_MOST_CHARACTERS = 2000


class Pages:
    def __init__(self, **known: Any) -> None:
        """Compile the templates. Each of them sees what is `known`."""
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("shardmill.dashboard"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        filters: tuple[Callable[..., Any], ...] = (
            count,
            size,
            number,
            duration,
            moment,
            text,
            sentence,
            last_name,
            share,
            elapsed,
            age,
        )
        filters += (stage, counted_stage)
        self._templates.filters |= {function.__name__: function for function in filters}
        helpers = (
            charts.shard_map,
            charts.throughput,
            charts.trace,
            count_states,
            no_worker,
            address,
            short_names,
            short_inputs,
        )
        self._templates.globals |= {function.__name__: function for function in helpers}
        self._templates.globals |= {"version": __version__, "stages": STAGES, **known}
        self._templates.globals |= {"jobs_per_page": JOBS_PER_PAGE, "failures_per_page": FAILURES_PER_PAGE}
        for name in self._templates.list_templates():  # Compiled now, so that no visitor waits for it.
            self._templates.get_template(name)

    def render(self, request: Request, name: str, status: int = 200, **values: Any) -> HTMLResponse:
        # Links are relative, so a proxy may serve the dashboard under any prefix.
        root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
        values |= {"root": root, "is_admitted": getattr(request.state, "is_admitted", False)}
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status)


def number(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:,.{digits}g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 9.95 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24:,} d {hours % 24} h"


def moment(seconds: float) -> str:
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
    return text(location.rstrip("/").rpartition("/")[2] or location)


def share(job: JobStatus) -> float:
    """How much of the job's data is done, from 0 to 1."""
    if job.has_succeeded:
        return 1
    return job.nbytes / job.total_bytes if job.total_bytes else job.units_done / max(job.units, 1)


def elapsed(job: JobStatus) -> str:
    return duration(max((job.ended or time.time()) - job.started, 0)) if job.started else ""


def age(seconds: float) -> float:
    return time.time() - seconds


def stage(job: JobStatus) -> str:
    """What a running job is doing, or the state of any other."""
    return STAGES[job.stage].doing if job.state == "running" else job.state.capitalize()


def counted_stage(job: JobStatus) -> StageWords:
    """The words for the stage that the job's figures are of, or will be."""
    return STAGES[job.counted or ("check" if job.action == "verify" else "convert")]


def address(listing: Listing, **changes: Any) -> str:
    """The address of another page of the same list."""
    given = {"q": listing.q, "state": listing.state} | changes
    return "?" + urlencode({name: value for name, value in given.items() if value})
