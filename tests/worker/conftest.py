import contextlib
import functools

import pytest

import shardmill as sm
from support.servers import SHORT_LEASE, RedisServer, Worker
from support.traps import ONE_FILE, Inputs


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.redis = self.enter_context(RedisServer(folder))
        self.url, self.monitor = self.redis.url, self.redis.monitor
        self.submit = functools.partial(sm.submit, redis=self.url, shard_size=ONE_FILE)

    def start_worker(self, *arguments, lease=SHORT_LEASE, is_awaited=True, **keywords):
        worker = Worker(
            self.url, self._folder, "--import=support.trapped", *arguments, lease=lease, **keywords
        )
        self.enter_context(worker)
        return worker.ready() if is_awaited else worker


@pytest.fixture
def fleet(tmp_path):
    """A Redis of this test's own, with no worker yet."""
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    """A Redis and a worker with two slots, for the tests that break neither."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.worker = fleet.start_worker("--json", "--events", env={"TRAPPED_BACKOFF": "0.002"})
        yield fleet


@pytest.fixture
def inputs(tmp_path):
    return Inputs(tmp_path / "in")
