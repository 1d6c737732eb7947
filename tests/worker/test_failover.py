"""A managed Redis fails over: its name moves to the promoted replica, and open connections stay behind."""

import contextlib

import pytest

import shardmill as sm
from shardmill.worker.queue.ledger.server import QueueError, Server
from support.servers import PATIENCE, SHORT_LEASE, RedisServer, Worker, until


class Pair(contextlib.ExitStack):
    """A primary and its replica. `url` leads to the primary, through a link that stands in for DNS."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.url = folder, f"unix://{folder}/name"
        self.old, self.new = self._start("old"), self._start("new")
        (folder / "name").symlink_to("old")
        self.new.client.replicaof("127.0.0.1", self.old.port)
        until(lambda: self.new.client.info("replication")["master_link_status"] == "up")

    def _start(self, name):
        files = ["--unixsocket", self._folder / name, "--dbfilename", f"{name}.rdb"]
        return self.enter_context(RedisServer(self._folder, *files, "--repl-diskless-sync-delay", 0))

    def fail_over(self):
        self.new.client.replicaof("NO", "ONE")
        (self._folder / "moved").symlink_to("new")
        (self._folder / "moved").replace(self._folder / "name")
        self.old.client.replicaof("127.0.0.1", self.new.port)


@pytest.fixture
def pair(tmp_path_factory):
    with Pair(tmp_path_factory.mktemp("pair")) as pair:  # The path of a socket must be short.
        yield pair


def test_a_worker_follows_the_name(pair, inputs, tmp_path, out):
    with Worker(pair.url, tmp_path, slots=1, lease=SHORT_LEASE) as worker:
        sm.submit(inputs, out, redis=pair.url).wait(PATIENCE)
        pair.fail_over()
        sm.submit(inputs, tmp_path / "after", redis=pair.url).wait(PATIENCE)
        until(lambda: [found.name for found in pair.new.monitor.workers()] == [worker.name])
    inputs.assert_converted(tmp_path / "after")


def test_the_first_write_after_it_succeeds(pair):
    server = Server(pair.url)
    server.check()
    pair.fail_over()
    assert pair.new.client.lrange(server.upload_list([b"item"]), 0, -1) == [b"item"]


def test_a_demoted_server_that_refuses_even_reads_is_left(pair):
    server = Server(pair.url)
    server.check()
    pair.old.client.config_set("replica-serve-stale-data", "no")
    pair.old.client.config_set("masterauth", "wrong")  # So that it never catches up.
    pair.fail_over()
    with pytest.raises(QueueError, match="refused a command"):
        server.call("workers")
    assert server.call("workers") == {}
