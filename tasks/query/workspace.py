"""What a job and the readers of its query hand each other, besides rows."""

from collections import Counter
from dataclasses import dataclass, field

from shardmill.storage.inputs import Dependency


@dataclass
class Workspace:
    folder: str | None = None  # A path or URL that all workers see until the commit. None outside a job.
    # Filled by `cut`: the files that the rows of a table load, in order, by the table's location.
    needs: dict[str, dict[Dependency, None]] = field(default_factory=dict)
    # Filled by `read`: the rows that found no match, by the name of the join's right side.
    unmatched: Counter[str] = field(default_factory=Counter)
