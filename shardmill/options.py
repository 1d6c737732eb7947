"""Describe the options of `tasks/jobs/options.py` for the command line, `help()` and editors."""

import inspect
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from shardmill.tasks.jobs.options import ExportOptions, Help, ReadOptions, RunOptions, WriteOptions

Function = TypeVar("Function", bound=Callable[..., Any])


class Option(NamedTuple):
    name: str
    kinds: tuple[Any, ...]  # The types that a value may have, None aside.
    default: Any
    help: Help

    @property
    def description(self) -> str:
        default = self.help.default or self.default
        return f"{self.help.text}  [default: {default}]" if default else self.help.text

    @property
    def annotation(self) -> str:
        """The type that a Python call accepts, as source code. None always stands for the default."""
        size = ["str"] if self.help.metavar == "SIZE" else []
        return " | ".join([*map(_spelled, self.kinds), *size, "None"])


def _spelled(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"Literal{list(get_args(kind))}"
    if get_origin(kind) is tuple:
        return "str | Sequence[str]"
    if get_origin(kind) is dict:
        return "dict[str, Any]"
    return kind if isinstance(kind, str) else kind.__name__


def _kinds(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return _kinds(annotation.__origin__)
    if get_origin(annotation) in (Union, types.UnionType):
        return tuple(kind for member in get_args(annotation) for kind in _kinds(member))
    return () if annotation is types.NoneType else (annotation,)


def _options_of(record: type) -> Iterator[Option]:
    defaults = record()
    for name, annotation in record.__annotations__.items():
        if helps := [note for note in get_args(annotation) if isinstance(note, Help)]:
            yield Option(name, _kinds(annotation), getattr(defaults, name), helps[0])


# These add steps to the job's query, so no record has a field for them.
STEPS = (
    Option(
        "set",
        ("str | Sequence[str] | Mapping[str, Any]",),
        None,
        Help("Add or replace a column.", "NAME=EXPR"),
    ),
    Option(
        "where",
        ("str | Expr | Sequence[str | Expr]",),
        None,
        Help("Keep only the rows for which this is true.", "EXPR"),
    ),
    Option(
        "join",
        ("str | PathLike[str]",),
        None,
        Help("Add the columns of the row of this table that has the same key.", "TABLE"),
    ),
    Option(
        "on",
        ("str | Sequence[str] | Mapping[str, str]",),
        None,
        Help("A key of the join: a column's name, or OURS=THEIRS.", "KEY"),
    ),
    Option(
        "join_options",
        (dict[str, Any],),
        None,
        Help(
            "The settings of that table's reader, such as a database's table.",
            "NAME=VALUE",
            flag="--join-option",
        ),
    ),
    Option(
        "unique",
        ("str | Sequence[str]",),
        None,
        Help("Keep the first row of each value of these columns.", "KEY"),
    ),
    Option(
        "sort", ("str | Sequence[str]",), None, Help("Put the rows in the order of these columns.", "KEY")
    ),
    Option("shuffle", (int,), None, Help("Put the rows in the random order that this seed gives.", "SEED")),
)
_READ = (*_options_of(ReadOptions), *STEPS)
_ENCODING = tuple(_options_of(WriteOptions))
_WRITE = (*_ENCODING, *_options_of(RunOptions))
_EXPORT = tuple(_options_of(ExportOptions))
OPTIONS = {option.name: option for option in (*_READ, *_WRITE, *_EXPORT)}

# What each kind of call takes. `shardmill.keywords` has a type for each, as `ReadKeywords` is for "read".
GROUPS = {
    "read": _READ,
    "write": _WRITE,
    "convert": (*_READ, *_WRITE),
    "inspect": (*_READ, OPTIONS["shard_size"], OPTIONS["workers"]),
    "store": (*_ENCODING, OPTIONS["mode"], OPTIONS["shard_size"]),
    "export": (*_READ, *_EXPORT, *(each for each in _options_of(RunOptions) if each.name != "delete")),
}


def takes_options(group: str) -> Callable[[Function], Function]:
    """Make `help()` show a group of options in place of a function's `**options`, and describe each."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        shared = [
            inspect.Parameter(
                option.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=option.default,
                annotation=option.annotation,
            )
            for option in GROUPS[group]
        ]
        function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
        lines = "\n".join(f"{option.name}: {option.description}" for option in GROUPS[group])
        function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:\n{textwrap.indent(lines, '    ')}"
        return function

    return decorate
