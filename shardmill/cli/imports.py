"""The option that loads a user's own code. Nothing else does: code never travels in a job."""

import importlib
import os
import sys

import click

from shardmill.storage.errors import UsageError

option = click.option(
    "--import", "modules", metavar="MODULE", multiple=True, help="Load your own readers and batch functions."
)


def load(modules: tuple[str, ...]) -> None:
    if modules:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"cannot import {module} ({error}): name one in this folder or on PYTHONPATH, without .py"
            ) from None
