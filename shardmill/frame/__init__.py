"""Lazy frames: record DataFrame-style steps, and run them while converting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from shardmill.arguments import Inputs, locate, parse_options
from shardmill.frame.frame import Frame
from shardmill.frame.record import Recording
from shardmill.options import takes_options
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import RunOptions, WriteOptions
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.query.arguments import whole_number
from shardmill.tasks.query.expressions.expr import Expr, as_expression, col
from shardmill.tasks.query.expressions.origins import load
from shardmill.tasks.query.steps.functions import register

if TYPE_CHECKING:
    from shardmill.keywords import ReadKeywords

__all__ = ["Expr", "Frame", "batch_function", "col", "constant", "load", "range", "read"]

Function = TypeVar("Function", bound=Callable[..., Any])


@takes_options("read")
def read(inputs: Inputs, **options: Unpack[ReadKeywords]) -> Frame:
    """Start a lazy frame over files or a dataset. Nothing is read until it is converted or looked at.

    Args:
        inputs: A file, a folder, a glob, a URL or a dataset, or a list of them. Or any rows, windows or
            patches of one dataset.

    Raises:
        UsageError: An option is wrong, or is one for `Frame.convert`.

    Example:
        df = sm.read("samples", exclude="image")
        df["power"] = abs(df["x"]).mean()
        ds = df[df["label"] > 0].convert("labelled")
    """
    if late := options.keys() & {*WriteOptions.__struct_fields__, *RunOptions.__struct_fields__}:
        raise UsageError(f"{min(late)} is not a read option: give it to the frame's convert or submit")
    given, steps, *_ = parse_options(options)
    if hasattr(type(inputs), "subset"):  # A dataset, whose modules other inputs need not load.
        from shardmill.dataset.saving import recording_of

        start = recording_of(inputs, given)  # type: ignore[arg-type]
    else:
        start = Recording(Scan(locate(inputs), given))
    return Frame(functools.reduce(Recording.then, steps, start))


def range(count: int, *, shape: int | Sequence[int] = ()) -> Frame:
    """Start a lazy frame of numbered rows. In its one column, `data`, row i is filled with the int64 i.

    Args:
        count: The number of rows.
        shape: The shape of each row. By default a row is one number.

    Raises:
        UsageError: The count is no whole number from 0, or a size in the shape none from 1.

    Example:
        ds = sm.range(1000, shape=(2, 2)).convert("counted")
    """
    count = whole_number("a range's count", count, 0)
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = [whole_number("each size in a range's shape", size, 1) for size in given]
    return read(f"range://{count}/{'x'.join(map(str, sizes))}".rstrip("/"))


def constant(value: Any) -> Expr:
    """Wrap a value that is the same for every row, such as a table: `constant(names)[df.label]`."""
    return as_expression(value)


@overload
def batch_function(function: Function, /, *, name: str | None = None) -> Function: ...
@overload
def batch_function(name: str | None = None) -> Callable[[Function], Function]: ...
def batch_function(function: Any = None, /, *, name: str | None = None) -> Any:
    """Register a function for `Frame.map_batches`. Use it as a decorator.

    Args:
        function: Takes a dict of NumPy columns, and returns a dict of those to add or replace, with as many
            rows. A row's result must not depend on the other rows.
        name: What jobs call it. The default is the function's own name.

    Raises:
        UsageError: Another module has registered that name.

    Example:
        @sm.batch_function
        def doubled(batch):
            return {"twice": batch["label"] * 2}
    """
    if not callable(function):
        return lambda decorated: batch_function(decorated, name=function or name)
    register(function, name or function.__name__)
    return function
