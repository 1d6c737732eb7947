"""Run a job for a command, here or on the queue, and say how it went. Each returns the exit status."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from shardmill.cli import INTERRUPTED, options
from shardmill.tasks.jobs.processes import importing

if TYPE_CHECKING:
    from shardmill.job import Job
    from shardmill.tasks.jobs.spec import JobSpec

queue_options = options.together(
    click.option("--wait", "waits", is_flag=True, help="Follow a queued job to its end."),
    options.as_json,
    options.redis,
)


def start(spec: JobSpec, output: str, redis: str | None, *, waits: bool, as_json: bool) -> int:
    """Queue a job if it names a queue, and otherwise run it here. Messages show `output` as it is given."""
    if spec.options.queue is None:
        return run_here(spec, output, as_json=as_json)
    return enqueue(spec, redis, waits=waits, as_json=as_json)


def run_here(spec: JobSpec, output: str, *, as_json: bool) -> int:
    with importing():
        from shardmill.cli.output import print_outcome
        from shardmill.report.progress import follow
        from shardmill.worker.local import run_locally

    return print_outcome(spec.id, spec.action, output, follow(run_locally(spec)), as_json=as_json)


def enqueue(spec: JobSpec, redis: str | None, *, waits: bool, as_json: bool) -> int:
    from shardmill.job import submit_spec

    return announce(submit_spec(spec, redis), waits=waits, as_json=as_json)


def announce(job: Job, *, waits: bool, as_json: bool) -> int:
    """Print the id of a job that was just queued or, with `waits`, follow it to its end."""
    from shardmill.cli.output import print_json, print_lines
    from shardmill.job import no_worker
    from shardmill.report.progress import say

    status = job.status()
    standing = f"is on the queue {status.queue}" if status.is_active else f"has ended: {status.state}"
    if waits:
        say(f"Job {job.id} {standing}.")
        return wait_for(job, None, as_json=as_json)
    if as_json:
        print_json(status)
    else:
        print_lines([job.id])
        say(f"The job {standing}. For its result, run `shardmill wait {job.id}`.")
    if status.is_active and job.is_unserved():
        say(no_worker(status.queue))
    return 0


def wait_for(job: Job, timeout: float | None, *, as_json: bool) -> int:
    from shardmill.cli.output import print_outcome
    from shardmill.report.progress import follow, say

    try:
        return print_outcome(job.id, job.action, job.output, follow(job.statuses(timeout)), as_json=as_json)
    except KeyboardInterrupt:
        say(f"The job goes on. To stop it, run `shardmill cancel {job.id}`.")
        return INTERRUPTED
