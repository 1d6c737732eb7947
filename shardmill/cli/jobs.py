"""The commands that submit, follow and steer jobs on the queue."""

from typing import Any

import click

from shardmill.cli import options
from shardmill.cli.runners import announce, enqueue, queue_options, run_here, wait_for

_job = click.argument("name", metavar="JOB")
_everywhere = options.together(options.as_json, options.redis)


@click.command(cls=options.JobCommand, shared="convert", short_help="Queue a conversion for the workers.")
@options.together(options.inputs, options.output, options.imports, queue_options)
def submit(
    inputs: tuple[str, ...], output: str, waits: bool, as_json: bool, redis: str | None, **keywords: Any
) -> int:
    """Queue the conversion of INPUT (a file, a folder, a glob or a URL), and print the job's id."""
    from shardmill.arguments import make_spec

    return enqueue(make_spec("convert", inputs, output, **keywords), redis, waits=waits, as_json=as_json)


@click.command(short_help="Follow a job to its end.")
@_job
@click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Give up waiting, with status 1."
)
@_everywhere
def wait(name: str, timeout: float | None, as_json: bool, redis: str | None) -> int:
    """Wait for JOB, an id or an output. Ctrl-C leaves it running."""
    from shardmill.job import Job

    return wait_for(Job(name, redis=redis), timeout, as_json=as_json)


@click.command(short_help="Show one job, or all jobs and workers.")
@click.argument("name", metavar="[JOB]", required=False)
@_everywhere
def status(name: str | None, as_json: bool, redis: str | None) -> None:
    """Show JOB, an id or an output. Without it, show the latest jobs, the workers and the queues."""
    from shardmill.cli import reports
    from shardmill.worker.queue.ledger.server import Server

    if name is None:
        reports.print_overview(Server(redis), as_json=as_json)
    else:
        reports.print_job(name, Server(redis), as_json=as_json)


@click.command(short_help="Stop a job, and keep its finished work.")
@options.together(_job, _everywhere)
def cancel(name: str, as_json: bool, redis: str | None) -> None:
    """Stop JOB, an id or an output. `resume` goes on from where it stopped."""
    from shardmill.cli.output import print_json, print_lines
    from shardmill.job import Job

    job = Job(name, redis=redis).cancel()
    if as_json:
        print_json(job)
    elif job.state == "cancelled":
        print_lines([f"Job {job.id} is cancelled. To go on with it, run `shardmill resume {job.id}`."])
    else:
        print_lines([f"Job {job.id} had already ended: {job.state}."])


@click.command(
    cls=options.JobCommand,
    shared="on_error time_limit queue",
    short_help="Go on with a job, or try its failed files again.",
)
@_job
@options.together(options.imports, queue_options)
def resume(name: str, waits: bool, as_json: bool, redis: str | None, **changes: Any) -> int:
    """Go on with JOB, an id or an output, keeping its finished shards.

    It runs where it ran before, on its queue or here, unless --queue moves it.
    """
    from shardmill.job import Job

    job = Job(name, redis=redis)
    if changes["queue"] or job.status().queue:
        return announce(job.resume(**changes), waits=waits, as_json=as_json)
    spec = job.next_run(**changes)
    return run_here(spec, job.output, as_json=as_json) if spec else wait_for(job, None, as_json=as_json)
