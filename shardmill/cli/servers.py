"""The commands that run until they are stopped."""

from pathlib import Path

import click

from shardmill.cli import options
from shardmill.cli.dashboard import DEFAULT_PORT

_worker_options = options.together(
    click.option(
        "--concurrency",
        type=click.IntRange(1),
        metavar="N",
        help="Units at a time.  [default: one per usable core]",
    ),
    click.option(
        "--queue",
        "queues",
        metavar="NAME",
        multiple=True,
        help="Serve this queue. Repeatable.  [default: default]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Log as JSON lines."),
)


@click.command(short_help="Run the units of queued jobs.")
@_worker_options
@click.option(
    "--lease",
    type=click.FloatRange(0.5),
    default=12,
    envvar="SHARDMILL_LEASE",
    metavar="SECONDS",
    show_default=True,
    help="How long this worker may be silent before others take over its units.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=20,
    metavar="SECONDS",
    show_default=True,
    help="How long running units may go on after SIGTERM, before they are handed back.",
)
@click.option(
    "--heartbeat",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="SHARDMILL_HEARTBEAT",
    help="Touch this file while the worker is alive, for a liveness probe.",
)
@click.option("--events", is_flag=True, help="Send Celery's task events, for Flower.")
@options.together(options.imports, options.redis)
def worker(
    concurrency: int | None,
    queues: tuple[str, ...],
    as_json: bool,
    lease: float,
    grace: float,
    heartbeat: Path | None,
    events: bool,
    redis: str | None,
) -> None:
    """Take units from the queue until SIGTERM or Ctrl-C."""
    from shardmill.worker.queue.ledger.records import DEFAULT_QUEUE, check_queue
    from shardmill.worker.queue.ledger.server import Server

    names = [check_queue(name.strip()) for given in queues or [DEFAULT_QUEUE] for name in given.split(",")]
    if heartbeat:
        heartbeat.touch()
    server = Server(redis)
    server.check()

    from shardmill.worker.pool import usable_cpus
    from shardmill.worker.queue import logs
    from shardmill.worker.queue.slot import Timing
    from shardmill.worker.queue.supervisor import Supervisor

    logs.configure(as_json=as_json)
    Supervisor(
        server,
        sorted(set(names)),
        concurrency or usable_cpus(),
        Timing(lease, grace),
        events=events,
        heartbeat=heartbeat,
    ).run()


@click.command(short_help="Start Redis, a worker and the dashboard on this machine.")
@_worker_options
@click.option("--import", "modules", metavar="MODULE", multiple=True, help="Load your own batch functions.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, help="The dashboard's."
)
def up(
    concurrency: int | None, queues: tuple[str, ...], modules: tuple[str, ...], port: int, as_json: bool
) -> int:
    """Run a private Redis, a worker and the dashboard until Ctrl-C, and say how to submit to them."""
    from shardmill.cli.stack import run_stack

    arguments = [f"--concurrency={concurrency}"] if concurrency else []
    arguments += [f"--queue={queue}" for queue in queues] + [f"--import={module}" for module in modules]
    return run_stack(arguments, port, as_json=as_json)
