"""Users' batch functions. A process runs only those that its own imports have registered."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.columns.types import Scalar, Type, is_number
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.values import FLOAT, as_numpy, from_column, is_arrow, is_from
from shardmill.tasks.jobs.faults import is_transient
from shardmill.tasks.jobs.processes import declare_batch_function
from shardmill.tasks.jobs.steps import Map
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.readers.tree import join_cells

if TYPE_CHECKING:
    from shardmill.tasks.query.steps.fingerprint import Fingerprinter

BatchFunction: TypeAlias = Callable[..., Any]


@dataclass
class _Registered:
    function: BatchFunction
    fingerprinter: "Fingerprinter"
    known_as: set[str]  # Its fingerprints so far. What it keeps between batches may change a later one.


_registry: dict[str, _Registered] = {}
_FIRST_PROCESS = os.getpid()


def register(function: BatchFunction, name: str) -> None:
    """Register a batch function. Running a cell or a module again replaces its functions."""
    from shardmill.tasks.query.steps.fingerprint import Fingerprinter

    module = getattr(function, "__module__", None)
    if name in _registry and (other := getattr(_registry[name].function, "__module__", None)) != module:
        raise UsageError(f"{other} already has a batch function {name!r}: give this one another name")
    _registry[name] = _Registered(function, Fingerprinter(function), set())
    declare_batch_function()


def name_of(function: BatchFunction | str) -> str:
    """Return the name under which a batch function is registered."""
    if isinstance(function, str):
        return str(function)
    for name, entry in _registry.items():
        if entry.function is function:
            return name
    name = getattr(function, "__name__", repr(function))
    raise UsageError(f"{name} is not a batch function: decorate it with @sm.batch_function")


def _find(name: str) -> _Registered:
    if name not in _registry:
        raise UsageError(
            f"the batch function {name!r} is not registered here: import the module that defines it, "
            "or name that module with --import (for a queued job, to every worker)"
        )
    return _registry[name]


def fingerprint_of(name: str) -> str:
    """Return a function's present fingerprint, and accept steps that have it here and in forks."""
    entry = _find(name)
    entry.known_as = {fingerprint := entry.fingerprinter.digest()}
    return fingerprint


def _entry_for(step: Map) -> _Registered:
    """Find a step's function, and check that it is the one that the job recorded."""
    entry = _find(step.function)
    if step.fingerprint not in entry.known_as:
        if step.fingerprint != entry.fingerprinter.digest():
            raise UsageError(
                f"the batch function {step.function!r} here differs from the one that the job recorded: "
                "give every worker the same code and version of Python and restart it, or start a new job"
            )
        entry.known_as.add(step.fingerprint)
    return entry


@functools.lru_cache(maxsize=1)
def _use_one_thread(*_once_for: object) -> None:
    """Turn off OpenMP's threads, which die in a fork and would leave torch or scikit-learn waiting."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if threadpoolctl := sys.modules.get("threadpoolctl"):  # scikit-learn loads it.
        for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
            library.dynlib.omp_set_max_active_levels(0)  # A fitted model overrides a limit on threads.


def settle_numbers(types: frozenset[Type]) -> Type | None:
    """Return float64 for integers and floats, since a function may give either. Each cast is checked."""
    arrows = [kind.arrow for kind in types if isinstance(kind, Scalar) and is_number(kind.arrow)]
    return FLOAT if len(arrows) == len(types) and any(map(pa.types.is_floating, arrows)) else None


def apply_function(step: Map, columns: Mapping[str, pa.Array], count: int) -> dict[str, pa.Array]:
    """Call a step's function, `batch_size` rows at a time, and return its new and changed columns."""
    size = step.batch_size or count
    if count <= size:
        return _apply(step, columns, count)
    results = []
    for start in range(0, count, size):
        rows = min(size, count - start)
        given = {name: column.slice(start, rows) for name, column in columns.items()}
        results.append((given, _apply(step, given, rows), rows))
    return {
        name: join_cells(
            [made.get(name, given.get(name, pa.nulls(rows))) for given, made, rows in results], settle_numbers
        )
        for name in dict.fromkeys(name for _, made, _ in results for name in made)
    }


def _apply(step: Map, columns: Mapping[str, pa.Array], count: int) -> dict[str, pa.Array]:
    if os.getpid() != _FIRST_PROCESS:
        _use_one_thread(os.getpid(), threading.current_thread())
    entry = _entry_for(step)
    batch = {name: to_numpy(column) for name, column in columns.items()}
    # Numbers are the function's to change. Other columns keep their exact type if it hands them back.
    lent = {name: values for name, values in batch.items() if not _is_numbers(values)}
    for values in lent.values():
        _freeze(values)
    given = {name: lent[name] if name in lent else values.copy() for name, values in batch.items()}
    try:
        with entry.fingerprinter.noting_state():
            result = entry.function(given, **step.arguments)
    except Exception as error:
        if is_transient(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise StepError(
            f"the batch function {step.function!r} raised {type(error).__name__}: {error} "
            f"(line {place.lineno} of {place.filename})"
        ) from error
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise UsageError(
            f"the batch function {step.function!r} returned a {type(result).__name__}: "
            "return a dict of the columns to add or replace"
        )
    return {
        name: _column(values, count, name, step.function)
        for name, values in result.items()
        if name not in lent or values is not lent[name] or isinstance(values, dict)
    }


def _freeze(values: Any) -> None:
    """Make an array and any arrays in it read-only, since a change to them would be lost."""
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
        if values.dtype == object:
            for row in values.flat:
                _freeze(row)


def _is_numbers(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biufc"


def _column(values: Any, count: int, name: str, function: str) -> pa.Array:
    """Convert one of the columns that a batch function has returned."""
    what = f"{name!r} from the batch function {function!r}"
    if isinstance(values, Mapping):
        return arrays.record(
            {key: _column(field, count, name, function) for key, field in values.items()}, count
        )
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) != count:
        raise StepError(
            f"{what} must have a value for each row of the batch: to drop rows, filter on a column"
        )
    try:
        # Arrays are copied, as the function may use its buffer again.
        if isinstance(values, list | tuple):  # As in NumPy, a row that is a list stands for an array.
            values = [as_numpy(row) if isinstance(row, list | tuple) else row for row in values]
        elif is_from(values, "pandas"):
            values = values.copy()
        elif not is_arrow(values):
            return from_numpy(as_numpy(values).copy())
        return from_column(values, name)
    except (InputError, ValueError) as error:
        raise StepError(f"{what} cannot be stored: {error}") from None
