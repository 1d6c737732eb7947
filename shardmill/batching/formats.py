"""Hand rows over as NumPy arrays, torch tensors, Arrow batches or pandas frames."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, TypedDict, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from shardmill.batching.decoding import (
    BYTE,
    Dense,
    Names,
    check_encoded,
    decode_pictures,
    make_dense,
    names_in,
    sparse_dtype,
)
from shardmill.batching.epoch import check_at_least
from shardmill.batching.padding import pad_fields
from shardmill.storage.columns.batches import columns_of
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.decode import Values, map_values, object_array, split_rows, to_numpy
from shardmill.storage.columns.types import Ragged, Type
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of

FormatName: TypeAlias = Literal["numpy", "torch", "arrow", "pandas"]
Dtypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike] | None
Kinds: TypeAlias = Mapping[str, Type]


_TABULAR = ("arrow", "pandas")


class FormatOptions(TypedDict, total=False):
    format: FormatName | None
    dtype: Dtypes
    pad: bool | float | None
    decode: Names | None
    dense: Dense | None


class UnknownNameError(UsageError, KeyError):
    """A column or a source that the dataset does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


def check_names(names: Iterable[str], known: Mapping[str, Any], noun: str = "column") -> None:
    for name in names:
        if name not in known:
            raise UnknownNameError(f"there is no {noun} {name!r}: choose from {some_of(known, 20)}")


@dataclasses.dataclass(frozen=True)
class BatchFormat:
    """How rows are handed over. `Dataset.with_format` describes the fields."""

    name: FormatName = "numpy"
    dtype: Dtypes = None
    pad: bool | float = False
    decode: tuple[str, ...] = ()
    dense: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Each column's width.

    def __post_init__(self) -> None:
        if self.name not in get_args(FormatName):
            raise UsageError(f"there is no format {self.name!r}: use {', '.join(get_args(FormatName))}")
        if not isinstance(self.pad, int | float | complex | np.number | np.bool_):
            raise UsageError(f"pad must be True, False or a number, not {self.pad!r:.60}")
        if self.name == "arrow" and self.dtype is not None:
            raise UsageError("the arrow format keeps the stored types: leave out dtype, or use numpy")
        if self.is_tabular and self.pad is not False:
            raise UsageError(f"the {self.name} format is not padded: leave out pad, or use numpy or torch")
        if self.is_tabular and self.decodes:
            raise UsageError(f"the {self.name} format keeps values as stored: to decode, use numpy or torch")

    def changed(self, kinds: Kinds, options: FormatOptions, width_of: Callable[[str], int | None]) -> Self:
        """Apply a user's options. What they leave out stays as it is, if the new format has it."""
        name = options.get("format") or self.name
        old = dataclasses.replace(self, pad=False, decode=(), dense={}) if name in _TABULAR else self
        dtype, pad = _dtypes(options.get("dtype")), options.get("pad")
        decode, dense = options.get("decode"), options.get("dense")
        check_names(dtype if isinstance(dtype, Mapping) else (), kinds)
        check_names(encoded := old.decode if decode is None else names_in(decode), kinds)
        for column in encoded:
            check_encoded(column, kinds[column])
        return type(self)(
            name,
            old.dtype if dtype is None and name != "arrow" else dtype,
            old.pad if pad is None else pad,
            encoded,
            old.dense if dense is None else _widths(dense, kinds, width_of),
        )

    @property
    def is_tabular(self) -> bool:
        return self.name in _TABULAR

    @property
    def decodes(self) -> bool:
        return bool(self.decode or self.dense)

    def from_arrow(self, batch: pa.RecordBatch, kinds: Kinds | None = None) -> Any:
        """Convert a record batch. Without `kinds`, the columns' types are worked out from it."""
        if self.name == "arrow":
            return batch
        columns = columns_of(batch)
        kinds = kinds or {name: type_of(column) for name, column in columns.items()}
        if self.name == "pandas":
            import pandas as pd

            series = {name: self._series(name, column, kinds[name]) for name, column in columns.items()}
            return pd.DataFrame(series, copy=False)
        values = {name: to_numpy(column, kinds[name]) for name, column in columns.items()}
        return self.finish(self.prepare(values, kinds))

    def prepare(self, columns: dict[str, Values], kinds: Kinds) -> dict[str, Values]:
        """Decode, cast and pad, staying in NumPy."""
        for name in columns.keys() & {*self.decode, *self.dense}:
            values: Any = columns[name]
            if name in self.dense:
                columns = columns | {name: make_dense(name, values, kinds[name], self.dense[name])}
            else:
                columns = columns | {name: decode_pictures(name, values, stack=self.pad is False)}
                kinds = {**kinds, name: Ragged(BYTE)}
        if self.dtype is not None:
            columns = {name: self.cast(name, values) for name, values in columns.items()}
        if self.pad is not False:
            columns = pad_fields(columns, kinds, 0 if self.pad is True else self.pad)
        return columns

    def finish(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Turn a prepared batch, or one row of it, into this format."""
        return map_values(columns, _tensor) if self.name == "torch" else columns

    def cast(self, name: str, values: Values) -> Values:
        is_named = isinstance(self.dtype, Mapping)
        wanted: Any = self.dtype.get(name) if isinstance(self.dtype, Mapping) else self.dtype
        if wanted is None:
            return values
        return map_values(values, functools.partial(_cast, name, wanted, is_named))

    def _series(self, name: str, column: pa.Array, kind: Type) -> Any:
        import pandas as pd

        if pa.types.is_dictionary(column.type) or pa.types.is_timestamp(column.type):
            return column.to_pandas()
        values = self.cast(name, to_numpy(column, kind))
        if isinstance(values, dict) or values.ndim > 1:
            return object_array(split_rows(values, len(column)))
        if isinstance(values, np.ma.MaskedArray):
            if values.dtype.kind == "c" or values.dtype.char in "eg":  # No nullable dtype holds these.
                return object_array(split_rows(values, len(column)))
            nullable = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
            return nullable.get(values.dtype.kind, pd.arrays.IntegerArray)(values.data.copy(), values.mask)
        return np.require(values, requirements="W")


def _dtypes(given: Any) -> Any:
    """Turn a user's dtype, or each in a dict, into NumPy's."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: _dtypes(each) for name, each in given.items()}
    try:
        return np.dtype(str(given).removeprefix("torch.") if str(given).startswith("torch.") else given)
    except TypeError:
        raise UsageError(
            f"{given!r:.60} is not a dtype that NumPy has: give one such as 'float32', "
            "and cast tensors to any other in the training loop"
        ) from None


def _widths(dense: Dense, kinds: Kinds, width_of: Callable[[str], int | None]) -> dict[str, int]:
    check_names(names := names_in(dense), kinds)
    widths = {}
    for name in names:
        sparse_dtype(name, kinds[name])
        if (width := dense[name] if isinstance(dense, Mapping) else width_of(name)) is None:
            raise UsageError(f"the width of {name!r} is not known here: give it as dense={{{name!r}: WIDTH}}")
        check_at_least(0, width=width)
        widths[name] = width
    return widths


def _cast(name: str, dtype: np.dtype[Any], is_named: bool, values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype == object:
        return object_array(_cast(name, dtype, is_named, row) for row in values.flat).reshape(values.shape)
    if values.dtype.kind == "c":
        if dtype.kind not in "fc":
            raise UsageError(f"{name!r} is complex and cannot be {dtype}: give dtype as {{column: dtype}}")
        dtype = np.result_type(dtype, np.complex64)
    if values.dtype.kind not in ("biufcmM" if is_named else "iufc"):
        return values
    if is_named or values.dtype.kind not in "iu" or _holds(dtype, values):
        return values.astype(dtype, copy=False)
    raise UsageError(
        f"{name!r} holds integers that {dtype} would change: "
        "give dtype as {column: dtype}, or leave this column out"
    )


def _holds(dtype: np.dtype[Any], integers: NDArray[Any]) -> bool:
    """Tell whether a cast leaves every one of these integers as it is, as ids and labels need."""
    if integers.dtype.itemsize < 8 and np.can_cast(integers.dtype, dtype):
        return True
    present = np.ma.filled(integers, 0) if type(integers) is not np.ndarray else integers
    with np.errstate(all="ignore"):
        cast = present.astype(dtype)
        return bool(((cast == present) & (cast.real.astype(present.dtype) == present)).all())


def _tensor(values: NDArray[Any] | Any) -> Any:
    """Convert to a tensor where torch has one, and otherwise to a list with an entry for each row."""
    import torch

    if not isinstance(values, np.ndarray | np.generic) or isinstance(values, str | bytes):
        return values
    values = np.asanyarray(values)
    if values.dtype.char in "gG":
        raise UsageError("torch has no long double: ask for dtype='float64'")
    if values.dtype.kind in "mM":
        absent, values = np.isnat(values), values.view(np.int64)
        values = np.ma.MaskedArray(values, absent) if absent.any() else values
    if type(values) is not np.ndarray:
        if values.dtype.kind not in "fc":
            return values.tolist()
        values = np.ma.filled(values, np.nan)
    if values.dtype == object:
        return [_tensor(row) for row in values] if values.ndim else values.item()
    # A tensor can always be written to, and the memory map cannot.
    return torch.from_numpy(values if values.flags.writeable else values.copy())
