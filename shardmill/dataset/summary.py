"""A dataset's statistics, in plain values that JSON can hold."""

from typing import Any

import numpy as np

from shardmill.batching.streams import THREADS, map_ahead
from shardmill.dataset.display import brief, digits_for, html_table
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.statistics import Statistics, leaves
from shardmill.dataset.table import Columns, Rows, Table, cut
from shardmill.report.outcomes import printable, table_lines
from shardmill.storage.columns.batches import join_small
from shardmill.storage.errors import UsageError
from shardmill.tasks.readers.fills import common_fills

_TOP_VALUES = 5
_COLUMNS_AT_ONCE = 128  # Each holds a tally of its values until it is described.
_COLUMN_BYTES = 64 << 10  # A wide table's blocks hold less of each, and are joined to save calls.
_FIGURES = ("count", "nulls", "min", "max", "mean", "std", "nans", "infinities", "zeros")
_LEVELS = ("min", "max", "mean")  # The figures that are on the scale of the values themselves.


class Summary(dict[str, dict[str, Any]]):
    """The statistics of each column or record field, by name. One that does not apply is None."""

    def cells(self) -> list[list[str]]:
        rows = [["column", *_FIGURES, "shapes", "top"]]
        for name, found in self.items():
            digits = digits_of(found)
            figures = [
                "" if found[key] is None else brief(found[key], digits if key in _LEVELS else None)
                for key in _FIGURES
            ]
            shapes = found["shapes"] and f"{found['shapes']['min']} to {found['shapes']['max']}"
            top = (f"{brief(value, digits)} ({times:,})" for value, times in _repeated(found))
            rows.append([name, *figures, shapes or "", ", ".join(top)])
        used = [place for place in range(len(rows[0])) if any(row[place] for row in rows[1:])]
        return [[row[place] for place in used] for row in rows]

    def __repr__(self) -> str:
        return printable("\n".join(table_lines(self.cells())))

    def _repr_html_(self) -> str:
        return html_table(self.cells())


def digits_of(figures: dict[str, Any]) -> int:
    """Return the precision that tells a column's extremes, mean and commonest values apart."""
    lows, highs, means = (np.array(figures[key], object).ravel() for key in _LEVELS)  # By channel.
    common = [value for value, _ in _repeated(figures)]
    # The mean of equal values may differ from them by rounding, which is not worth showing.
    channels = zip(lows, highs, np.where(lows == highs, lows, means), strict=True)
    return max((digits_for([*channel, *common]) for channel in channels), default=1)


def _repeated(figures: dict[str, Any]) -> list[tuple[Any, int]]:
    return [(value, times) for value, times in (figures["top"] or [])[:3] if times > 1]


def summarise(table: Table, rows: Rows, columns: Columns, axis: int | tuple[int, ...] | None) -> Summary:
    """Measure these rows and columns in one pass. `axis` names the axes of a row that are channels."""
    if axis is not None:
        if np.ravel(axis).dtype.kind not in "iu" and np.size(axis):
            raise UsageError(f"axis must be a whole number or a tuple of them, not {axis!r:.60}")
        axis = tuple(np.ravel(axis).tolist())
    groups = (columns[start : start + _COLUMNS_AT_ONCE] for start in range(0, len(columns), _COLUMNS_AT_ONCE))
    found = (_measure(table, rows, group, axis).items() for group in groups)
    return Summary({name: _describe(statistics) for items in found for name, statistics in items})


def _measure(
    table: Table, rows: Rows, columns: Columns, axis: int | tuple[int, ...] | None
) -> dict[str, Statistics]:
    """Measure the parts in parallel, and merge them in order, so that the result never depends on timing."""
    fills = common_fills(snapshot.fills for snapshot in table.snapshots)

    def measure(piece: Rows) -> dict[str, Statistics]:
        fetcher = fetcher_for(table, is_one_pass=True)
        found: dict[str, Statistics] = {}
        blocks = fetcher.scan(piece, columns) if len(piece) else [fetcher.arrow(piece, columns)]
        for batch in join_small(blocks, _COLUMN_BYTES * len(columns)):
            for column in columns:
                for name, values, kind in leaves(column, batch[column], table.kinds[column]):
                    if name not in found:
                        found[name] = Statistics(axis, fill=fills.get(name))
                    try:
                        found[name].add(values, kind)
                    except UsageError as error:
                        raise UsageError(f"{name!r} cannot be summarised by channel: {error}") from None
        return found

    total = measure(range(0))
    for found in map_ahead(measure, cut(rows, table.part_edges), THREADS, THREADS):
        for name, statistics in found.items():
            total[name].merge(statistics)
    return total


def _describe(statistics: Statistics) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("rows", *_FIGURES, "shapes", "top"))
    found |= {"rows": statistics.rows, "count": statistics.count, "nulls": statistics.nulls}
    if moments := statistics.moments:
        found |= {key: _plain(getattr(moments, key)) for key in ("nans", "infinities", "zeros")}
        for key in ("min", "max", "mean", "std"):
            found[key] = _plain(np.where(moments.finite > 0, getattr(moments, key), None))
    if statistics.period:
        found["min"], found["max"] = map(str, statistics.period)
    if shapes := statistics.shapes:
        found["shapes"] = {"min": shapes[min(shapes)][0].tolist(), "max": shapes[max(shapes)][1].tolist()}
    if statistics.tally:
        found["top"] = [(_plain(value), times) for value, times in statistics.tally.most_common(_TOP_VALUES)]
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, np.longdouble):
        return float(value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else str(value)
