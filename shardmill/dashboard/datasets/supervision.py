"""Read datasets in a child process, under limits of time and memory.

A compressed row may unpack to any size, and a mount may hang. Neither can be known beforehand, and neither
may take the dashboard down or hold up its other pages.
"""

import asyncio
import contextlib
import sys
import time
from asyncio.subprocess import PIPE, Process
from typing import Any

import msgspec
import psutil

from shardmill.dashboard.datasets.questions import Answer, Question, Section, Viewport
from shardmill.report.outcomes import size
from shardmill.storage.errors import ShardmillError

_MOST_SECONDS = 30
_MOST_BYTES = 10**9
_MOST_ANSWER_BYTES = 1 << 28
_CHECK_SECONDS = 0.02


class SupervisedChild:
    """The child process, which gets one question at a time. If it is stopped, the next gets a new one."""

    def __init__(self) -> None:
        self._child: Process | None = None
        self._turn = asyncio.Lock()

    async def start(self) -> Process:
        if self._child is None or self._child.returncode is not None:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "shardmill.dashboard.datasets.child"),
                stdin=PIPE,
                stdout=PIPE,
                limit=_MOST_ANSWER_BYTES,
                start_new_session=True,  # Ctrl-C is for us. The child ends with its input.
            )
        return self._child

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child and child.returncode is None:
            child.kill()
            with contextlib.suppress(TimeoutError):  # A hung mount can delay even this.
                await asyncio.wait_for(child.wait(), 1)

    async def read(self, section: Section, location: str, viewport: Viewport) -> Any:
        """Return a section of the dataset's page as plain values, or raise `ShardmillError`."""
        async with self._turn:
            try:
                line = await self._ask(await self.start(), Question(section, location, viewport))
            except BaseException:
                await self.stop()  # Its late answer must not be taken for the next one.
                raise
        answer = msgspec.json.decode(line, type=Answer)
        if answer.problem is not None:
            raise ShardmillError(answer.problem)
        return answer.found

    async def _ask(self, child: Process, question: Question) -> bytes:
        assert child.stdin
        assert child.stdout
        child.stdin.write(msgspec.json.encode(question) + b"\n")
        reply, deadline = asyncio.ensure_future(child.stdout.readline()), time.monotonic() + _MOST_SECONDS
        while not (await asyncio.wait([reply], timeout=_CHECK_SECONDS))[0]:
            if _own_bytes(child) > _MOST_BYTES:
                raise _gave_up(question, f"needs more than {size(_MOST_BYTES)} of memory")
            if time.monotonic() > deadline:
                raise _gave_up(question, f"takes longer than {_MOST_SECONDS:g} s")
        if not reply.result().endswith(b"\n"):
            raise _gave_up(question, "made the reader stop")
        return reply.result()


def _own_bytes(child: Process) -> int:
    """Return the child's memory, without the pages of mapped files where the system tells them apart."""
    try:
        memory = psutil.Process(child.pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def _gave_up(question: Question, reason: str) -> ShardmillError:
    return ShardmillError(
        f"showing the {question.section} {reason}: read this dataset with `shardmill.open` instead"
    )
