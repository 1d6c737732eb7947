"""The outcome of a job that did not succeed, as an exception."""

from collections.abc import Sequence

from shardmill.report.outcomes import failure_lines
from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import Outcome


class JobError(ShardmillError):
    """A job failed or was cancelled. `failures` has the `file` and `cause` of each file at fault."""

    def __init__(self, message: str, failures: Sequence[Failure] = ()) -> None:
        super().__init__("\n".join([message, *failure_lines(failures)]))
        self.failures = list(failures)


def raise_if_failed(outcome: Outcome) -> Outcome:
    """Return the outcome of a job that succeeded, or raise `UsageError` or `JobError`."""
    if outcome.state not in ("failed", "cancelled"):
        return outcome
    if outcome.exit_status == UsageError.exit_status:
        raise UsageError(outcome.message)
    raise JobError(outcome.message or f"the job was {outcome.state}", outcome.failures)
