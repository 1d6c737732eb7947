"""The interface between a job and the place that its rows go to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardmill.storage.columns.types import Schema
from shardmill.storage.dataset.manifest import Origin, Part
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.sinks.shard_rows import ShardRows


class Commit(NamedTuple):
    """All that one commit publishes."""

    listing: Listing
    schema: Schema
    origin: Origin | None
    parts: Sequence[Part]  # In row order: those that were written, and any that the output keeps.
    skipped: Mapping[str, str]  # The cause for each input that failed.


class Sink(ABC):
    """Takes a job's shards in parallel, out of sight, and then publishes them all in one step.

    Any method may run in any process, twice at once, or be killed half-way and run again.
    """

    def __init__(self, job: RunState) -> None:
        self.job = job

    @abstractmethod
    def compare(self) -> Listing | Outcome:
        """Compare the inputs with the output, and say by the save mode what to do, or that nothing is."""

    @abstractmethod
    def check(self, listing: Listing, schema: Schema) -> None:
        """Raise `UsageError`, before any work, if the output cannot hold these columns exactly."""

    def notes(self, schema: Schema, plan: PlanSummary) -> list[str]:
        """Return what the plan should say of how these columns are stored."""
        return []

    @abstractmethod
    def write(self, name: str, shard: ShardRows) -> Part:
        """Write a shard durably, where no reader of the output sees it. Each attempt has its own `name`."""

    @abstractmethod
    def discard(self, part: Part) -> None:
        """Delete what `write` wrote for an attempt that is not needed."""

    @abstractmethod
    def lost(self, parts: Sequence[Part]) -> list[Part]:
        """Return those of the written parts that are no longer in place. They are written again."""

    @abstractmethod
    def commit(self, commit: Commit) -> Outcome:
        """Publish the parts, unless some writer's commit has been decided, and return what `finish` does."""

    @abstractmethod
    def is_decided(self) -> bool:
        """Whether this run's commit or a rival's can no longer be undone, so that only `finish` is left."""

    @abstractmethod
    def is_published(self) -> bool:
        """Whether the commit that was decided is in sight of readers."""

    @abstractmethod
    def finish(self) -> Outcome:
        """Complete the commit that was decided, delete what was staged, and say whether this run won."""
