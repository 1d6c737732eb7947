"""`shardmill up`: a private Redis and the processes that use it, which start and stop together."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from shardmill.storage.errors import ShardmillError
from shardmill.worker.pool import die_with_parent
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.server import QueueError, Server

_SHARDMILL = [sys.executable, "-P", "-m", "shardmill"]
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESTART_SECONDS = 1  # So that a worker which dies as it starts does not take a core.


def run_stack(worker_arguments: Sequence[str], port: int, *, as_json: bool) -> int:
    """Run until a signal comes or Redis stops. A worker that dies after its first start is replaced."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise ShardmillError(
            "there is no redis-server or valkey-server on PATH: install one with `apt install redis-server`, "
            "`dnf install valkey`, `brew install redis` or `conda install -c conda-forge redis-server`. "
            "`shardmill convert` needs no server"
        )
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        # Only this user can enter the folder, and so reach the socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-")))
        url = f"unix://{folder}/redis.sock"
        settings = ["--port", "0", "--unixsocket", f"{folder}/redis.sock", "--save", "", "--dir", str(folder)]
        redis = stack.enter_context(_running([program, *settings, "--logfile", "redis.log"], url))
        monitor = Monitor(Server(url))
        while _workers(monitor) is None:
            _watch({"Redis": redis}, folder / "redis.log")
        worker = [*_SHARDMILL, "worker", *worker_arguments, *["--json"] * as_json]
        current_worker = stack.enter_context(contextlib.ExitStack())
        processes = {"Redis": redis, "the worker": current_worker.enter_context(_running(worker, url))}
        dashboard = [*_SHARDMILL, "dashboard", "--json", f"--port={port}"]
        page = _address_of(stack.enter_context(_running(dashboard, url, stdout=subprocess.PIPE)))
        while not _workers(monitor):
            _watch(processes, folder / "redis.log")
        click.echo(json.dumps({"redis": url, "dashboard": page}) if as_json else _greeting(url, page))
        while True:
            _watch({"Redis": redis}, folder / "redis.log")
            if (status := processes["the worker"].poll()) is not None:
                click.echo(f"The worker stopped with status {status}, and is started again.", err=True)
                current_worker.close()
                time.sleep(_RESTART_SECONDS)
                processes["the worker"] = current_worker.enter_context(_running(worker, url))
    return 0


def _address_of(dashboard: subprocess.Popen[bytes]) -> str | None:
    """Return the dashboard's address, or None if it did not start. Jobs can run without it."""
    assert dashboard.stdout
    return json.loads(dashboard.stdout.readline() or "{}").get("url")


def _greeting(url: str, page: str | None) -> str:
    running = f"Redis, a worker and the dashboard, at {page}," if page else "Redis and a worker"
    return (
        f"{running} are running. Ctrl-C stops them.\n"
        "To submit a job, in another terminal:\n\n"
        f"  export SHARDMILL_REDIS={url}\n  shardmill submit 'scans/*.h5' -o out --wait\n"
    )


def _workers(monitor: Monitor) -> int | None:
    try:
        return len(monitor.workers())
    except QueueError:
        return None


def _watch(processes: dict[str, subprocess.Popen[bytes]], redis_log: Path) -> None:
    time.sleep(0.1)
    for name, process in processes.items():
        if process.poll() is not None:
            last = redis_log.read_text().splitlines()[-1:] if name == "Redis" and redis_log.exists() else []
            raise ShardmillError(": ".join([f"{name} stopped with status {process.returncode}", *last]))


@contextlib.contextmanager
def _running(command: list[str], url: str, stdout: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program in a session of its own, so that Ctrl-C reaches only us and Redis can be stopped last."""
    process = subprocess.Popen(
        command,
        env=os.environ | {"SHARDMILL_REDIS": url},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    try:
        yield process
    finally:
        while process.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):  # Each further Ctrl-C is passed on.
                process.terminate()
                process.wait()
