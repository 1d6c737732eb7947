"""Apply users' functions to a batch as it is read."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shardmill.batching.epoch import Seed
from shardmill.batching.formats import BatchFormat, check_names
from shardmill.storage.columns.decode import Values, map_values, object_array
from shardmill.storage.errors import UsageError

Function: TypeAlias = Callable[[dict[str, Any], "np.random.Generator"], Mapping[str, Any]]

_COMPANIONS = (".shape", ".is_pad", ".start")  # What padding, windows and patches add beside a column.


@dataclasses.dataclass(frozen=True)
class Keep:
    """A `select` that follows a function, and so may name what that function adds."""

    names: tuple[str, ...]

    def chosen(self, batch: dict[str, Values]) -> dict[str, Values]:
        check_names(self.names, batch)
        wanted = (name + suffix for name in self.names for suffix in ("", *_COMPANIONS))
        return {name: batch[name] for name in wanted if name in batch}


def check_function(function: Function) -> None:
    try:
        inspect.signature(function).bind({}, None)
    except (TypeError, ValueError):
        raise UsageError(
            "map takes a function of two arguments, batch and rng, or a fitted preprocessor"
        ) from None


def apply_functions(
    steps: Sequence[Function | Keep],
    batch: dict[str, Values],
    rows: int,
    seed: Seed | None,
    form: BatchFormat,
) -> dict[str, Values]:
    """Apply each step in turn, with one generator for all."""
    rng = np.random.default_rng(seed)
    batch = map_values(batch, _writable)
    for step in steps:
        if isinstance(step, Keep):
            batch = step.chosen(batch)
            continue
        made = step(dict(batch), rng)
        if not isinstance(made, Mapping):
            raise UsageError(
                f"{_name(step)} returned {type(made).__name__}: return a dict of new or changed columns"
            )
        for name, values in made.items():
            if values is not batch.get(name):
                batch[name] = form.cast(name, _column(step, name, values, rows))
    return batch


def _writable(values: Any) -> Any:
    """Copy a view of the file, so that a function may work in place whatever the order of the rows."""
    if values.dtype == object:
        rows = (_writable(row) if isinstance(row, np.ndarray) else row for row in values.flat)
        return object_array(rows).reshape(values.shape)
    return values if values.flags.writeable else values.copy()


def _column(function: Function, name: str, values: Any, rows: int) -> Values:
    from shardmill.storage.values import as_numpy

    if isinstance(values, Mapping):
        return {key: _column(function, name, field, rows) for key, field in values.items()}
    if isinstance(values, list | tuple) and (
        len(set(map(np.shape, values))) > 1 or any(isinstance(row, str | bytes | None) for row in values)
    ):
        values = object_array(values)
    array = values if isinstance(values, np.ndarray) else as_numpy(values)
    if array.shape[:1] != (rows,):
        raise UsageError(
            f"{_name(function)} returned {name!r} with the shape {array.shape} for {rows:,} rows: "
            "give each row one entry along the first axis"
        )
    return object_array(array.ravel().tolist()).reshape(array.shape) if array.dtype.kind in "UST" else array


def _name(function: Function) -> str:
    return getattr(function, "__name__", "the mapped function")
