"""Print a command's result on standard output."""

from collections.abc import Iterable
from typing import Any

import click
import msgspec

from shardmill.report.outcomes import failure_lines, printable, success_line
from shardmill.report.progress import say
from shardmill.tasks.jobs.units import Outcome
from shardmill.verification import Verdict


def print_lines(lines: Iterable[str]) -> None:
    click.echo(printable("\n".join(lines)))


def print_json(result: Any) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(result)))


def print_outcome(job_id: str, action: str, output: str, outcome: Outcome, *, as_json: bool) -> int:
    """Say how a job ended, and return the command's exit status."""
    if as_json and action == "verify":
        print_json(Verdict.of(outcome))
    elif as_json:
        print_json({"id": job_id, "output": output, **msgspec.structs.asdict(outcome)})
    if outcome.exit_status:
        say(f"Error: {outcome.message}", *failure_lines(outcome.failures))
    elif not as_json:
        print_lines([success_line(outcome, output)])
    return outcome.exit_status
