"""What a user asked for. This module loads quickly, since `submit` needs little else."""

import os
import re
import time
from typing import Any, Literal, TypeAlias

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.storage.records import FORMAT_VERSION
from shardmill.tasks.jobs.options import RunOptions, WriteOptions
from shardmill.tasks.jobs.query import Query, from_format_1, inputs_of

Action: TypeAlias = Literal["convert", "export", "inspect", "merge", "verify", "write"]


class Export(msgspec.Struct, frozen=True):
    """Where a job's rows go, if not into a dataset."""

    sink: str
    location: str  # A folder, or the URL of a database or catalog. It holds no secret.
    options: dict[str, str]
    splits: tuple[str, ...]  # If there are several, each names one side of the query, which is a `Concat`.


class JobSpec(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    id: str  # The same whenever the inputs, the output and the settings that change the result are.
    run: str  # New at each start, and sorts by time. A new run lists the inputs again and retries failures.
    action: Action
    query: Query
    output: str  # Where the job keeps its state, and any dataset that it writes.
    write: WriteOptions
    options: RunOptions
    compares_inputs: bool = False  # For verify: also read the inputs again.
    expects: int | None = None  # For a resumed job: the generation that the output must still be at.
    export: Export | None = None
    restarts: int = 0  # How many runs in a row before this one lost the version that they were reading.

    @property
    def inputs(self) -> tuple[str, ...]:
        return inputs_of(self.query)

    @classmethod
    def from_format_1(cls, fields: dict[str, Any]) -> "JobSpec":
        query = from_format_1(tuple(fields["inputs"]), fields["read"])
        return msgspec.convert(fields | {"query": query, "format_version": FORMAT_VERSION}, cls)


def new_run() -> str:
    """Make the id of a run. Ids sort by the time when they were made."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(2).hex()}"


def check_name(path: str) -> None:
    """Refuse a path that cannot be stored in a record, or opened."""
    if not path.isascii() and re.search("[\ud800-\udfff]", path):
        raise UsageError(f"the name {os.fsencode(path)!r} is not UTF-8: rename it")
    if "\0" in path:
        raise UsageError(f"the name {path!r} holds a null character: correct it")
