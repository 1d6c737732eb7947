"""Turn records into HTML. Everything is escaped: no template marks anything as safe."""

from collections.abc import Callable
from typing import Any

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shardmill import __version__
from shardmill.dashboard.charts import shard_map, throughput, trace
from shardmill.dashboard.formatting import FILTERS, page_link
from shardmill.dashboard.jobs import FAILURES_PER_PAGE, JOBS_PER_PAGE, count_states
from shardmill.dashboard.short_names import short_inputs, short_names
from shardmill.job import no_worker
from shardmill.report.outcomes import count, size
from shardmill.report.stages import STAGES

_FILTERS: tuple[Callable[..., Any], ...] = (count, size, *FILTERS)
_FUNCTIONS = (shard_map, throughput, trace, count_states, no_worker, page_link, short_names, short_inputs)


class Pages:
    """The compiled templates."""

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
        self._templates.filters |= {function.__name__: function for function in _FILTERS}
        self._templates.globals |= {function.__name__: function for function in _FUNCTIONS}
        self._templates.globals |= {"version": __version__, "stages": STAGES, **known}
        self._templates.globals |= {"jobs_per_page": JOBS_PER_PAGE, "failures_per_page": FAILURES_PER_PAGE}
        for name in self._templates.list_templates():  # Compiled now, so that no visitor waits for it.
            self._templates.get_template(name)

    def render(self, request: Request, name: str, status: int = 200, **values: Any) -> HTMLResponse:
        # Links are relative, so a proxy may serve the dashboard under any prefix.
        root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
        values |= {"root": root, "is_admitted": getattr(request.state, "is_admitted", False)}
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status)
