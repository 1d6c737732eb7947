"""Check the arguments of `windows` and `patches`, make their records, and describe those for people."""

import datetime
import math
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.expansions import Expansion, Explode, Offsets, Patches, Take, Windows
from shardmill.tasks.query.arguments import column_names, whole_number

MAX_LENGTH = 1 << 26  # Of a window, and of an offset either way.
MAX_OFFSETS = 100_000  # In a list, since a job stores each of them.

WindowLength: TypeAlias = int | Iterable[int] | Mapping[str, int | Iterable[int]]
TimeStep: TypeAlias = str | float | datetime.timedelta | np.timedelta64
Pad: TypeAlias = Literal["edge"] | None

_UNITS = {unit: unit for unit in ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns")} | {
    "d": "D",
    "min": "m",
}


def windows_of(
    length: WindowLength,
    stride: int,
    by: str | Iterable[str] | None,
    on: str | None,
    step: TimeStep | None,
    pad: Pad,
) -> Windows:
    offsets: Offsets | dict[str, Offsets]
    if not isinstance(length, Mapping):
        offsets = _offsets(length)
    elif not length or SOURCE_COLUMN in length:
        raise UsageError(f"give offsets for at least one column, and none for {SOURCE_COLUMN}")
    else:
        offsets = dict(zip(column_names(length), map(_offsets, length.values()), strict=True))
    if pad not in (None, "edge"):
        raise UsageError(f"pad must be None or 'edge', not {pad!r}")
    if (on is None) != (step is None):
        raise UsageError("on and step go together, as in on='time', step='6h'")
    return Windows(
        offsets,
        whole_number("stride", stride, 1),
        tuple(name for name in column_names(() if by is None else by) if name != SOURCE_COLUMN),
        by is None,
        None if on is None else column_names([on])[0],
        None if step is None else _step(step),
        "edge" if pad else None,
    )


def patches_of(name: str, shape: int | Iterable[int], stride: int | Iterable[int] | None) -> Patches:
    sizes = _sizes("a patch's shape", shape, 1)
    strides = sizes if stride is None else _sizes("stride", stride, len(sizes))
    if not sizes or len(strides) != len(sizes):
        raise UsageError("give a patch at least one axis, and either one stride or one for each of its axes")
    return Patches(column_names([name])[0], sizes, strides)


def time_step(text: str) -> np.timedelta64:
    """Parse a step such as `6h`."""
    match = re.fullmatch(r"([0-9]{0,18}) *([A-Za-z]+)", text)
    if not match or match[2] not in _UNITS or not int(match[1] or 1):
        raise UsageError(
            f"{text!r} is not a time step: write a count and one of {', '.join(_UNITS)}, as in '6h'"
        )
    unit: Any = _UNITS[match[2]]
    return np.timedelta64(int(match[1] or 1), unit)


def describe_expansion(how: Expansion) -> str:
    match how:
        case Explode(names):
            return f"explode {', '.join(names)}"
        case Patches(name, shape, stride):
            return f"patches of {name}, shape={shape}, stride={stride}"
        case Take(count=count, of=of):
            return f"take {count:,} {describe_expansion(of) if of else 'rows'}"
    options = msgspec.to_builtins(how)
    given = (f"{name}={value!r}" for name, value in options.items() if name not in ("type", "offsets"))
    return ", ".join([f"windows of {how.offsets!r:.200}", *given])


def _sizes(noun: str, given: int | Iterable[int], rank: int) -> tuple[int, ...]:
    sizes = given if isinstance(given, Iterable) else [given] * rank
    return tuple(whole_number(noun, size, 1) for size in sizes)


def _offsets(given: int | Iterable[int]) -> Offsets:
    if isinstance(given, range) and (given.start, given.step) == (0, 1):
        given = given.stop
    if not isinstance(given, Iterable):
        return whole_number("length", given, 1, MAX_LENGTH)
    if not 0 < len(given := given if isinstance(given, Sized) else list(given)) <= MAX_OFFSETS:
        raise UsageError(f"give from 1 to {MAX_OFFSETS:,} offsets, or a window's length")
    return tuple(whole_number("an offset", offset, -MAX_LENGTH, MAX_LENGTH) for offset in given)


def _step(step: TimeStep) -> int | float | str:
    if isinstance(step, datetime.timedelta | np.timedelta64):
        delta = np.timedelta64(getattr(step, "asm8", step))  # pandas keeps its nanoseconds there.
        unit, multiple = np.datetime_data(delta.dtype)
        step = f"{int(delta.astype(np.int64)) * multiple}{unit}"
    if isinstance(step, str):
        time_step(step)
        return str(step)
    if not isinstance(step, int | float | np.integer | np.floating) or not 0 < step < math.inf:
        raise UsageError(f"step must be a number above 0 or a time such as '6h', not {step!r:.60}")
    return whole_number("step", step, 1) if isinstance(step, int | np.integer) else float(step)
