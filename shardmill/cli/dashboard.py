"""The command that serves the dashboard."""

import json
import os
import re

import click

from shardmill.cli import options
from shardmill.storage.errors import MissingExtraError

DEFAULT_PORT = 8765


@click.command(short_help="Watch jobs and look at datasets in a browser.")
@click.argument("location", metavar="[OUT]", required=False)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a token.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, help="0: any free one."
)
@click.option("--read-only", is_flag=True, help="Refuse to cancel, retry or finish jobs.")
@click.option("--token", help="Ask visitors for it.  [default: SHARDMILL_TOKEN]")
@click.option(
    "--allow-host",
    "names",
    metavar="NAME",
    multiple=True,
    envvar="SHARDMILL_ALLOW_HOSTS",
    help="Also answer to this name, as behind a proxy. Repeatable.  [default: SHARDMILL_ALLOW_HOSTS]",
)
@options.together(options.as_json, options.redis)
def dashboard(
    location: str | None,
    host: str,
    port: int,
    read_only: bool,
    token: str | None,
    names: tuple[str, ...],
    as_json: bool,
    redis: str | None,
) -> None:
    """Serve the queue's jobs, workers and datasets until SIGTERM or Ctrl-C.

    Given OUT, serve that dataset and use no Redis, unless --redis names one.
    """
    try:
        from shardmill.dashboard.server import Dashboard
    except ModuleNotFoundError:
        raise MissingExtraError("the dashboard", "dashboard") from None
    from shardmill.worker.queue.ledger.server import Server

    # A secret has left its option empty, and moved to the environment.
    served = Dashboard(
        Server(redis) if redis is not None or location is None else None,
        location,
        host=host,
        port=port,
        token=(token or os.environ.get("SHARDMILL_TOKEN", "")).strip(),
        names=re.findall(r"[^,\s]+", ",".join(names)),
        is_read_only=read_only,
    )
    greeting = f"The dashboard is at {served.url} and Ctrl-C stops it."
    served.run(lambda: click.echo(json.dumps({"url": served.url}) if as_json else greeting))
