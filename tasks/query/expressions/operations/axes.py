"""Operations along a row's axes: reductions, scans, Fourier transforms and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from shardmill.tasks.query.expressions.operations.base import (
    Array,
    Value,
    batch_axes,
    batch_axis,
    flat,
    lift,
    mixing,
    moving,
    null_where,
    on_values,
    operation,
    packed,
)

Axes: TypeAlias = int | Sequence[int] | None


def _reduce(function: Callable[..., Any], a: Value, axis: Axes, keepdims: bool, **options: Any) -> Value:
    """Apply a reduction. The reduced axes are first made one, so any function of one axis will do."""
    if a.array.dtype.kind == "O":
        raise TypeError("it needs numbers, not bytes, decimals or arrays of arrays")
    if a.absent:
        return Value(function(a.data[:, None], axis=1, **options), a.mask, axis is not None or keepdims)
    axes = batch_axes(a.array, axis)

    def over(reduction: Callable[..., Any], rows: Array, **options: Any) -> Array:
        kept = [size for place, size in enumerate(rows.shape) if place not in axes]
        shape = [1 if place in axes else size for place, size in enumerate(rows.shape)] if keepdims else kept
        if len(axes) == 1:
            return reduction(packed(rows), axis=axes[0], **options).reshape(shape)
        count = math.prod(rows.shape[place] for place in axes)
        merged = np.moveaxis(rows, sorted(axes), range(-len(axes), 0)).reshape(*kept, count)
        return reduction(packed(merged), axis=-1, **options).reshape(shape)

    data = over(function, a.array, **options)
    return Value(data) if a.mask is None else null_where(data, over(np.any, a.mask))


def _register_reduction(name: str) -> None:
    function = getattr(np, name)

    def plain(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce(function, a, axis, keepdims)

    def total(a: Value, axis: Axes = None, dtype: str | None = None, *, keepdims: bool = False) -> Value:
        if a.array.dtype.kind == "T":
            raise TypeError("it needs numbers, not text: convert the text with astype")
        return _reduce(function, a, axis, keepdims, dtype=dtype)

    def spread(
        a: Value, axis: Axes = None, dtype: str | None = None, *, ddof: int = 0, keepdims: bool = False
    ) -> Value:
        return _reduce(function, a, axis, keepdims, dtype=dtype, ddof=ddof)

    def rank(a: Value, q: float, axis: Axes = None, *, keepdims: bool = False) -> Value:
        if not isinstance(q, int | float):
            raise TypeError("q must be one number")
        return _reduce(function, a, axis, keepdims, q=q)

    forms: dict[str, Callable[..., Value]] = {"sum": total, "prod": total, "mean": total}
    forms |= {"std": spread, "var": spread, "quantile": rank, "percentile": rank}
    operation(on_values, name=name)(forms.get(name.removeprefix("nan"), plain))


@operation(on_values)
def norm(x: Value, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Value:
    if ord is not None and not x.absent and len(batch_axes(x.array, axis)) != 1:
        raise ValueError("with `ord`, it takes the norm along one axis: name the axis")
    return _reduce(np.linalg.norm, x, axis, keepdims, ord=ord)


def _along(function: Callable[..., Array], rows: Array, axis: int | None, **options: Any) -> Array:
    if axis is None:
        return function(flat(rows), axis=1, **options)
    return function(rows, axis=batch_axis(rows, axis), **options)


operation(mixing, name="cumsum")(lambda a, axis=None, dtype=None: _along(np.cumsum, a, axis, dtype=dtype))
operation(mixing, name="cumprod")(lambda a, axis=None, dtype=None: _along(np.cumprod, a, axis, dtype=dtype))
operation(mixing, name="sort")(lambda a, axis=-1: _along(np.sort, a, axis, kind="stable"))
operation(mixing, name="argsort")(lambda a, axis=-1: _along(np.argsort, a, axis, kind="stable"))
operation(mixing, name="unwrap")(lambda p, *, axis=-1: _along(np.unwrap, p, axis))


@operation(mixing)
def diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    return _along(np.diff, a, axis, n=min(n, a.shape[batch_axis(a, axis)] + 1))


def _register_transforms(name: str) -> None:
    def line(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
        return _along(getattr(np.fft, name), a, axis, n=n, norm=norm)

    def volume(a: Array, s: Sequence[int] | None = None, axes: Axes = None, norm: str | None = None) -> Array:
        axes = range(-len(s), 0) if axes is None and s is not None else axes
        return getattr(np.fft, f"{name}n")(a, s, batch_axes(a, axes), norm)

    def plane(a: Array, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: Any = None) -> Array:
        return volume(a, s, axes, norm)

    for suffix, function in (("", line), ("2", plane), ("n", volume)):
        operation(mixing, name=name + suffix)(function)


def _shift(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes=None: function(x, batch_axes(x, axes)) if x.ndim > 1 else x


@operation(mixing, 2)
def matmul(a: Array, b: Array, /) -> Array:
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[max(1, b.ndim - 2)]:
        raise ValueError(f"rows of shapes {a.shape[1:]} and {b.shape[1:]} have no matrix product")
    left, right = a[:, None] if a.ndim == 2 else a, b[..., None] if b.ndim == 2 else b
    ndim = max(left.ndim, right.ndim)
    product = lift(left, ndim) @ lift(right, ndim)
    return product.squeeze((-2,) * (a.ndim == 2) + (-1,) * (b.ndim == 2))


@operation(on_values)
def as_complex(x: Value, axis: int = -1) -> Value:
    """Make complex numbers of the real and imaginary parts along an axis of length 2."""
    if x.array.dtype.kind not in "biuf":
        raise TypeError(f"it needs pairs of real numbers, not {x.array.dtype}")
    dtype = np.result_type(x.array.dtype, np.complex64)
    if x.absent:
        return x._replace(data=x.data.astype(dtype))
    place = batch_axis(x.array, axis)
    if x.array.shape[place] != 2:
        raise ValueError(f"axis {axis} of rows of shape {x.array.shape[1:]} is not a pair: name another axis")
    pairs = np.ascontiguousarray(np.moveaxis(x.array, place, -1), np.finfo(dtype).dtype)
    data = pairs.view(dtype)[..., 0]
    return Value(data) if x.mask is None else null_where(data, np.asarray(x.mask.any(axis=place)))


for _name in (
    "sum",
    "prod",
    "mean",
    "std",
    "var",
    "min",
    "max",
    "argmin",
    "argmax",
    "median",
    "quantile",
    "percentile",
):
    _register_reduction(_name)
    _register_reduction(f"nan{_name}")
for _name in ("ptp", "any", "all", "count_nonzero"):
    _register_reduction(_name)
for _name in ("fft", "ifft", "rfft", "irfft"):
    _register_transforms(_name)
operation(moving, name="fftshift")(_shift(np.fft.fftshift))
operation(moving, name="ifftshift")(_shift(np.fft.ifftshift))
