"""Groups and attributes in HDF5's dense storage, which netCDF-4 uses from the ninth of either."""

import h5py
import netCDF4
import numpy as np
import pytest

from shardmill.storage.errors import InputError
from shardmill.tasks.readers.tree import Array
from support.hdf5 import cells, open_tree, walk, without_h5py


def contents(path, **keywords):
    with open_tree(path, **keywords) as tree:
        arrays = [array for array in walk(tree) if isinstance(array, Array)]
        return {(array.path, array.attribute): tree.whole(array)[0].as_py() for array in arrays}


def write(path, count, *, track_order=False, longest=20):
    """Write so many members and attributes, then delete a third of each. Return what is left."""
    rng, written = np.random.default_rng(count), {}
    with h5py.File(path, "w", libver="latest", track_order=track_order, userblock_size=512) as file:
        for number in rng.permutation(count).tolist():
            name, values = f"n{number}" + "x" * (number % 5), rng.integers(99, size=rng.integers(1, longest))
            file[name] = file.attrs[name] = values
            written[name] = values.tolist()
        for name in list(written)[::3]:
            del file[name], file.attrs[name], written[name]
    return {key: values for name, values in written.items() for key in [(name, None), ("", name)]}


@pytest.mark.parametrize("track_order", [False, True])
@pytest.mark.parametrize(("count", "longest"), [(9, 300), (14, 20), (50, 60), (200, 9)])
def test_members_and_attributes_are_parsed_without_h5py(path, count, longest, track_order):
    written = write(path, count, track_order=track_order, longest=longest)
    with without_h5py():
        assert contents(path) == written


@pytest.mark.parametrize(("count", "longest"), [(12, 2000), (1500, 2)])
def test_huge_attributes_and_tall_trees_are_left_to_h5py(path, count, longest):
    written = write(path, count, longest=longest)
    assert contents(path) == written


@pytest.mark.parametrize("signature", [b"FRHP", b"FHIB", b"FHDB", b"BTHD", b"BTIN", b"BTLF"])
def test_damage_to_any_block_is_refused(path, signature):
    write(path, 120)
    data = bytearray(path.read_bytes())
    data[data.index(signature) + 22] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        contents(path)


def test_the_dimensions_of_netcdf_variables_are_read_as_h5py_reads_them(path):
    with netCDF4.Dataset(path, "w") as file:
        for name in ("time", "place"):
            file.createDimension(name, 2)
        for number in range(10):
            variable = file.createVariable(f"v{number}", "i2", ("place", "time"))
            variable.setncatts({f"note{n}": "text" * n for n in range(1, number + 2)})
    assert cells(path, "v9@DIMENSION_LIST").to_pylist() == [["/place"], ["/time"]]
    assert contents(path) == contents(path, reference=True)
