"""Read the least and greatest value that a Parquet file records for a column of a row group."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.dataset.bounds import bounds_dtype
from shardmill.storage.dataset.manifest import Bounds

_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def group_bounds(reader: pq.ParquetFile, group: int, column: str) -> Bounds | None:
    """Return the bounds of a column of numbers, dates or timestamps, unless the file has none to trust."""
    schema = reader.schema_arrow
    leaves = [at for at, path in enumerate(reader.reader.column_paths) if path == [column]]
    if len(leaves) != 1 or not bounds_dtype(arrow := schema.field(column).type):
        return None
    found = reader.metadata.row_group(group).column(leaves[0]).statistics
    if not found or not found.has_min_max:
        return None
    if not pa.types.is_temporal(arrow):
        least, greatest = +found.min, +found.max  # The sign makes a number of a boolean.
    elif pa.types.is_date32(arrow) or (pa.types.is_timestamp(arrow) and _unit(found) == arrow.unit):
        least, greatest = found.min_raw, found.max_raw
    else:
        return None
    return None if math.isnan(least) or math.isnan(greatest) else Bounds(least, greatest, True)


def _unit(statistics: pq.Statistics) -> str | None:
    return _UNITS.get(json.loads(statistics.logical_type.to_json()).get("timeUnit"))
