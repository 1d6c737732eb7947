"""A real redis-server on a free loopback port, and real worker processes."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import redis

from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.server import Server

PATIENCE = 90  # Seconds. Only a failing test waits this long.
SHORT_LEASE = 2.4
# So that a child process can import `support`.
PYTHONPATH = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))


def until(condition, patience=PATIENCE):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {patience} s: {condition}"
        time.sleep(0.03)
    return value


def shards_done(status):
    """The stages before count their units too."""
    return status.units_done if status.stage == "convert" else 0


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer(contextlib.AbstractContextManager):
    """It saves nothing, so `stop` and `start` give an empty one at the same `url`."""

    def __init__(self, folder, *settings, url="redis://127.0.0.1:{port}", port_setting="--port"):
        assert shutil.which("redis-server"), "the queue's tests need redis-server on PATH"
        self.port = free_port()
        self.url = url.format(port=self.port)
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", "0", port_setting, str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), "--logfile", "redis.log", *map(str, settings)]
        self.client = redis.Redis.from_url(self.url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))
        self.monitor = Monitor(Server(self.url))
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command)
        until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.client.close()
        self.stop()


class Worker(contextlib.AbstractContextManager):
    """`shardmill worker`, in a process group of its own. It can import the modules in tests/."""

    def __init__(self, url, folder, *arguments, slots=2, lease=None, env=None, prefix=()):
        self._url, self._log = url, Path(folder, f"worker-{os.urandom(3).hex()}.log")
        command = [*prefix, sys.executable, "-m", "shardmill", "worker", f"--concurrency={slots}", *arguments]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, command), *([f"--lease={lease}"] if lease else [])],
                env={**os.environ, "SHARDMILL_REDIS": url, "PYTHONPATH": PYTHONPATH, **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.name = f"{self.process.pid}@{socket.gethostname()}"

    def ready(self):
        monitor = Monitor(Server(self._url))

        def is_listed():
            assert self.process.poll() is None, self.log
            return self.name in [worker.name for worker in monitor.workers()]

        until(is_listed)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_all(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def __exit__(self, *_):
        self.kill()
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log[-4000:])  # Shown if the test fails.
