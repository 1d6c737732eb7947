"""Find the least and greatest values of a part's scalar columns, by which a filter can pass it over."""

import math

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import missing, unwrap
from shardmill.storage.dataset.manifest import Bounds

MOST_COLUMNS = 32  # The first ones. The catalog would otherwise grow with the width of a table.


class BoundsTracker:
    """Follows the columns of numbers, booleans and times through the batches of one part."""

    def __init__(self, schema: pa.Schema) -> None:
        dtypes = [(field.name, dtype) for field in schema if (dtype := bounds_dtype(field.type))]
        self._dtypes = dict(dtypes[:MOST_COLUMNS])
        self._bounds = dict.fromkeys(self._dtypes, Bounds(math.inf, -math.inf, False))

    def add(self, batch: pa.RecordBatch) -> None:
        for name, dtype in self._dtypes.items():
            column, known = batch.column(name), self._bounds[name]
            values, absent = unwrap(column, dtype), missing(column)
            least = values.min()
            if least != least:
                absent = np.isnan(values) if absent is None else np.isnan(values) | absent
            if absent is not None:
                values = values[~absent]
                if not len(values):
                    self._bounds[name] = Bounds(known.least, known.greatest, True)
                    continue
                least = values.min()
            self._bounds[name] = Bounds(
                min(known.least, +least.item()),  # The sign makes a number of a boolean.
                max(known.greatest, +values.max().item()),
                known.has_missing or absent is not None,
            )

    def result(self) -> dict[str, Bounds]:
        """Return the bounds, without those of columns that have no value or an infinite one."""
        found = self._bounds.items()
        return {name: each for name, each in found if math.isfinite(each.least + each.greatest)}


def bounds_dtype(arrow: pa.DataType) -> str | None:
    """Name the NumPy dtype that holds the bounds of a type, if the type has any."""
    if pa.types.is_boolean(arrow):
        return "bool"
    if pa.types.is_float32(arrow) or pa.types.is_float64(arrow):
        return f"float{arrow.bit_width}"
    if pa.types.is_integer(arrow) or (pa.types.is_temporal(arrow) and not pa.types.is_interval(arrow)):
        return f"{'u' * pa.types.is_unsigned_integer(arrow)}int{arrow.bit_width}"
    return None
