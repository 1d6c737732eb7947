"""Forked processes that say which call crashed or hung, which the standard library's pools cannot."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from shardmill.storage.errors import TransientError
from shardmill.worker.retry import AttemptFailure

Report = Callable[[Any], None]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1


class Event(NamedTuple):
    """News of the call that was started with this tag."""

    tag: Any
    kind: Literal["report", "result", "failure"]
    value: Any


@dataclass
class _Child:
    process: BaseProcess
    pipe: Connection
    tag: Hashable = None
    limit: float = 0
    deadline: float = 0


def usable_cpus() -> int:
    """Count the cores that this process may run on, less what a container's quota withholds."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))])


def _cpu_quotas(memberships: Path, root: Path) -> Iterator[float]:
    """Yield each limit, in cores, on this process's control groups and those above them."""
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                files = (Path(root, controllers, level.relative_to("/"), name) for name in names)
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


def _keep_freed_memory() -> None:
    """Stop glibc from handing each batch's arrays back to the kernel, only to fault them in for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies. Elsewhere a child ends when it next reports."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Pool:
    """Calls `serve(request, report)` in children that are forked on demand, so `serve` may be a closure."""

    def __init__(self, size: int, serve: Callable[[Any, Report], Any]) -> None:
        self._size, self._serve = size, serve
        self._idle: list[_Child] = []
        self._busy: dict[Connection, _Child] = {}

    @property
    def running(self) -> int:
        return len(self._busy)

    @property
    def has_room(self) -> bool:
        return self.running < self._size

    def start(self, tag: Hashable, request: Any, limit: float) -> None:
        """Begin a call in an idle or new child, which is killed if it takes over `limit` seconds."""
        child = self._idle.pop() if self._idle else self._fork()
        child.tag, child.limit, child.deadline = tag, limit, time.monotonic() + limit
        self._busy[child.pipe] = child
        with contextlib.suppress(OSError):  # `events` reports a child that has died.
            child.pipe.send(request)

    def events(self, timeout: float) -> Iterator[Event]:
        """Wait up to `timeout` seconds, and yield the reports, results and failures of running calls."""
        ready = wait(list(self._busy), timeout)
        for pipe, child in list(self._busy.items()):
            if pipe in ready:
                yield self._receive(child)
            if pipe in self._busy and time.monotonic() > child.deadline:
                self._end(self._busy.pop(pipe))
                yield Event(child.tag, "failure", AttemptFailure.hang(child.limit))

    def _receive(self, child: _Child) -> Event:
        try:
            kind, value = child.pipe.recv()
        except (EOFError, OSError):
            child.process.join(1)
            self._end(self._busy.pop(child.pipe))
            return Event(child.tag, "failure", AttemptFailure.crash(child.process.exitcode))
        if kind != "report":
            self._idle.append(self._busy.pop(child.pipe))
        return Event(child.tag, kind, value)

    def _fork(self) -> _Child:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=self._work, args=(theirs, ours), daemon=True
        )
        process.start()
        theirs.close()
        return _Child(process, ours)

    def _work(self, pipe: Connection, parents_end: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        die_with_parent()
        _keep_freed_memory()
        for inherited in (parents_end, *self._busy):
            inherited.close()

        def send(kind: str, value: Any) -> None:
            try:
                pipe.send((kind, value))
            except OSError:  # The parent is gone.
                os._exit(1)

        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                request = pipe.recv()
                try:
                    send("result", self._serve(request, lambda value: send("report", value)))
                except TransientError as error:
                    send("failure", AttemptFailure("transient", str(error)))

    @staticmethod
    def _end(child: _Child) -> None:
        child.process.kill()
        child.process.join()
        child.pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        children = [*self._idle, *self._busy.values()]
        for child in children:
            child.process.kill()
        for child in children:
            self._end(child)
