"""MAT-files of version 5 as trees, laid out as version 7.3 stores them so that one convention reads both."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.storage.stores.derived import TemporaryBlob
from shardmill.tasks.formats.arrays.flat import FlatArray
from shardmill.tasks.formats.arrays.mat5_loading import Inexact, load_variables
from shardmill.tasks.formats.arrays.slabs import describe_array, describe_attribute, unreadable
from shardmill.tasks.formats.hdf5.places import Indirect, encode_place
from shardmill.tasks.layout.conventions.matlab import REFERENCES
from shardmill.tasks.layout.variables import join_path
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.tree import Array, Group, Tree

_CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single"}
_CLASSES["bool"] = "logical"
_DEEPEST = 48
_TRANSPOSED = encode_place(Indirect(is_transposed=True))


class Mat5Tree(Tree):
    """A MAT-file, whose variables are loaded one at a time and kept in a temporary file."""

    def __init__(self, blob: Blob, settings: Settings) -> None:
        self._groups: dict[str, list[str]] = {"": []}
        self._loaded: dict[str, NDArray[Any]] = {}  # The arrays of one variable, with MATLAB's axes reversed.
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}  # As in `FlatArray`.
        self._problems: dict[str, str] = {}
        self._attributes: dict[str, dict[str, NDArray[Any]]] = {}
        self._item_numbers = itertools.count()
        with blob:
            self._blob = TemporaryBlob.of_blocks(self._unpack(blob, settings))

    def _unpack(self, blob: Blob, settings: Settings) -> Iterator[bytes]:
        """Add each variable to the tree, and yield its arrays' cells with MATLAB's rows one after another."""
        offset = 0
        for name, value in load_variables(blob, settings):
            self._add(name, value, 0)
            for path, values in self._loaded.items():
                self._places[path] = offset, values.shape, values.dtype
                step = max(1, BATCH_BYTES * len(values.T) // max(1, values.nbytes))
                yield from (values.T[at : at + step].tobytes() for at in range(0, len(values.T), step))
                offset += values.nbytes
            self._loaded.clear()
            value = values = np.empty(0)  # Free them before the next is loaded.

    def _add(self, path: str, value: Any, depth: int) -> None:
        """Add a value from SciPy at a path, with all that is nested in it."""
        if depth > _DEEPEST:
            raise InputError(f"its cells and structs are nested more than the limit of {_DEEPEST} deep")
        if isinstance(value, Inexact):
            self._refuse(path, "SciPy would round its complex values: save the file with -v7.3")
        elif type(value).__name__ == "MatlabOpaque":
            problem = "it is a MATLAB object, such as a table or a string: save it as a plain array"
            self._refuse(join_path(path.rpartition("/")[0], _object_name(path, value)), problem)
        elif hasattr(value, "indptr"):
            self._add_group(path, MATLAB_class=_class_of(value.dtype), MATLAB_sparse=value.shape[0])
            for name, values in {"data": value.data, "ir": value.indices, "jc": value.indptr}.items():
                self._add_array(f"{path}/{name}", values)
        elif value is None or not value.size:
            shape, kind = ((0, 0), "struct") if value is None else (value.shape, _class_of(value.dtype))
            self._add_array(path, np.array(shape, np.uint64), MATLAB_class=kind, MATLAB_empty=1)
        elif value.dtype.names:
            self._add_struct(path, value, depth)
        elif value.dtype == object:
            self._add_array(path, self._references(value, depth), MATLAB_class="cell")
        else:
            kind = _class_of(value.dtype)
            if kind in ("char", "logical"):
                value = value.astype("=U1").view(np.uint32) if kind == "char" else value.view(np.uint8)
            self._add_array(path, value.T, MATLAB_class=kind)

    def _add_struct(self, path: str, value: Any, depth: int) -> None:
        is_function = type(value).__name__ == "MatlabFunction"
        kind = "function_handle" if is_function else getattr(value, "classname", None) or "struct"
        self._add_group(path, MATLAB_class=kind)
        for name in value.dtype.names:
            field = np.asarray(value)[name]
            if field.shape == (1, 1):
                self._add(f"{path}/{name}", field[0, 0], depth + 1)
            else:
                self._add_array(f"{path}/{name}", self._references(field, depth))

    def _references(self, items: NDArray[Any], depth: int) -> NDArray[Any]:
        """Store the items of a cell array apart, and return their paths."""
        if REFERENCES not in self._groups:
            self._add_group(REFERENCES)
        paths = []
        for item in items.T.flat:
            paths.append(f"{REFERENCES}/{next(self._item_numbers)}")
            self._add(paths[-1], item, depth + 1)
        return np.array(paths).reshape(items.shape[::-1])

    def _add_group(self, path: str, **attributes: object) -> None:
        self._add_member(path, attributes)
        self._groups[path] = []

    def _add_array(self, path: str, values: NDArray[Any], **attributes: object) -> None:
        self._add_member(path, attributes)
        self._loaded[path] = values

    def _refuse(self, path: str, problem: str) -> None:
        self._add_member(path, {})
        self._problems[path] = problem

    def _add_member(self, path: str, attributes: dict[str, object]) -> None:
        group, _, name = path.rpartition("/")
        if path not in self._attributes:
            self._groups[group].append(name)
        self._attributes[path] = {key: np.array(value) for key, value in attributes.items()}

    def members(self, group: str) -> list[str]:
        return self._groups[group]

    def node(self, path: str) -> Group | Array:
        if path in self._groups:
            return Group(path)
        if path in self._problems:
            return unreadable(path, self._problems[path])
        _, shape, dtype = self._places[path]
        return describe_array(path, shape, dtype, max(1, shape[0]))

    def attributes(self, path: str) -> list[Array]:
        return [describe_attribute(path, *named) for named in self._attributes.get(path, {}).items()]

    def _flat(self, array: Array) -> FlatArray:
        offset, shape, dtype = self._places[array.path]
        if array.place == _TRANSPOSED:
            return FlatArray(self._blob, offset, shape[::-1], dtype)
        return FlatArray(self._blob, offset, shape, dtype, is_fortran=True)

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        return self._flat(array).slices(start, stop, step)

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        return from_numpy(self._flat(array).read(start, stop, axis).reshape(-1))

    def whole(self, array: Array) -> pa.Array:
        if array.attribute is not None:
            return from_numpy(self._attributes[array.path][array.attribute][None])
        return from_numpy(self._flat(array).whole()[None])

    @classmethod
    def transposed(cls, array: Array) -> Array:
        shape = (array.shape or ())[::-1]
        return replace(array, shape=shape, chunk_rows=max((1, *shape[:1])), place=_TRANSPOSED)

    def close(self) -> None:
        self._blob.close()


def _class_of(dtype: np.dtype[Any]) -> str:
    kinds = {"U": "char", "O": "cell", "V": "struct"}
    return kinds.get(dtype.kind) or _CLASSES.get(dtype.name, dtype.name)


def _object_name(path: str, value: Any) -> str:
    """SciPy calls a variable that is an object "None", and leaves its name in its first field."""
    return bytes(value[0][0]).decode("latin-1") if path == "None" else path.rpartition("/")[2]
