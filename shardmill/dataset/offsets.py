"""Check the offsets that were read from a file, as Arrow follows a damaged one until the process crashes.

Arrow's own full validation would also read every byte of text, and refuse dates that are stored as they came.
"""

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import missing, unwrap

_OFFSETS: dict[type, np.dtype[np.integer]] = {
    **dict.fromkeys((pa.StringArray, pa.BinaryArray, pa.ListArray, pa.MapArray), np.dtype("i4")),
    **dict.fromkeys((pa.LargeStringArray, pa.LargeBinaryArray, pa.LargeListArray), np.dtype("i8")),
}


def has_offsets(arrow: pa.DataType) -> bool:
    """Whether some of its values say where others are. A dictionary's indices count."""
    if isinstance(arrow, pa.BaseExtensionType):
        return has_offsets(arrow.storage_type)
    if pa.types.is_struct(arrow) or pa.types.is_fixed_size_list(arrow):
        return any(has_offsets(arrow.field(place).type) for place in range(arrow.num_fields))
    return not pa.types.is_primitive(arrow)


def check_offsets(array: pa.Array) -> None:
    """Raise `ValueError` for a wild offset. Call `validate` first, which checks the first and the last."""
    if (dtype := _OFFSETS.get(type(array))) is not None and len(array):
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
