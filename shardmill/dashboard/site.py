"""The dashboard's addresses. What a page shows is also under /api as JSON."""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, get_args
from urllib.parse import parse_qsl

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from shardmill.dashboard.datasets.questions import Section, Viewport
from shardmill.dashboard.datasets.supervision import SupervisedChild
from shardmill.dashboard.guard import HEADERS, Guard
from shardmill.dashboard.jobs import FAILURES_PER_PAGE, Jobs, JobSearch
from shardmill.dashboard.metrics import LedgerCollector
from shardmill.dashboard.pages import Pages
from shardmill.dashboard.parameters import parameters
from shardmill.report.outcomes import by_cause
from shardmill.storage.errors import ShardmillError
from shardmill.worker.queue.ledger.server import QueueError, Server

_MOST_FORM_BYTES = 16 << 10
_PAGE = r"(\w[\w/]*)?(\?[!-~]*)?"  # Where signing in may lead back to.
_ROUTER_WORDS = {
    "Not Found": "there is no page at this address",
    "Method Not Allowed": "this address does not take that kind of request: actions are sent with POST",
}


class Site:
    """The routes, and the guard and error pages around them."""

    def __init__(
        self, redis: Server | None, location: str | None, guard: Guard, *, is_read_only: bool
    ) -> None:
        self._jobs = Jobs(redis, is_read_only=is_read_only) if redis else None
        self._location, self._guard, self._child = location, guard, SupervisedChild()
        self._pages = Pages(
            redis=redis and redis.address,
            has_dataset=location is not None,
            is_read_only=is_read_only,
            has_token=guard.has_token,
        )

    def app(self) -> Starlette:
        routes: list[BaseRoute] = [
            Route("/healthz", _health),
            Route("/login", self._sign_in, methods=["GET", "POST"]),
            Route("/logout", self._sign_out, methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]
        if self._jobs:
            routes += self._queue_routes(self._jobs) + self._dataset_routes("/jobs/{id}/dataset")
        if self._location:
            routes += [
                *self._dataset_routes("/dataset"),
                Route("/", functools.partial(self._dataset, None)),
            ]
        app = Starlette(
            routes=routes,
            middleware=[Middleware(BaseHTTPMiddleware, self._guarded)],
            exception_handlers=dict.fromkeys((HTTPException, ShardmillError, OSError), self._refuse),
            lifespan=self._lifespan,
        )
        app.router.redirect_slashes = False  # Behind a proxy, its absolute address would be wrong.
        return app

    def _queue_routes(self, jobs: Jobs) -> list[Route]:
        def overview(request: Request) -> Response:
            search = parameters(request, JobSearch)
            return self._pages.render(request, "overview", overview=jobs.overview(search), search=search)

        def job(request: Request) -> Response:
            return self._pages.render(request, "job", job=jobs.report(request.path_params["id"]))

        def failures(request: Request) -> Response:
            job, offset = jobs.find(request.path_params["id"]), parameters(request, JobSearch).offset
            found = by_cause(jobs.monitor.failures(job.id, offset, FAILURES_PER_PAGE))
            return self._pages.render(request, "failures", job=job, offset=offset, causes=found)

        def act(action: str, request: Request) -> Response:
            return _json(jobs.act(request.path_params["id"], action, request.scope["client"][0]))

        def metrics(_: Request) -> Response:
            return Response(generate_latest(LedgerCollector(jobs.monitor)), media_type=CONTENT_TYPE_LATEST)

        def api(path: str, function: Callable[..., Any]) -> Route:
            return Route(path, lambda request: _json(function(*request.path_params.values())))

        return [
            Route("/", overview),
            Route("/jobs/{id}", job),
            Route("/jobs/{id}/failures", failures),
            Route("/metrics", metrics),
            Route("/api/jobs", lambda request: _json(jobs.page(parameters(request, JobSearch)))),
            api("/api/workers", jobs.workers),
            api("/api/workers/lost", jobs.monitor.lost_workers),
            api("/api/queues", jobs.monitor.backlogs),
            api("/api/jobs/{id}", jobs.report),
            api("/api/jobs/{id}/failures", jobs.failures),
            *(
                Route(f"/api/jobs/{{id}}/{action}", functools.partial(act, action), methods=["POST"])
                for action in ("cancel", "retry", "skip")
            ),
        ]

    def _dataset_routes(self, path: str) -> list[Route]:
        sections = {path: None} | {f"{path}/{name}": name for name in get_args(Section)}
        return [
            Route(prefix + place, functools.partial(self._dataset, section))
            for place, section in sections.items()
            for prefix in ("", "/api")
        ]

    async def _dataset(self, section: Section | None, request: Request) -> Response:
        """Answer with a dataset's page, or one section of it.

        No request names a location: it is a known job's output, or the one that we were given.
        """
        viewport, location, job_id = (
            parameters(request, Viewport),
            self._location,
            request.path_params.get("id"),
        )
        if self._jobs and job_id:
            location = await run_in_threadpool(self._jobs.dataset_of, job_id)
        assert location
        found, problem = None, None
        try:
            found = await self._child.read(section or "schema", location, viewport)
        except ShardmillError as error:
            if section is None or _wants_json(request):
                raise
            problem = str(error)  # The section shows it, beneath the controls that lead away from it.
        if _wants_json(request):
            return _json(found)
        values = {
            "found": found,
            "problem": problem,
            "viewport": viewport,
            "location": location,
            "job_id": job_id,
        }
        template, status = f"dataset/{section or 'page'}", 409 if problem else 200
        return await run_in_threadpool(self._pages.render, request, template, status, **values)

    async def _sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            return RedirectResponse("./", 303)  # Which asks for the token, if the visitor needs one.
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > _MOST_FORM_BYTES:
                raise HTTPException(413, "that is too long to be a token")
        form = dict(parse_qsl(body.decode(errors="replace")))
        back = form.get("back", "")
        request.state.back = back if re.fullmatch(_PAGE, back) else ""  # Kept through a mistyped token.
        response = RedirectResponse(f"./{request.state.back}", 303)
        self._guard.sign_in(request, form.get("token", ""), response)
        return response

    async def _sign_out(self, _: Request) -> Response:
        response = RedirectResponse("./", 303)
        self._guard.sign_out(response)
        return response

    async def _guarded(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        """Answer a request if the guard lets it in, and add the security headers."""
        path = request.scope["path"]
        try:
            if path != "/healthz":
                self._guard.check_sender(request)
            if path not in ("/healthz", "/login", "/logout") and not path.startswith("/static/"):
                await run_in_threadpool(self._guard.check_visitor, request)
                request.state.is_admitted = True
            response = await answer(request)
        except HTTPException as error:
            response = self._refuse(request, error)
        response.headers.update(HEADERS)
        response.headers["Cache-Control"] = "no-cache" if path.startswith("/static/") else "no-store"
        return response

    def _refuse(self, request: Request, error: Exception) -> Response:
        """Turn an error into JSON, the sign-in page or an error page."""
        status, message, headers = 503 if isinstance(error, QueueError) else 409, str(error), None
        if isinstance(error, HTTPException):
            status, headers = error.status_code, error.headers
            message = _ROUTER_WORDS.get(error.detail, error.detail)
        if _wants_json(request):
            response = _json({"error": message}, status)
        elif status == HTTPStatus.UNAUTHORIZED:
            path, query = request.scope["path"][1:], request.scope["query_string"].decode("latin-1")
            back = getattr(request.state, "back", f"{path}?{query}" if query else path)
            response = self._pages.render(request, "login", status, back=back, is_wrong=path == "login")
        else:
            may_pass = status == 503 or (status == 404 and message not in _ROUTER_WORDS.values())
            response = self._pages.render(
                request, "problem", status, message=message, code=status, may_pass=may_pass
            )
        response.headers.update(headers or {})
        return response

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        await self._child.start()
        yield
        await self._child.stop()


async def _health(_: Request) -> Response:
    """Answer even without Redis, because restarting the dashboard would not bring it back."""
    return _json({"status": "ok"})


def _wants_json(request: Request) -> bool:
    return request.scope["path"].startswith(("/api/", "/metrics"))


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
