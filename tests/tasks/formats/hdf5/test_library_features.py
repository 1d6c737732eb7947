"""Files that use features of the HDF5 library which h5py has no call for."""

import ctypes

import h5py
import numpy as np
import pytest

from support import convert, verify

HDF5 = ctypes.CDLL(h5py.h5p.__file__)  # Its symbols include those of the library that it is linked to.


class CacheImage(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int),
        ("generate", ctypes.c_bool),
        ("save_resize_status", ctypes.c_bool),
        ("entry_ageout", ctypes.c_int),
    )


def test_changes_that_are_only_in_a_metadata_cache_image_are_read(path, out):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", (6,), "i4", chunks=(3,))[:3] = 1
        file.create_dataset("word", (6,), h5py.string_dtype())[:3] = "old"
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_LATEST, h5py.h5f.LIBVER_LATEST)
    image = CacheImage(1, True, False, -1)
    assert HDF5.H5Pset_mdc_image_config(ctypes.c_int64(access.id), ctypes.byref(image)) >= 0
    with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDWR, fapl=access)) as file:
        file["x"][3:], file["word"][3:] = 2, "new"
    dataset = convert(path, out)
    assert dataset["x"].tolist() == [1, 1, 1, 2, 2, 2]
    assert dataset["word"].tolist() == ["old"] * 3 + ["new"] * 3


@pytest.mark.parametrize("filters", ["fletcher32", "shuffle fletcher32", "deflate", "deflate fletcher32"])
@pytest.mark.parametrize("edge", [0, 7])
def test_edge_chunks_may_be_unfiltered(path, out, filters, edge):
    values = np.array([1] * 8 + [edge] * 2, "f8")
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((4,))
    for name in filters.split():
        getattr(creation, f"set_{name}")()
    assert HDF5.H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) >= 0
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F64LE, space, creation))[...] = values
    assert convert(path, out)["x"].tolist() == values.tolist()
    assert verify(out) == []
