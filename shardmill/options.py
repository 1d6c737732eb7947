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


def _step(name: str, kind: Any, metavar: str, text: str, flag: str = "") -> Option:
    """Describe an option that adds a step to the job's query, so that no record has a field for it."""
    return Option(name, (kind,), None, Help(text, metavar, flag=flag))


_KEYS = "str | Sequence[str]"
STEPS = (
    _step("set", f"{_KEYS} | Mapping[str, Any]", "NAME=EXPR", "Add or replace a column."),
    _step("where", "str | Expr | Sequence[str | Expr]", "EXPR", "Keep only the rows for which this is true."),
    _step(
        "join",
        "str | PathLike[str]",
        "TABLE",
        "Add the columns of the row of this table that has the same key.",
    ),
    _step("on", f"{_KEYS} | Mapping[str, str]", "KEY", "A key of the join: a column's name, or OURS=THEIRS."),
    _step(
        "join_options",
        dict[str, Any],
        "NAME=VALUE",
        "The settings of that table's reader, such as a database's table.",
        flag="--join-option",
    ),
    _step("unique", _KEYS, "KEY", "Keep the first row of each value of these columns."),
    _step("sort", _KEYS, "KEY", "Put the rows in the order of these columns."),
    _step("shuffle", int, "SEED", "Put the rows in the random order that this seed gives."),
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
