"""A worker: one Celery consumer for each slot, under a process that keeps them and the ledger in order.

At each tick it replaces dead slots, reports itself, reconciles, and restores the jobs that Redis has lost.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from shardmill.storage.errors import ShardmillError
from shardmill.worker.app import UnitConsumer
from shardmill.worker.pool import die_with_parent
from shardmill.worker.queue.ledger.records import WorkerStatus
from shardmill.worker.queue.ledger.server import QueueError, Server
from shardmill.worker.queue.restorer import JobRestorer
from shardmill.worker.queue.slot import Slot, Timing

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_HAND_BACK = signal.SIGUSR1
_HAND_BACK_SECONDS = 3  # For a slot to hand its unit back.
_MEMORY_EVERY_SECONDS = 5
_START_SECONDS, _MOST_FAILED_STARTS = 5, 5


class Supervisor:
    """The main process of `shardmill worker`. It runs no unit itself."""

    def __init__(
        self,
        server: Server,
        queues: Sequence[str],
        slots: int,
        timing: Timing,
        *,
        events: bool,
        heartbeat: Path | None,
    ) -> None:
        self._server, self._queues, self._timing = server, list(queues), timing
        self._name = f"{os.getpid()}@{socket.gethostname()}"
        self._slots: list[BaseProcess | None] = [None] * slots
        self._began, self._failed_starts = [0.0] * slots, 0
        self._restorer = JobRestorer(server)
        self._started, self._memory, self._measure_at = time.time(), 0, 0.0
        self._is_cut_off, self._stop_requests, self._heartbeat = False, 0, heartbeat
        self._slot = Slot(server, self._name, timing, self._restorer.remember)  # Each fork gets its own copy.
        self._consumer = UnitConsumer(server, self._slot.run, queues, events=events)

    def run(self) -> None:
        """Work until SIGTERM or Ctrl-C. A second signal cuts short the wait for running units."""
        for number in _STOP_SIGNALS:
            signal.signal(number, self._request_stop)
        # Frees the children from copying every page that a collection would touch.
        gc.freeze()
        log.info(
            "worker %s has %d slot(s) for the queue %s, on Redis at %s",
            *(self._name, len(self._slots), ", ".join(self._queues), self._server.address),
        )
        try:
            while not self._stop_requests:
                self._fill_slots()
                self._tick()
                time.sleep(self._timing.tick)
        finally:
            self._stop()

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _fill_slots(self) -> None:
        for number, process in enumerate(self._slots):
            if process is None or not process.is_alive():
                if process:
                    self._note_exit(number, process.exitcode or 0)
                process = multiprocessing.get_context("fork").Process(target=self._consume, args=[number])
                process.start()
                self._slots[number], self._began[number] = process, time.monotonic()

    def _note_exit(self, number: int, status: int) -> None:
        """Log that a slot has ended. Raise if slots keep failing to start, so that the worker exits."""
        is_early = time.monotonic() - self._began[number] < _START_SECONDS
        self._failed_starts = (
            self._failed_starts + 1 if is_early and status > 0 and not self._is_cut_off else 0
        )
        if self._failed_starts >= _MOST_FAILED_STARTS * len(self._slots):
            raise ShardmillError("the worker's slots keep failing as they start: see the errors above")
        log.warning("slot %d ended with status %d, and is started again", number, status)

    def _consume(self, number: int) -> None:
        """Be one slot: take units from Celery until told to stop."""
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, lambda *_: self._consumer.stop())
        signal.signal(_HAND_BACK, lambda *_: self._slot.hand_back())
        die_with_parent()
        try:
            self._consumer.consume(f"shardmill-{number}-{self._name}")
        finally:
            self._slot.end_child()

    def _tick(self) -> None:
        """Touch the heartbeat file, report to Redis, and restore the jobs that it has lost."""
        if self._heartbeat:
            with contextlib.suppress(OSError):  # A full disk is for the probe to notice.
                self._heartbeat.touch()
        status = WorkerStatus(self._name, self._queues, len(self._slots), self._memory_used(), self._started)
        try:
            runs = self._server.call(
                "tick", worker=status, lease=self._timing.lease, interval=self._timing.tick
            )
            self._restorer.track(runs)
        except QueueError as error:
            if not self._is_cut_off:
                log.warning("running units go on, and the worker waits: %s", error)
            self._is_cut_off = True
        else:
            if self._is_cut_off:
                log.info("Redis is back")
            self._is_cut_off = False

    def _memory_used(self) -> int:
        if time.monotonic() >= self._measure_at:
            self._memory, self._measure_at = 0, time.monotonic() + _MEMORY_EVERY_SECONDS
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    used = process.memory_full_info()
                    self._memory += getattr(used, "pss", used.uss)  # Forked processes share most pages.
        return self._memory

    def _stop(self) -> None:
        """Let running units finish, then have them handed back, and then kill the slots."""
        log.info("stopping: running units have %g s to finish, or until the next signal", self._timing.grace)
        self._signal_slots(signal.SIGTERM)
        self._await_slots(self._timing.grace, until_requests=2)
        self._signal_slots(_HAND_BACK)
        self._await_slots(_HAND_BACK_SECONDS, until_requests=3)
        self._signal_slots(signal.SIGKILL)
        with contextlib.suppress(QueueError):
            self._server.call("leave", worker=self._name)

    def _live_slots(self) -> list[BaseProcess]:
        return [process for process in self._slots if process and process.is_alive()]

    def _signal_slots(self, number: int) -> None:
        for process in self._live_slots():
            assert process.pid
            os.kill(process.pid, number)

    def _await_slots(self, seconds: float, until_requests: int) -> None:
        deadline = time.monotonic() + seconds
        while (live := self._live_slots()) and time.monotonic() < deadline:
            if self._stop_requests >= until_requests:
                return
            wait([process.sentinel for process in live], self._timing.tick)
            if not self._is_cut_off:
                self._tick()
