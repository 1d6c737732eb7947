"""The command that describes a dataset."""

import click

from shardmill.cli import options


@click.command(short_help="Show a dataset's schema, size and first rows.")
@click.argument("location", metavar="OUT")
@options.together(options.as_json, options.ignored_redis)
def show(location: str, as_json: bool) -> None:
    """Show the schema and size of the dataset OUT."""
    from shardmill.cli.output import print_json, print_lines
    from shardmill.outcomes import count, size, table_lines
    from shardmill.storage.manifest import load_manifest
    from shardmill.storage.stores import absolute, open_store

    manifest = load_manifest(open_store(absolute(location)))
    columns = {name: str(kind) for name, kind in manifest.schema.fields}
    if as_json:
        print_json(
            {
                "rows": manifest.rows,
                "parts": len(manifest.parts),
                "nbytes": manifest.nbytes,
                "columns": columns,
            }
        )
    else:
        heading = (
            f"{count(manifest.rows, 'row')} in {count(len(manifest.parts), 'part')} ({size(manifest.nbytes)})"
        )
        print_lines([heading, *table_lines(list(columns.items()))])
