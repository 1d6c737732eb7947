import zlib

import h5py
import numpy as np
import pytest

import shardmill as sm
from support import convert, verify


def write(path, last_chunk):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (5,), "i4", chunks=(3,), compression="gzip")
        dataset[:3] = 1
        dataset.id.write_direct_chunk((3,), zlib.compress(np.int32(last_chunk).tobytes()))
    return path


def test_a_last_chunk_may_hold_only_the_rows_that_exist(tmp_path, out):
    assert convert(write(tmp_path / "a.h5", [2, 3]), out)["x"].tolist() == [1, 1, 1, 2, 3]
    assert verify(out) == []


def test_a_last_chunk_that_lacks_a_row_is_refused(tmp_path, out):
    with pytest.raises(sm.JobError, match="wrong size"):
        convert(write(tmp_path / "a.h5", [2]), out)
