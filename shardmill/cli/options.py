"""Options that several commands share. Their names are the keywords of the Python calls."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import click

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.processes import declare_user_code

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _choice(name: str, choices: str, help: str) -> Decorator:
    return click.option(name, type=click.Choice(choices.split()), help=help)


def _patterns(name: str, help: str) -> Decorator:
    return click.option(name, metavar="GLOB", multiple=True, help=help)


def _pairs(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form NAME=VALUE")
    return dict(value.split("=", 1) for value in values)


def _import(_context: click.Context, _option: click.Parameter, modules: tuple[str, ...]) -> None:
    if modules:
        declare_user_code()
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"cannot import {module} ({error}): name one in this folder or on PYTHONPATH, without .py"
            ) from None


class _StepOption(click.Option):
    """One of the options that add a step. Click keeps each one's values in order, but not their mixture."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        if not self.expose_value:
            return
        parse = parser.parse_args

        def parse_and_note(args: list[str]) -> Any:
            values, _, order = parsed = parse(args)
            left = {option: iter(values[option.name]) for option in order if isinstance(option, _StepOption)}
            ctx.meta["steps"] = [
                (option.opts[0][2:], next(left[option])) for option in order if option in left
            ]
            return parsed

        parser.parse_args = parse_and_note


def _steps(context: click.Context, _option: click.Parameter, _values: tuple[str, ...]) -> Any:
    if not context.meta["steps"]:
        return None
    from shardmill.tasks.query.parse import parse_steps

    return parse_steps(context.meta["steps"])


def _step(*names: str, metavar: str, help: str, **keywords: Any) -> Decorator:
    keywords = keywords or {"expose_value": False}
    return click.option(*names, cls=_StepOption, metavar=metavar, multiple=True, help=help, **keywords)


imports = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_import,
    help="Load your own batch functions.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
redis = click.option(
    "--redis", metavar="URL", help="The queue's Redis.  [default: SHARDMILL_REDIS, or redis://localhost:6379]"
)
# So that one set of arguments serves both `convert` and `submit`.
ignored_redis = click.option("--redis", hidden=True, expose_value=False)
inputs = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
output = click.option("-o", "--output", metavar="OUT", required=True, help="The dataset's folder or URL.")
workers = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Processes to use.  [default: one per core]"
)
shard_size = click.option(
    "--shard-size", metavar="SIZE", help="Most data in one part.  [default: up to 256MiB]"
)

read = together(
    click.option(
        "--reader", metavar="NAME", help="The files' format.  [default: from extension or signature]"
    ),
    click.option(
        "--reader-option",
        "reader_options",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_pairs,
        help="An option of the reader.",
    ),
    _choice(
        "--rows", "auto slices whole", "A row is a slice along axis 0, or a whole unit.  [default: auto]"
    ),
    click.option(
        "--groups", metavar="PATTERN", help="Make each matching group or dataset a unit, not each file."
    ),
    _patterns("--include", "Keep only what matches."),
    _patterns("--exclude", "Leave out what matches."),
    _patterns("--constant", "Store what matches once for its unit, not as a column."),
    _patterns("--attach", "Repeat matching constants onto every row."),
    click.option("--nest", is_flag=True, help="Store obs/qpos as the field qpos of a struct obs."),
    click.option("--raw", is_flag=True, help="Apply no convention: keep every dataset as stored."),
    _step("--set", "steps", metavar="NAME=EXPR", help="Add or replace a column.", callback=_steps),
    _step("--where", metavar="EXPR", help="Keep only the rows for which this is true."),
    _step("--map", metavar="NAME", help="Apply a batch function. Steps run in the order given."),
    imports,
)

write = together(
    _choice("--format", "arrow parquet", "The format of the parts.  [default: arrow]"),
    _choice(
        "--compression", "none lz4 zstd snappy gzip brotli", "[default: none for Arrow, zstd for Parquet]"
    ),
    _choice("--tensors", "arrow lists", "Arrow's tensor type, or nested lists.  [default: arrow]"),
    shard_size,
    _choice(
        "--mode",
        "create append sync overwrite ignore",
        "What to do if OUT holds a dataset.  [default: create]",
    ),
    _choice("--on-error", "fail skip", "Whether to commit without the files that fail.  [default: fail]"),
    click.option(
        "--time-limit", type=float, metavar="SECONDS", help="For one shard.  [default: 300, plus 1 per MB]"
    ),
    workers,
)
