import functools
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

import shardmill as sm
from support.dashboard import Dashboard
from support.servers import PATIENCE, RedisServer, Worker
from support.traps import ONE_FILE, Inputs

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A Redis, a worker with two slots, and a dashboard with its default settings."""
    folder = tmp_path_factory.mktemp("site")
    with (
        RedisServer(folder) as redis,
        Worker(redis.url, folder, "--import=support.trapped") as worker,
        Dashboard(env={"SHARDMILL_REDIS": redis.url}) as dashboard,
    ):
        submit = functools.partial(sm.submit, redis=redis.url, shard_size=ONE_FILE)
        yield SimpleNamespace(redis=redis, worker=worker.ready(), dashboard=dashboard, submit=submit)


@pytest.fixture
def inputs(tmp_path):
    return Inputs(tmp_path / "in", files=4)


@pytest.fixture
def waiting(site, inputs, out):
    """A job on a queue that no worker serves."""
    job = site.submit(inputs, out, queue="idle")
    yield job
    job.cancel()


@pytest.fixture(scope="package")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the dashboard's tests need chromium on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A test that expects an error, as from a server that it has stopped, names it in `page.expected`."""
    with browser.new_context(reduced_motion="reduce") as context:
        page, errors, origins = context.new_page(), [], set()
        page.expected = ()
        page.set_default_timeout(PATIENCE * 1000)
        page.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert [error for error in errors if not any(word in error for word in page.expected)] == []
    assert len(origins) == 1
