"""What a job and the readers of its query hand each other, besides rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.storage.inputs import Dependency
from shardmill.tasks.jobs.query import Query
from shardmill.tasks.jobs.steps import Exchanging
from shardmill.tasks.readers.base import Probed, Reader


class ExchangeRequest(NamedTuple):
    """A step that needs all of its rows, and where they come from."""

    step: Exchanging
    query: Query
    reader: Reader  # Of that query.
    files: Sequence[Probed]
    decision: bytes


@dataclass
class Workspace:
    folder: str | None = None  # A path or URL that all workers see until the commit. None outside a job.
    # Called by `arrange`: has the rows exchanged in the folder, and returns the key of the result there.
    exchange: Callable[[ExchangeRequest], str] | None = None
    # Filled by `cut`: the files that the rows of a table load, in order, by the table's location.
    needs: dict[str, dict[Dependency, None]] = field(default_factory=dict)
    # Filled by `read`: the rows that found no match, by the name of the join's right side.
    unmatched: Counter[str] = field(default_factory=Counter)
