"""The commands that do their work on this machine."""

from typing import Any

import click

from shardmill.cli import options
from shardmill.cli.runners import queue_options, run_here, start
from shardmill.tasks.sinks.registry import SINKS


@click.command(
    cls=options.JobCommand,
    shared="inspect",
    short_help="Show what a row is, the schema and the size. Writes nothing.",
)
@options.together(options.inputs, options.imports)
@options.together(options.as_json, options.ignored_redis)
def inspect(inputs: tuple[str, ...], as_json: bool, **keywords: Any) -> int:
    """Show the plan for converting INPUT: a file, a folder, a glob or a URL."""
    import tempfile

    from shardmill.arguments import make_spec
    from shardmill.cli.output import print_json, print_lines
    from shardmill.outcomes import raise_if_failed
    from shardmill.report.outcomes import full_plan
    from shardmill.report.progress import follow
    from shardmill.worker.local import run_locally

    with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        statuses = run_locally(make_spec("inspect", inputs, scratch, **keywords))
        outcome = raise_if_failed(follow(statuses, with_plan=False))
    assert outcome.plan
    if as_json:
        print_json(outcome.plan)
    else:
        print_lines(full_plan(outcome.plan))
    return outcome.exit_status


@click.command(
    cls=options.JobCommand, shared="convert", short_help="Convert files into a dataset, here, on every core."
)
@options.together(options.inputs, options.output, options.imports)
@options.together(options.as_json, options.ignored_redis)
def convert(inputs: tuple[str, ...], output: str, as_json: bool, **keywords: Any) -> int:
    """Convert INPUT (a file, a folder, a glob or a URL) into a dataset. Run it again to resume."""
    from shardmill.arguments import make_spec

    return run_here(make_spec("convert", inputs, output, **keywords), output, as_json=as_json)


@click.command(cls=options.JobCommand, shared="write", short_help="Combine, compact or re-encode datasets.")
@click.argument("datasets", metavar="DATASET...", nargs=-1, required=True)
@options.together(options.output, queue_options)
def merge(
    datasets: tuple[str, ...], output: str, waits: bool, as_json: bool, redis: str | None, **keywords: Any
) -> int:
    """Write the rows of each DATASET, in order, as one dataset with one schema: here, or on a --queue."""
    from shardmill.arguments import make_spec

    spec = make_spec("merge", datasets, output, **keywords)
    return start(spec, output, redis, waits=waits, as_json=as_json)


@click.command(
    cls=options.JobCommand,
    shared="export",
    short_help="Write files or a dataset in another program's format.",
)
@options.inputs
@click.option("-o", "--output", metavar="OUT", required=True, help="A folder, or a URL.")
@click.option("--to", metavar="NAME", required=True, help=f"The sink: {', '.join(SINKS)}, or a plug-in.")
@options.together(options.imports, queue_options)
def export(
    inputs: tuple[str, ...],
    output: str,
    to: str,
    waits: bool,
    as_json: bool,
    redis: str | None,
    **keywords: Any,
) -> int:
    """Export INPUT (a dataset, or what `convert` takes): here, or on a --queue. Run it again to resume."""
    from shardmill.exporting import export_spec

    spec = export_spec(inputs, output, to, **keywords)
    assert spec.export  # Its location has no password in it, as `output` may.
    return start(spec, spec.export.location, redis, waits=waits, as_json=as_json)


@click.command(
    cls=options.JobCommand,
    shared="workers queue",
    short_help="Check a dataset's checksums, or every value against its input.",
)
@click.argument("dataset", metavar="OUT")
@click.option("--sources", is_flag=True, help="Also read the inputs again, with no fast path, and compare.")
@options.together(options.imports, queue_options)
def verify(
    dataset: str, sources: bool, waits: bool, as_json: bool, redis: str | None, **keywords: Any
) -> int:
    """Check the checksums, row counts and schema of the dataset OUT: here, or on a --queue."""
    from shardmill.verification import verification_spec

    with verification_spec(dataset, sources, **keywords) as spec:
        return start(spec, dataset, redis, waits=waits, as_json=as_json)
