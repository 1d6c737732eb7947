"""Arguments and options that several commands share. Their names are the keywords of the Python calls."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args, get_origin

import click

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.processes import declare_user_code

if TYPE_CHECKING:
    from shardmill.options import Option

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    """Combine click decorators into one, with their options in the order given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _pairs(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form NAME=VALUE")
    return dict(value.split("=", 1) for value in values)


def _number_or_name(_context: click.Context, _option: click.Parameter, value: str | None) -> int | str | None:
    return int(value) if value and value.removeprefix("-").isdecimal() else value


def _import(_context: click.Context, _option: click.Parameter, modules: tuple[str, ...]) -> None:
    if modules:
        declare_user_code()
        sys.path.append(os.getcwd())
    for module in modules:
        advice = "name one in this folder or on PYTHONPATH, without .py"
        if not module or module.startswith("."):
            raise UsageError(f"{module!r} is not the name of a module: {advice}")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(f"cannot import {module} ({error}): {advice}") from None


class _StepOption(click.Option):
    """An option that adds a step. Click keeps each one's values in order, but not their mixture."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        if not self.expose_value:
            return
        parse = parser.parse_args

        def parse_and_note(args: list[str]) -> Any:
            values, _, order = parsed = parse(args)
            left = {option: iter(values[option.name]) for option in order if isinstance(option, _StepOption)}
            ctx.meta["steps"] = [
                ("set" if option.name == "steps" else option.name, next(left[option]))
                for option in order
                if option in left
            ]
            return parsed

        parser.parse_args = parse_and_note


def _steps(context: click.Context, _option: click.Parameter, _values: tuple[str, ...]) -> Any:
    if not context.meta["steps"]:
        return None
    from shardmill.tasks.query.options import parse_steps

    return parse_steps(context.meta["steps"])


class JobCommand(click.Command):
    """A command that also takes options of `shardmill.options`: `shared` names some, or groups of them.

    They are added when the command is chosen, so that `shardmill --help` need not load their definitions.
    """

    def __init__(self, *arguments: Any, shared: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._shared = shared.split()

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from shardmill.options import GROUPS, OPTIONS

        options = [option for name in self._shared for option in GROUPS.get(name) or [OPTIONS[name]]]
        place = sum(parameter.required for parameter in self.params)
        self.params[place:place] = [parameter for option in options for parameter in _parameters(option)]
        self._shared = []
        return super().get_params(ctx)


def _parameters(option: Option) -> list[click.Option]:
    """Make the command line's option for one of ours."""
    from shardmill.options import STEPS

    flag = option.help.flag or f"--{option.name.replace('_', '-')}"
    shown: dict[str, Any] = {"metavar": option.help.metavar or None, "help": option.description}
    if option.name == "set":  # It passes on the steps of all such options, in the order given.
        return [_StepOption([flag, "steps"], multiple=True, callback=_steps, **shown)]
    if option.name == "where":  # Python has `map_batches` in place of --map.
        mapping = {"metavar": "NAME", "help": "Apply a batch function. Steps run in the order given."}
        return [
            _StepOption([name], multiple=True, expose_value=False, **texts)
            for name, texts in ((flag, shown), ("--map", mapping))
        ]
    if option in STEPS:
        return [_StepOption([flag, option.name], multiple=True, expose_value=False, **shown)]
    return [click.Option([flag, option.name], **shown, **_parsing(option))]


def _parsing(option: Option) -> dict[str, Any]:
    """Tell click how to read an option's value."""
    kind = option.kinds[0]
    if get_origin(kind) is Literal:
        return {"type": click.Choice(get_args(kind))}
    if get_origin(kind) in (tuple, dict):
        return {"multiple": True, "callback": _pairs if get_origin(kind) is dict else None}
    if kind is bool:
        return {"is_flag": True}
    if option.kinds == (int, str):
        return {"callback": _number_or_name}
    return {"type": str if option.help.metavar == "SIZE" else kind}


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
