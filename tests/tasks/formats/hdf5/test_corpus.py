"""Public files, written by many programs."""

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

from shardmill.tasks.readers.tree import Array
from support.hdf5 import assert_holds, open_tree, same, walk

pytestmark = pytest.mark.corpus


def by_h5py(file, array):
    """None where h5py cannot read the values, or gives them in no form that can be compared."""
    try:
        item = file[array.path or "/"]
        dtype = (item if array.attribute is None else item.attrs.get_id(array.attribute)).dtype
    except (KeyError, TypeError):
        return None
    if not is_comparable(dtype):
        return None
    values = np.zeros(array.shape, dtype)
    values[...] = item[...] if array.attribute is None else item.attrs[array.attribute]
    return values


def is_comparable(dtype):
    dtype = dtype.base
    if isinstance(base := h5py.check_vlen_dtype(dtype), np.dtype):
        return base.isnative and is_comparable(base)
    return not h5py.check_ref_dtype(dtype) and all(is_comparable(dtype[name]) for name in dtype.names or ())


def test_every_dataset_and_attribute_reads_the_same_on_both_paths_and_in_h5py(corpus):
    unreadable, read, compared = set(), 0, 0
    for path in sorted((corpus / "hdf5").iterdir()):
        with open_tree(path) as fast, open_tree(path, reference=True) as slow, h5py.File(path) as file:
            for array, twin in zip(walk(fast), walk(slow), strict=True):
                if not isinstance(array, Array):
                    assert array == twin
                elif array.problem:
                    unreadable.add(path.name)
                else:
                    label = f"{path.name} {array.path}@{array.attribute}"
                    assert (array.shape, array.element) == (twin.shape, twin.element), label
                    assert same(fast.whole(array), slow.whole(twin)), label
                    read += 1
                    if array.shape is not None and (values := by_h5py(file, array)) is not None:
                        assert_holds(fast.whole(array), values)
                        compared += 1
    # One lacks its virtual source, and one needs the LZO filter.
    assert unreadable == {"punx__DLS_i03_i04_NXmx_Therm_6_2.nxs", "pytables__Tables_lzo2_shuffle.h5"}
    assert compared > 0.9 * read > 0
