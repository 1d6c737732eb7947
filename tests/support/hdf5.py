"""Read HDF5 files in every way that the tree offers, and compare the results with NumPy's own values."""

import contextlib
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa

from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.hdf5.library import describing
from shardmill.tasks.formats.hdf5.tree import Hdf5Tree
from shardmill.tasks.readers.tree import Array, Group, flatten


def open_tree(path, **keywords):
    file = InputFile(str(path.parent), path.name, 0, "")
    with contextlib.ExitStack() as on_failure:
        tree = Hdf5Tree(file, on_failure.enter_context(file.open()), **keywords)
        on_failure.pop_all()
    return tree


def walk(tree, path=""):
    """Every dataset, attribute and unfollowed link."""
    node = tree.node(path)
    if isinstance(node, Group | Array):
        yield from tree.attributes(path)
    if not isinstance(node, Group):
        yield node
        return
    for name in tree.members(path):
        yield from walk(tree, f"{path}/{name}" if path else name)


def find(tree, name):
    path, _, attribute = name.partition("@")
    if not attribute:
        return tree.node(path)
    return next(array for array in tree.attributes(path) if array.attribute == attribute)


@contextlib.contextmanager
def without_h5py():
    """Fail the test if a tree opens its file through the library."""
    with mock.patch.object(
        describing, "Library", side_effect=AssertionError("the fast path gave way to h5py")
    ):
        yield


def cells(path, name, *, direct=False):
    """An array's cells, which both paths must agree on. With `direct`, h5py may not read them."""
    with open_tree(path) as tree:
        array = find(tree, name)
    with open_tree(path) as tree, without_h5py() if direct else contextlib.nullcontext():
        fast = tree.cells([array])
        assert same(flatten(tree.whole(array), array.element, array.shape), fast)
    with open_tree(path, reference=True) as tree:
        assert find(tree, name).element == array.element
        assert same(tree.cells([find(tree, name)]), fast)
    return fast


def same(left, right):
    """Equal, even where both hold NaN."""
    return left.type == right.type and (
        left.equals(right) or repr(left.to_pylist()) == repr(right.to_pylist())
    )


def assert_holds(column, values):
    """`column` holds exactly `values`, in C order, however it is divided into rows."""
    column.validate(full=True)
    while isinstance(column.type, pa.FixedShapeTensorType | pa.FixedSizeListType):
        column = column.storage if isinstance(column, pa.ExtensionArray) else column.flatten()
    dtype = values.dtype
    if dtype.kind == "c":
        assert_holds(column.field("real"), values.real)
        assert_holds(column.field("imag"), values.imag)
    elif dtype.names:
        assert column.type.num_fields == len(dtype.names)
        for place, name in enumerate(dtype.names):
            assert_holds(column.field(place), values[name])
    elif not values.size:
        assert not any(map(_has_values, column.to_pylist()))
    else:
        assert len(column) == values.size
        _assert_cells(column, values.reshape(-1))


def _has_values(row):
    return row["data"] if isinstance(row, dict) else row


def _assert_cells(column, values):
    dtype = values.dtype
    if members := h5py.check_enum_dtype(dtype):
        names = {code: name for name, code in members.items()}
        assert column.to_pylist() == [names.get(code, f"<{code}>") for code in values.tolist()]
    elif h5py.check_string_dtype(dtype) or dtype.kind == "V":
        encoded = [v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in values.tolist()]
        assert column.cast(pa.large_binary()).to_pylist() == encoded
    elif (base := h5py.check_vlen_dtype(dtype)) is not None:
        assert column.value_lengths().to_pylist() == [len(row) for row in values]
        rows = [row for row in values if len(row)]
        if rows:
            assert_holds(column.flatten(), np.concatenate(rows, dtype=base))
    elif dtype.kind == "f" and dtype.itemsize > 8:
        exact = [np.longdouble(text) for text in column.field("exact").to_pylist()]
        np.testing.assert_array_equal(exact, values)
    else:
        held, native = column.to_numpy(zero_copy_only=False), values.astype(dtype.newbyteorder("="))
        assert (held.dtype, held.tobytes()) == (native.dtype, native.tobytes())
