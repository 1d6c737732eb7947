"""A snapshot of a job, the same from either runner."""

import msgspec

from shardmill.tasks.jobs.units import Outcome, PlanSummary, StageName


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """How far a job has come."""

    id: str
    output: str
    stage: StageName = "list"
    units_done: int = 0  # The counts are those of the current stage.
    units: int = 0
    rows: int = 0
    nbytes: int = 0
    total_bytes: int = 0
    notice: str = ""  # What is holding the job up, or what has just gone wrong and been made good.
    plan: PlanSummary | None = None
    outcome: Outcome | None = None  # Set once the job has ended.
