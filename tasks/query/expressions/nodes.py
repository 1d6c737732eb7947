"""Find the columns that steps name, and turn constants into records and back."""

from __future__ import annotations

import datetime
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Column, Literal, Rename, Set, Step, Where, nodes_in

MAX_DEPTH = 128
MAX_NODES = 10_000
MAX_LITERAL_VALUES = 1_000_000
MAX_STEPS = 10_000

TEXT_DTYPE = np.dtypes.StringDType()
_PYTHON_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, complex, str)}


def as_stored(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Return the steps as reading them back from a catalog would, so that the two compare equal."""
    if len(steps) > MAX_STEPS:
        raise UsageError(f"a frame may have up to {MAX_STEPS:,} steps: do some in a batch function")
    return msgspec.json.decode(msgspec.json.encode(steps), type=tuple[Step, ...])


def columns_in(step: Step) -> Iterator[Column]:
    """Yield the columns that a step names and that must exist before it."""
    if not isinstance(step, Set | Where):
        yield from map(Column, getattr(step, "names", None) or ())
    else:
        yield from (node for node in nodes_in(step) if isinstance(node, Column))


def input_columns(steps: Iterable[Step]) -> Iterator[str]:
    """Yield the names that the steps use and that no earlier assignment or renaming has made."""
    made = set()
    for step in steps:
        for column in columns_in(step):
            if column.name != SOURCE_COLUMN and (column.name not in made or column.after is not None):
                yield column.name
        if isinstance(step, Set):
            made.add(step.name)
        elif isinstance(step, Rename):
            made.update(step.names.values())


def literal(value: Any) -> Literal:
    """Record a constant. Python's own scalars keep their type, and anything else becomes an array."""
    if value is None:
        return Literal("none", ())
    if isinstance(value, bytes) and value.isascii():  # As h5py gives text.
        value = value.decode()
    if type(value) in _PYTHON_TYPES.values():
        return Literal(type(value).__name__, _plain([value]))
    try:
        array = np.asarray(
            list(map(_numpy_time, value)) if isinstance(value, list | tuple) else _numpy_time(value)
        )
        if array.dtype.kind == "S" or (
            array.dtype == object and all(isinstance(item, str) for item in array.flat)
        ):
            array = array.astype(TEXT_DTYPE)
    except ValueError as error:
        raise UsageError(f"a constant must be an array of one shape ({error})") from None
    kind = array.dtype.kind
    if kind not in "biufcmMUT" or array.dtype in (np.longdouble, np.clongdouble):
        raise UsageError(
            f"a {type(value).__name__} of {array.dtype} cannot be part of an expression: "
            "use numbers, text, times or arrays of them, or np.stack to join columns"
        )
    if array.size > MAX_LITERAL_VALUES:
        raise UsageError(
            f"a constant may hold up to {MAX_LITERAL_VALUES:,} values: store it in a file, and zip that"
        )
    values = (array.astype(np.int64) if kind in "mM" else array).reshape(-1).tolist()
    return Literal("str" if kind in "UT" else array.dtype.name, _plain(values), array.shape)


def _numpy_time(value: Any) -> Any:
    """Convert one of Python's or pandas' times to NumPy's, in UTC. Any other value stays as it is."""
    if not isinstance(value, datetime.date | datetime.timedelta):
        return value
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    value = getattr(value, "asm8", value)  # pandas keeps its nanoseconds there.
    return (
        np.timedelta64(value)
        if isinstance(value, datetime.timedelta | np.timedelta64)
        else np.datetime64(value)
    )


def _plain(values: Iterable[Any]) -> tuple[Any, ...]:
    """Make values fit for JSON. Those that it has no exact number for become text."""

    def plain(value: Any) -> Any:
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise UsageError("an integer in an expression must fit 64 bits: write it as a float")
        is_odd = isinstance(value, float) and (not math.isfinite(value) or str(value) == "-0.0")
        return str(value) if is_odd or isinstance(value, complex) else value

    return tuple(map(plain, values))


@functools.lru_cache(maxsize=256)
def literal_value(node: Literal) -> Any:
    """Undo `literal`."""
    if node.shape is None:
        return _PYTHON_TYPES[node.dtype](*node.values) if node.values else None
    dtype = dtype_named(node.dtype)
    parse: Any = {"f": float, "c": complex, "T": str}.get(dtype.kind, int)
    array = np.array(list(map(parse, node.values)), dtype).reshape(node.shape)
    array.flags.writeable = False
    return array


def dtype_named(name: str) -> np.dtype[Any]:
    return TEXT_DTYPE if name == "str" else np.dtype(name)
