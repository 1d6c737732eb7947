"""Remember the active jobs, and put back any that Redis loses."""

import contextlib
import logging
import socket

import msgspec

from shardmill.worker.queue.ledger.changes import restore_job
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import Submission
from shardmill.worker.queue.ledger.server import Server

log = logging.getLogger(__name__)


class JobRestorer:
    """The supervisor's copy of the active jobs."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._jobs: dict[str, Submission] = {}
        # Datagrams need no lock, which a killed slot could leave held.
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)

    def remember(self, job: Submission) -> None:
        """Tell the supervisor of a job, from a forked slot, in case Redis loses it before the next tick."""
        with contextlib.suppress(OSError):
            self._outbox.send(msgspec.json.encode(job), socket.MSG_DONTWAIT)

    def track(self, runs: dict[str, str]) -> None:
        """Restore the remembered jobs that are not in `runs`, the run of each active job in Redis."""
        with contextlib.suppress(BlockingIOError):
            while True:
                job = msgspec.json.decode(self._inbox.recv(1 << 20, socket.MSG_DONTWAIT), type=Submission)
                self._jobs[job.id] = job
        for job_id in self._jobs.keys() - runs.keys():
            if restore_job(self._server, self._jobs[job_id]):
                log.info("restored job %s, which Redis had lost", job_id)
            else:
                self._learn(job_id)
        for job_id, run in runs.items():
            if job_id not in self._jobs or self._jobs[job_id].run != run:
                self._learn(job_id)

    def _learn(self, job_id: str) -> None:
        """Copy a job from Redis, or forget it if it has ended."""
        job = Monitor(self._server).job(job_id)
        if job and job.is_active:
            self._jobs[job_id] = job.submission
        elif job:
            self._jobs.pop(job_id, None)
