"""Check the offsets that were read from a file, as Arrow follows a damaged one until the process crashes.

Arrow's own full validation would also read every byte of text, and refuse some dates that inputs hold.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import missing, unwrap

_NARROW = {each.id for each in (pa.string(), pa.binary(), pa.list_(pa.null()), pa.map_(pa.int8(), pa.null()))}
_WIDE = {each.id for each in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}


def offset_dtype(arrow: pa.DataType) -> np.dtype[Any] | None:
    """Return the dtype of a type's own offsets, or None if it has none."""
    if arrow.id in _WIDE:
        return np.dtype(np.int64)
    return np.dtype(np.int32) if arrow.id in _NARROW else None


def index_buffers(arrow: pa.DataType, buffers: Iterator[pa.Buffer | None]) -> Iterator[pa.Buffer]:
    """Pick from an array's buffers those that `check_offsets` reads. This reads none of them."""
    arrow = arrow.storage_type if isinstance(arrow, pa.BaseExtensionType) else arrow
    own = list(itertools.islice(buffers, arrow.num_buffers))
    if offset_dtype(arrow) or pa.types.is_dictionary(arrow):
        yield from filter(None, own[1:2])
    for place in range(arrow.num_fields):
        yield from index_buffers(arrow.field(place).type, buffers)


def has_offsets(arrow: pa.DataType) -> bool:
    """Tell whether some of a type's values say where others are. A dictionary's indices count."""
    if isinstance(arrow, pa.BaseExtensionType):
        return has_offsets(arrow.storage_type)
    if pa.types.is_struct(arrow) or pa.types.is_fixed_size_list(arrow):
        return any(has_offsets(arrow.field(place).type) for place in range(arrow.num_fields))
    return not pa.types.is_primitive(arrow)


def check_offsets(array: pa.Array) -> None:
    """Raise `ValueError` for a wild offset. Call `validate` first, which checks the first and the last."""
    if (dtype := offset_dtype(array.type)) is not None and len(array):
        offsets = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its offsets are out of order")
    if isinstance(array, pa.DictionaryArray):
        codes, absent = unwrap(array.indices, f"u{array.type.bit_width // 8}"), missing(array)
        if (codes if absent is None else codes[~absent]).max(initial=0) >= max(1, len(array.dictionary)):
            raise ValueError("a value has no label")
        check_offsets(array.dictionary)
    elif isinstance(array, pa.ExtensionArray):
        check_offsets(array.storage)
    elif isinstance(array, pa.StructArray):
        for place in range(array.type.num_fields):
            check_offsets(array.field(place))
    elif isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        check_offsets(array.values)
