"""Lazy frames: record DataFrame-style steps, and run them while converting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from shardmill.arguments import Inputs, locate, parse_options
from shardmill.frame.frame import Frame
from shardmill.frame.record import Recording
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import RunOptions, WriteOptions
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.jobs.steps import Step
from shardmill.tasks.query.expression import Expr, as_expression, col
from shardmill.tasks.query.functions import register

__all__ = ["Expr", "Frame", "batch_function", "col", "constant", "read"]

Function = TypeVar("Function", bound=Callable[..., Any])


def read(inputs: Inputs, **options: Any) -> Frame:
    """A frame over files or a dataset, with the read options of `convert`. Nothing is read yet."""
    if late := options.keys() & {*WriteOptions.__struct_fields__, *RunOptions.__struct_fields__}:
        raise UsageError(f"{min(late)} is not a read option: give it to the frame's convert or submit")
    first: list[Step] = []
    if hasattr(type(inputs), "subset"):  # A dataset, whose module other inputs need not load.
        from shardmill.frame.selection import location_and_steps

        inputs, first = location_and_steps(inputs)  # type: ignore[arg-type]
    given, steps, *_ = parse_options(options)
    return Frame(Recording(Scan(locate(inputs), given), (*first, *steps)))


def constant(value: Any) -> Expr:
    """The same value for every row, such as a table to index by a column: `constant(names)[df.label]`."""
    return as_expression(value)


@overload
def batch_function(function: Function, /, *, name: str | None = None) -> Function: ...
@overload
def batch_function(name: str | None = None) -> Callable[[Function], Function]: ...
def batch_function(function: Any = None, /, *, name: str | None = None) -> Any:
    """Register a function for `Frame.map_batches`, under its own name or the one given.

    It takes a dict of NumPy columns, and returns a dict of those to add or replace, with as many rows.
    """
    if not callable(function):
        return lambda decorated: batch_function(decorated, name=function or name)
    register(function, name or function.__name__)
    return function
