"""Read PostgreSQL's types exactly.

The driver flattens arrays, overflows on infinite dates, gives money in cents and numerics as text. So the
server looks at each such column first, and says which kind of column holds all its values.
"""

from collections.abc import Iterator

import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import ragged_rows
from shardmill.tasks.formats.databases.sql.dialect import decimal_type

_PLAIN = {
    *("boolean", "smallint", "integer", "bigint", "real", "double precision"),
    *("text", "character varying", "character", "bytea"),
}
_FINITE = {"date", "timestamp without time zone", "timestamp with time zone"}


def kind_sql(column: str, declared: str) -> str:
    """An aggregate that names the column's kind: plain, text, `decimal DIGITS SCALE` or `[ragged] list`."""
    if declared in _PLAIN:
        return "'plain'"
    if declared in _FINITE:
        return _plain_unless(f"NOT isfinite({column})")
    if declared == "time without time zone":
        return _plain_unless(f"{column} = '24:00'")
    if declared == "interval":  # Arrow's nanoseconds span 292 years.
        return _plain_unless(f"abs(extract(hour FROM {column})) > 2500000")
    if declared in ("numeric", "money"):
        number = f"{column}::numeric"
        scale = f"COALESCE(max(scale({number})), 0)"
        digits = f"COALESCE(length(trunc(max(abs({number})))::text), 1) + {scale}"
        return (
            f"CASE WHEN max(abs({number}))::text IN ('NaN', 'Infinity') OR {digits} > 76 THEN 'text' "
            f"ELSE 'decimal ' || CASE WHEN {digits} > 38 THEN 76 ELSE 38 END || ' ' || {scale} END"
        )
    if declared.endswith("[]"):
        cells = "plain" if declared[:-2] in _PLAIN else "text"
        return (
            f"CASE WHEN bool_or(array_dims({column}) !~ '^([[]1:[0-9]+])+$') THEN 'text' "
            f"WHEN max(array_ndims({column})) > 1 THEN 'ragged {cells}' ELSE 'list {cells}' END"
        )
    return "'text'"


def _plain_unless(condition: str) -> str:
    return f"CASE WHEN bool_or({condition}) THEN 'text' ELSE 'plain' END"


def selection(column: str, kind: str) -> list[str]:
    """What to select for a column of this kind."""
    match kind.split():
        case ["plain"]:
            return [column]
        case ["decimal", _, _]:
            return [f"{column}::numeric::text"]
        case [form, cells]:
            values = column if cells == "plain" else f"{column}::text[]"
            return [values, f"COALESCE(array_dims({column}), '')"] if form == "ragged" else [values]
    return [f"{column}::text"]


def column_from(kind: str, fetched: Iterator[pa.Array]) -> pa.Array:
    """Make a column from the next of the fetched ones, taking as many as `selection` asked for."""
    values = next(fetched)
    match kind.split():
        case ["decimal", digits, scale]:
            return values.cast(decimal_type(int(digits), int(scale)))
        case ["ragged", _]:
            absent = arrays.missing(values)
            shapes = [_shape(text) for text in next(fetched).to_pylist()]
            return ragged_rows(values.flatten(), shapes, absent)
    return values


def _shape(dimensions: str) -> tuple[int, ...]:
    """Parse `[1:2][1:3]`. An empty array has no dimensions."""
    return tuple(int(size[:-1]) for size in dimensions.split("[1:")[1:]) or (0,)
