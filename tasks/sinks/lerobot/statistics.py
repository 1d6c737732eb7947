"""The statistics by which LeRobot's policies normalise a feature, for each place along its last axis."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# By name: min, max, mean, std, count and the quantiles, each as a list.
Statistics: TypeAlias = dict[str, Any]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_CELLS = 1 << 18  # Of more than these, the quantiles come from a sample.
_SAMPLED_SIDE = 32


def summarise(rows: NDArray[Any]) -> Statistics:
    """Summarise the finite values of some rows. A place that has none gets zeros."""
    cells = np.ma.filled(rows.astype(np.float64), np.nan).reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1)
    finite = np.isfinite(cells)
    if has_holes := not finite.all():
        cells[~finite] = np.nan
        cells[:, ~finite.any(axis=0)] = 0
    places, prefix = np.ascontiguousarray(cells.T), "nan" * has_holes  # Both make NumPy several times faster.
    found = {
        name: getattr(np, prefix + name)(places, axis=1).tolist() for name in ("min", "max", "mean", "std")
    }
    sample = places if has_holes else places[:, :: cells.size // _MOST_CELLS | 1]
    quantiles = getattr(np, f"{prefix}quantile")(sample, list(_QUANTILES.values()), axis=1)
    return found | {"count": [len(rows)]} | dict(zip(_QUANTILES, quantiles.tolist(), strict=True))


def pixel_sample(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return an even grid of about a thousand of a frame's pixels."""
    down, across = (max(1, side // _SAMPLED_SIDE) for side in frame.shape[:2])
    return frame[down // 2 :: down, across // 2 :: across].copy()


def summarise_camera(samples: list[NDArray[np.uint8]]) -> Statistics:
    """Summarise frames by their `pixel_sample`, in LeRobot's form: from 0 to 1, with the shape (3, 1, 1)."""
    found = summarise(np.stack(samples))
    scaled = {
        name: (np.reshape(value, (3, 1, 1)) / 255).tolist()
        for name, value in found.items()
        if name != "count"
    }
    return found | scaled


def combine(groups: Iterable[Mapping[str, Statistics]]) -> dict[str, Statistics]:
    """Combine each feature's statistics over some groups of frames."""
    by_feature: dict[str, list[Statistics]] = {}
    for group in groups:
        for feature, statistics in group.items():
            by_feature.setdefault(feature, []).append(statistics)
    return {feature: _combined(parts) if parts[1:] else parts[0] for feature, parts in by_feature.items()}


def _combined(parts: list[Statistics]) -> Statistics:
    """Combine one feature's statistics. As in LeRobot, the low and high quantiles are the outermost ones."""
    names = [name for name in parts[0] if all(name in part for part in parts)]
    stacked = {name: np.array([part[name] for part in parts]) for name in names}
    counts = stacked.pop("count").reshape(-1)

    def average(values: NDArray[Any]) -> NDArray[Any]:
        return np.average(values, axis=0, weights=counts)

    found = {}
    for name, values in stacked.items():
        if name in ("mean", "q50"):
            found[name] = average(values)
        elif name == "std":
            found[name] = np.sqrt(average(values**2 + (stacked["mean"] - average(stacked["mean"])) ** 2))
        else:
            found[name] = values.min(axis=0) if name in ("min", "q01", "q10") else values.max(axis=0)
    return {name: value.tolist() for name, value in found.items()} | {"count": [int(counts.sum())]}
