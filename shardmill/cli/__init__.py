"""The `shardmill` command. Its modules import heavy ones only inside a command, to start quickly."""

import itertools
import os
import sys
from typing import NoReturn

from shardmill.tasks.jobs.processes import declare_clean, importing

INTERRUPTED = 130

_SECRETS = {"--redis": "SHARDMILL_REDIS", "--token": "SHARDMILL_TOKEN"}


def main() -> NoReturn:
    try:
        _hide_secrets()
        declare_clean()
        with importing():
            from shardmill.cli.commands import run

        status = run()
    except KeyboardInterrupt:  # Before a command began, or after it ended.
        status = INTERRUPTED
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down the imported libraries takes longer than a small job.


def _hide_secrets() -> None:
    """Start again with any password or token moved to the environment, as anyone can list arguments."""
    arguments, moved = list(sys.orig_argv), {}
    for index, (before, argument) in enumerate(itertools.pairwise(sys.orig_argv), 1):
        option, _, value = argument.partition("=")
        if before in _SECRETS:
            moved[_SECRETS[before]], arguments[index] = argument, ""
        elif option in _SECRETS and value:
            moved[_SECRETS[option]], arguments[index] = value, f"{option}="
    moved = {name: value for name, value in moved.items() if value}
    url = moved.get("SHARDMILL_REDIS", "")
    if "SHARDMILL_TOKEN" in moved or "@" in url or "password=" in url:
        os.execve(sys.executable, [sys.executable, *arguments[1:]], os.environ | moved)
