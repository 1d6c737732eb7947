"""Find the stored numbers that CF and netCDF set aside to mean that there is no value."""

import base64
import functools
import math
import re
import struct
from typing import Any

import numpy as np

from shardmill.tasks.layout.conventions.inventory import Inventory

ATTRIBUTES = ("_FillValue", "missing_value")

# What netCDF leaves in a cell that was never written. Bytes have one too, which it tells readers to ignore.
_DEFAULTS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def is_netcdf(inventory: Inventory) -> bool:
    """Whether the netCDF library wrote the file, whose rules then hold even where no attribute says so."""
    marks = "_NCProperties", "_Netcdf4Dimid", "_nc3_strict"
    return inventory.tree.is_netcdf or any(map(inventory.having, marks))


def fills_of(
    inventory: Inventory, path: str, dtype: np.dtype[Any], *, with_default: bool = True
) -> tuple[int | float, ...]:
    """The fill values of a dataset whose cells are meant as `dtype`, with `_FillValue` first."""
    attributes = inventory.attributes(path)
    stated = [fill for name in ATTRIBUTES for fill in inventory.values(path, name)]
    is_flipped = "_Unsigned" in attributes
    has_default = False
    if inventory.revision > 1:
        stated = [_parsed(fill) if isinstance(fill, str) else fill for fill in stated]
        has_default = (
            with_default and not is_flipped and "_FillValue" not in attributes and is_netcdf(inventory)
        )
    fills = tuple(fill for fill in stated if isinstance(fill, int | float) and not math.isnan(fill))
    return _in_type(fills, dtype, is_flipped, has_default)


@functools.lru_cache(maxsize=256)  # Most files of a job have the same ones.
def _in_type(
    fills: tuple[int | float, ...], dtype: np.dtype[Any], is_flipped: bool, has_default: bool
) -> tuple[int | float, ...]:
    """Keep the fill values that a type can hold. `is_flipped` says that they may have the other sign."""
    if has_default and dtype.name in _DEFAULTS:
        fills += (_DEFAULTS[dtype.name],)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max) * (1 + 1e-8)  # Which allows for its usual rounded spellings.
        return tuple({float(fill): None for fill in fills if abs(fill) <= largest or math.isinf(fill)})
    span, low = 2 ** (8 * dtype.itemsize), np.iinfo(dtype).min
    whole = (int(fill) for fill in fills if math.isfinite(fill) and fill == int(fill))
    moved = (
        (fill - low) % span + low if is_flipped and -span // 2 <= fill < span else fill for fill in whole
    )
    return tuple({fill: None for fill in moved if low <= fill < low + span})


def _parsed(text: str) -> float | None:
    """Read a fill value that is text: in decimal or, as xarray writes it in Zarr 3, a double in base64."""
    try:
        if text.endswith("="):
            return struct.unpack("<d", base64.b64decode(text))[0]
        return int(text) if re.fullmatch(r"\s*[-+]?\d{1,20}\s*", text) else float(text)
    except (ValueError, struct.error):
        return None
