"""What a job lends to the readers of its query: a folder that all workers see, and a tally."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Workspace:
    folder: str | None = None  # A path or URL that lasts until the commit. None outside a job.
    # Rows to report in the job's result, by a phrase such as "found no match in labels.csv".
    tally: Counter[str] = field(default_factory=Counter)
