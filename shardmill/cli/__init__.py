"""The `shardmill` command. Its modules import heavy ones only inside a command, to start quickly."""

import io
import itertools
import json
import os
import re
import sys
from typing import NoReturn

import click

from shardmill import __version__
from shardmill.cli.dashboard import dashboard
from shardmill.cli.jobs import cancel, resume, status, submit, wait
from shardmill.cli.local import convert, inspect, merge, verify
from shardmill.cli.runners import INTERRUPTED
from shardmill.cli.servers import up, worker
from shardmill.cli.show import show
from shardmill.storage.errors import ShardmillError

COMMANDS = [
    inspect,
    convert,
    show,
    verify,
    merge,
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


def main() -> NoReturn:
    _hide_password()
    # Each process has a core to itself, so a pool of BLAS threads in each would only slow the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    status = _run()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down the imported libraries takes longer than a small job.


def _hide_password() -> None:
    """Any user can list a process's arguments, so start again with the Redis URL in the environment."""
    arguments, url = list(sys.orig_argv), ""
    for index, (before, argument) in enumerate(itertools.pairwise(sys.orig_argv), 1):
        if before == "--redis":
            url, arguments[index] = argument, ""
        elif argument.startswith("--redis="):
            url, arguments[index] = argument.removeprefix("--redis="), "--redis="
    if "@" in url or "password=" in url:
        os.execve(sys.executable, [sys.executable, *arguments[1:]], os.environ | {"SHARDMILL_REDIS": url})


def _run() -> int:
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
    """Click quotes a stray argument, which may be a URL with a password."""
    return re.sub(r"://\S*@", "://…@", text)


def _report(message: str, exit_status: int) -> int:
    from shardmill.progress import say

    _report_json(message, exit_status)
    say(f"Error: {message}")
    return exit_status


def _report_json(message: str, exit_status: int) -> None:
    if "--json" in sys.argv:
        click.echo(json.dumps({"state": "failed", "message": message, "exit_status": exit_status}))
