"""The command that describes a dataset."""

import click

from shardmill.cli import options


@click.command(short_help="Show a dataset's schema, size and first rows.")
@click.argument("location", metavar="OUT")
@click.option("--summary", is_flag=True, help="Also read every row, for the statistics of each column.")
@options.together(options.as_json, options.ignored_redis)
def show(location: str, summary: bool, as_json: bool) -> None:
    """Show what the dataset OUT holds, how it was read, and what was left out."""
    from shardmill.cli.output import print_json, print_lines
    from shardmill.dataset.overview import describe

    overview = describe(location, with_summary=summary)
    if as_json:
        print_json(overview)
    else:
        print_lines(overview.lines())
