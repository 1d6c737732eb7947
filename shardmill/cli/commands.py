"""All the commands, and how their errors are told."""

import io
import json
import re
import sys

import click

from shardmill import __version__
from shardmill.cli import INTERRUPTED
from shardmill.cli.dashboard import dashboard
from shardmill.cli.jobs import cancel, resume, status, submit, wait
from shardmill.cli.local import convert, export, inspect, merge, verify
from shardmill.cli.servers import up, worker
from shardmill.cli.show import show
from shardmill.storage.errors import ShardmillError

COMMANDS = [
    inspect,
    convert,
    show,
    verify,
    merge,
    export,
    submit,
    worker,
    status,
    wait,
    cancel,
    resume,
    dashboard,
    up,
]


@click.group(
    commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="shardmill")
def shardmill() -> None:
    """Turn HDF5 and other scientific files into one Arrow dataset.

    Exit status: 0 done, 1 the work failed, 2 the call was wrong or ambiguous.
    """


def run() -> int:
    """Run the command that the arguments name, report any error, and return the exit status."""
    try:
        return shardmill.main(prog_name="shardmill", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show(text := io.StringIO())
        _report_json(_without_logins(error.format_message()), error.exit_code)
        click.echo(_without_logins(text.getvalue()), err=True, nl=False)
        return error.exit_code
    except click.Abort:
        _report_json("interrupted", INTERRUPTED)
        click.echo("Interrupted. Run the same command again to go on.", err=True)
        return INTERRUPTED
    except ShardmillError as error:
        return _report(str(error), error.exit_status)
    except OSError as error:
        return _report(f"cannot use {error.filename} ({error.strerror})" if error.filename else str(error), 1)


def _without_logins(text: str) -> str:
    """Hide the login of any URL, since click quotes a stray argument in its message."""
    return re.sub(r"://\S*@", "://…@", text)


def _report(message: str, exit_status: int) -> int:
    from shardmill.report.progress import say

    _report_json(message, exit_status)
    say(f"Error: {message}")
    return exit_status


def _report_json(message: str, exit_status: int) -> None:
    if "--json" in sys.argv:
        click.echo(json.dumps({"state": "failed", "message": message, "exit_status": exit_status}))
