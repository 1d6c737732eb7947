"""Turn records into HTML. Everything is escaped: no template marks anything as safe."""

import datetime
import time
from typing import Any

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shardmill import __version__
from shardmill.dashboard import charts
from shardmill.dashboard.jobs import JOBS_PER_PAGE, count_states
from shardmill.job import as_status, no_worker
from shardmill.report.outcomes import count, printable, size
from shardmill.report.progress import describe
from shardmill.worker.queue.ledger.records import JobStatus

_MOST_CHARACTERS = 2000


class Pages:
    def __init__(self, **known: Any) -> None:
        """Every template sees what is `known`."""
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("shardmill.dashboard"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        filters = (count, size, number, duration, moment, text, sentence, last_name, share, elapsed, stage)
        self._templates.filters |= {function.__name__: function for function in filters}
        helpers = (charts.shard_map, charts.throughput, charts.trace, count_states, no_worker)
        self._templates.globals |= {function.__name__: function for function in helpers}
        self._templates.globals |= {"version": __version__, "jobs_per_page": JOBS_PER_PAGE, **known}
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
    """Of bounded length, and with no character that would hide or reorder its neighbours."""
    return printable(words[:_MOST_CHARACTERS]) + "…" * (len(words) > _MOST_CHARACTERS)


def sentence(message: str) -> str:
    """An error's message, which is written to follow `Error:`."""
    message = text(message)
    if message.partition(" ")[0].isalpha():  # A path or a file's name keeps its case.
        message = message[0].upper() + message[1:]
    return message + "." * (not message.endswith((".", "…")))


def last_name(location: str) -> str:
    return text(location.rstrip("/").rpartition("/")[2] or location)


def share(job: JobStatus) -> float:
    """How much of the conversion is done, from 0 to 1."""
    if job.state in ("committed", "unchanged"):
        return 1
    return job.nbytes / job.total_bytes if job.total_bytes and job.stage in ("convert", "commit") else 0


def elapsed(job: JobStatus) -> str:
    return duration(max((job.ended or time.time()) - job.started, 0)) if job.started else ""


def stage(job: JobStatus) -> str:
    return describe(as_status(job), 0).partition(":")[0] if job.state == "running" else job.state.capitalize()
