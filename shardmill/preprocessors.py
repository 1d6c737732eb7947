"""Scalers and encoders: fitted in one pass over a frame, applied as its steps, and saved as JSON."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, cast, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmill.arguments import Inputs
from shardmill.batching.formats import BatchFormat, check_names
from shardmill.dataset.statistics import Moments, Statistics
from shardmill.frame import Expr, Frame, read
from shardmill.frame.frame import typed_batches
from shardmill.frame.record import Recording
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import Record, innermost
from shardmill.storage.errors import UsageError
from shardmill.storage.values import from_column, is_from
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.jobs.steps import Set
from shardmill.tasks.query.arguments import column_names
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.expr import dtype_name
from shardmill.tasks.query.expressions.nodes import MAX_LITERAL_VALUES, input_columns
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.readers.base import Rows

__all__ = ["Chain", "LabelEncoder", "MinMaxScaler", "OneHotEncoder", "Preprocessor", "StandardScaler", "load"]

Batch: TypeAlias = dict[str, Any]
Data: TypeAlias = Frame | Inputs  # A frame, or anything that `shardmill.read` takes.


class Preprocessor(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """A transformation of columns that is learned from data.

    `data` is a frame, or anything that `shardmill.read` takes.

    Example:
        scaler = StandardScaler("label").fit("samples")
        scaler.save("scaler.json")
        print(load("scaler.json").transform("samples").head())
    """

    expects_rows: ClassVar[bool] = True  # So `map` gives it the steps of windows as rows.

    def fit(self, data: Data) -> Self:
        """Learn from every row of `data`, and return self. A column that cannot be used is a `UsageError`."""
        raise NotImplementedError

    @overload
    def transform(self, data: Batch) -> Batch: ...  # type: ignore[overload-overlap]
    @overload
    def transform(self, data: Data) -> Frame: ...
    def transform(self, data: Batch | Data) -> Batch | Frame:
        """Return a frame of `data` with the learned steps added or, given a batch, the transformed batch.

        Before `fit`, that is a `UsageError`.
        """
        return data | self(data) if isinstance(data, dict) else self._add_steps(_frame(data).copy())

    def __call__(self, batch: Batch, rng: object = None) -> Batch:
        """Return the columns of a batch that it changes. This makes it a function for `Dataset.map`."""
        steps = self._add_steps(Frame(Recording(Scan())))._recording.steps
        check_names(names := list(input_columns(steps)), batch)
        return {
            name: _replayed(
                [step for step in steps if isinstance(step, Set) and step.name == name], name, batch[name]
            )
            for name in names
        }

    def _add_steps(self, frame: Frame) -> Frame:
        """Add the learned steps to a frame, which may be changed."""
        raise NotImplementedError

    def fit_transform(self, data: Data) -> Frame:
        """Fit to `data`, and then transform it."""
        return self.fit(data).transform(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and what was learned as JSON, for `load`."""
        Path(path).write_bytes(msgspec.json.encode(self))


class _Fitted(Preprocessor, kw_only=True):
    fills: dict[str, int] = {}  # The fill values that `fit` passed over, which `transform` treats as missing.


class _OnColumns(_Fitted):
    columns: str | list[str]
    _missing: ClassVar[Any] = None  # What a fill value becomes.

    def _gather(
        self, data: Data, axis: int | tuple[int, ...] | None, most_values: int
    ) -> dict[str, Statistics]:
        """Read the columns once, and return the statistics of each."""
        names = column_names(self.columns)
        stream = typed_batches(_frame(data)[list(names)])
        self.fills = {name: stream.fills[name] for name in names if name in stream.fills}
        found = {name: Statistics(axis, most_values, self.fills.get(name)) for name in names}
        for schema, batch in stream:
            for name, kind in schema.fields:
                if isinstance(cell := innermost(kind), Record):
                    raise UsageError(
                        f"{name!r} holds {cell}: assign its abs(), a part or a field to a column first"
                    )
                found[name].add(batch[name], kind)
        return found

    def _add_steps(self, frame: Frame) -> Frame:
        for name in column_names(self.columns):
            try:
                frame[name] = self._apply(name, self._without_fills(name, frame[name]))
            except KeyError:
                raise UsageError(
                    f"this {type(self).__name__} has not seen {name!r}: call fit first"
                ) from None
        return frame

    def _without_fills(self, name: str, column: Expr) -> Expr:
        if name not in self.fills:
            return column
        cells: Any = column  # NumPy's functions record themselves on an expression.
        return cast(Expr, np.where(cells == self.fills[name], self._missing, cells))

    def _apply(self, name: str, column: Expr) -> Expr:
        raise NotImplementedError


class _Scaler(_OnColumns, kw_only=True):
    """Shifts and scales numbers, by channel."""

    axis: int | tuple[int, ...] | None = None
    dtype: str = "float32"  # Of the result.
    _missing: ClassVar[Any] = np.nan

    def __post_init__(self) -> None:
        self.dtype = dtype_name(self.dtype)
        if np.dtype(self.dtype).kind != "f":
            raise UsageError(
                f"scaled values are not whole, so they cannot be {self.dtype}: use a float dtype"
            )

    def _moments(self, data: Data) -> dict[str, Moments]:
        moments = {}
        for name, found in self._gather(data, self.axis, 0).items():
            if found.moments is None or not found.moments.finite.any():
                raise UsageError(f"{name!r} has no finite number to fit: choose a column of numbers")
            moments[name] = found.moments
        return moments

    def _scaled(self, column: Expr, centre: Any, spread: Any, start: float = 0) -> Expr:
        """Subtract the centre and divide by the spread. A channel that never varies is only shifted."""
        centre, spread = np.array(centre, float), np.where(np.equal(spread, 0), 1.0, spread)
        # Values far from zero, such as seconds since 1970, need float64 to keep their differences.
        is_delicate = (np.abs(centre) > 16 * spread).any() or not 1e-30 < spread.min() <= spread.max() < 1e30
        working = np.promote_types(self.dtype, np.float64 if is_delicate else np.float32)
        # With the channels' axes last, the constants broadcast against rows of any rank.
        axes = () if self.axis is None else np.atleast_1d(self.axis).tolist()
        last = list(range(-len(axes), 0))
        moved = column if not axes or axes == last else column.moveaxis(axes, last)
        scaled = (moved.astype(working) - centre.astype(working)) / spread.astype(working)
        scaled = scaled + start if start else scaled
        return (scaled if moved is column else scaled.moveaxis(last, axes)).astype(self.dtype)


class StandardScaler(_Scaler, kw_only=True):
    """Scale columns to a mean of 0 and a standard deviation of 1, as fitted in `mean` and `std`.

    Fitting passes over nulls, NaN and infinities.

    Args:
        columns: The name of a column of numbers, or a list of them.
        axis: The axes of a row that are channels, each of which is scaled alone. By default there are none.
        dtype: The float type of the result.

    Example:
        df = StandardScaler("image", axis=-1).fit_transform("samples")
    """

    mean: dict[str, Any] = {}
    std: dict[str, Any] = {}

    def fit(self, data: Data) -> Self:
        moments = self._moments(data)
        self.mean = {name: _listed(found, found.mean) for name, found in moments.items()}
        self.std = {
            name: _listed(found, found.std * (found.min < found.max)) for name, found in moments.items()
        }
        return self

    def _apply(self, name: str, column: Expr) -> Expr:
        return self._scaled(column, self.mean[name], self.std[name])


class MinMaxScaler(_Scaler, kw_only=True):
    """Scale columns so that the fitted values, from `min` to `max`, span a range.

    Fitting passes over nulls, NaN and infinities.

    Args:
        columns: The name of a column of numbers, or a list of them.
        axis: The axes of a row that are channels, each of which is scaled alone. By default there are none.
        dtype: The float type of the result.
        feature_range: What the least and the greatest fitted value become.

    Example:
        df = MinMaxScaler("image", feature_range=(-1, 1)).fit_transform("samples")
    """

    feature_range: tuple[float, float] = (0, 1)
    min: dict[str, Any] = {}
    max: dict[str, Any] = {}

    def fit(self, data: Data) -> Self:
        if not self.feature_range[0] < self.feature_range[1]:
            raise UsageError(f"feature_range must rise, which {self.feature_range} does not")
        moments = self._moments(data)
        self.min = {name: _listed(found, found.min) for name, found in moments.items()}
        self.max = {name: _listed(found, found.max) for name, found in moments.items()}
        return self

    def _apply(self, name: str, column: Expr) -> Expr:
        low, high = self.feature_range
        spread = np.subtract(self.max[name], self.min[name]) / (high - low)
        return self._scaled(column, self.min[name], spread, low)


class LabelEncoder(_OnColumns, kw_only=True):
    """Replace each value with its index among the sorted values that were fitted, which are in `classes`.

    A null stays null. A value that was not fitted fails its file.

    Args:
        columns: The name of a column of text or numbers, or a list of them.

    Example:
        df = LabelEncoder("label").fit_transform("samples")
    """

    classes: dict[str, list[Any]] = {}

    def fit(self, data: Data) -> Self:
        self.classes = {}
        for name, found in self._gather(data, None, MAX_LITERAL_VALUES).items():
            if found.values is None:
                raise UsageError(f"{name!r} has over {MAX_LITERAL_VALUES:,} different values: choose a label")
            if not all(isinstance(value, str | int) or _is_finite(value) for value in found.values):
                raise UsageError(
                    f"the classes of {name!r} must be text or finite numbers: convert it with astype"
                )
            self.classes[name] = sorted(found.values)
        return self

    def _apply(self, name: str, column: Expr) -> Expr:
        return column.index_in(self.classes[name])


class OneHotEncoder(LabelEncoder, kw_only=True):
    """Replace each value with an array that has a 1 at the index that `LabelEncoder` would give it.

    Args:
        columns: The name of a column of text or numbers, or a list of them.
        dtype: The type of the array.

    Example:
        df = OneHotEncoder("label").fit_transform("samples")
    """

    dtype: str = "float32"

    def __post_init__(self) -> None:
        self.dtype = dtype_name(self.dtype)

    def _apply(self, name: str, column: Expr) -> Expr:
        return super()._apply(name, column).one_hot(len(self.classes[name]), self.dtype)


class Chain(Preprocessor):
    """Apply several preprocessors in turn, fitting each to what those before it give.

    Example:
        df = Chain([StandardScaler("image"), OneHotEncoder("label")]).fit_transform("samples")
    """

    steps: list[StandardScaler | MinMaxScaler | LabelEncoder | OneHotEncoder | Chain]

    def fit(self, data: Data) -> Self:
        for step in self.steps:
            data = step.fit_transform(data)
        return self

    def _add_steps(self, frame: Frame) -> Frame:
        for step in self.steps:
            frame = step._add_steps(frame)
        return frame


def load(path: str | os.PathLike[str]) -> Preprocessor:
    """Read a preprocessor that `save` wrote. Any other file raises `UsageError`."""
    try:
        return msgspec.json.decode(
            Path(path).read_text("utf-8-sig"),
            type=StandardScaler | MinMaxScaler | LabelEncoder | OneHotEncoder | Chain,
        )
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{path} is not a saved preprocessor ({error}): name a file that `save` wrote"
        ) from None


def _replayed(steps: list[Set], name: str, values: Any) -> Any:
    """Run the steps that replace one column on its values, which stay a tensor if they are one."""
    rows = batch_of({name: from_column(values, name)})
    try:
        made = Replay(Program(steps, Record(())), Rows(rows, [("", len(rows))]), [0]).rows().batch
    except StepError as error:
        raise UsageError(str(error)) from None
    return BatchFormat("torch" if is_from(values, "torch") else "numpy").from_arrow(made)[name]


def _frame(data: Data) -> Frame:
    return data if isinstance(data, Frame) else read(data)


def _listed(moments: Moments, values: NDArray[Any]) -> Any:
    """Convert a figure of each channel for JSON, with 0 for a channel that had no finite number."""
    return np.where(moments.finite > 0, values, 0).astype(float).tolist()


def _is_finite(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)
