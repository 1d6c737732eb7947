"""The words for each stage of a job, in the terminal and on the dashboard."""

from typing import NamedTuple

from shardmill.tasks.jobs.units import StageName


class StageWords(NamedTuple):
    """How one stage is spoken of."""

    doing: str
    unit: str = "shard"  # What one of its units is called, if it is parallel.
    is_early_pass: bool = False  # Whether it goes over the data, and a later stage will do so again.


STAGES: dict[StageName, StageWords] = {
    "list": StageWords("Listing"),
    "probe": StageWords("Probing"),
    "plan": StageWords("Planning"),
    "count": StageWords("Counting rows", is_early_pass=True),
    "spill": StageWords("Exchanging rows", is_early_pass=True),
    "combine": StageWords("Combining sorted rows", is_early_pass=True),
    "sift": StageWords("Finding repeated keys", is_early_pass=True),
    "convert": StageWords("Converting"),
    "compare": StageWords("Planning"),
    "commit": StageWords("Committing"),
    "check": StageWords("Verifying", "check"),
    "report": StageWords("Reporting"),
}
