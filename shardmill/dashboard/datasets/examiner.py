"""Read datasets in a child process, under limits of time and memory.

What a compressed row or a constant unpacks to is known only once it has been read. So is whether a mount
hangs. Neither may take the dashboard down, nor hold up its other pages.
"""

import asyncio
import contextlib
import sys
import time
from asyncio.subprocess import PIPE, Process
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import psutil

from shardmill.report.outcomes import size
from shardmill.storage.errors import ShardmillError

Section: TypeAlias = Literal["schema", "rows", "statistics", "constants", "value"]
ListName: TypeAlias = Literal["constants", "sources", "skipped", "excluded", "notes"]
Place: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Words: TypeAlias = Annotated[str, msgspec.Meta(max_length=2000)]

_MOST_SECONDS = 30
_MOST_BYTES = 10**9
_MOST_ANSWER_BYTES = 1 << 28
_CHECK_SECONDS = 0.02


class Window(msgspec.Struct, frozen=True):
    """The piece of a dataset that is on show."""

    start: Place = 0  # The first row.
    limit: Annotated[int, msgspec.Meta(ge=1, le=50)] = 10  # A single row gets larger pictures.
    where: Words = ""  # A condition on rows, as for `Dataset.filter`.
    find: Words = ""  # Part of the name of each column on show.
    column: Place = 0  # The first of those columns.
    source: str | None = None  # Whose constants. By default, those of the first row on show.
    list: ListName = "constants"  # The list that `q` searches and `offset` pages.
    q: Words = ""
    offset: Place = 0
    constant: str | None = None  # The value that is open in full: this constant, or `cell` of `row`.
    cell: str | None = None
    row: Place = 0
    line: Place = 0  # The first line of that value.


class Question(msgspec.Struct, frozen=True):
    section: Section
    location: str
    window: Window


class Answer(msgspec.Struct, frozen=True):
    found: Any = None
    problem: str | None = None


class Examiner:
    """Asks one question at a time. A child that was stopped is replaced for the next one."""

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

    async def read(self, section: Section, location: str, window: Window) -> Any:
        """A section of the dataset's page, in plain values. Raises `ShardmillError` with any problem."""
        async with self._turn:
            try:
                line = await self._ask(await self.start(), Question(section, location, window))
            except BaseException:
                await self.stop()  # Or its late answer would be taken for the next one.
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
    """Less the pages of mapped files, on systems that tell them apart."""
    try:
        memory = psutil.Process(child.pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def _gave_up(question: Question, reason: str) -> ShardmillError:
    return ShardmillError(
        f"showing the {question.section} {reason}: read this dataset with `shardmill.open` instead"
    )
