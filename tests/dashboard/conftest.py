import functools
from types import SimpleNamespace

import pytest

import shardmill as sm
from support.dashboard import Dashboard
from support.servers import RedisServer, Worker
from support.traps import ONE_FILE, Inputs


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
