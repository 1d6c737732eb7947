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
from shardmill.tasks.formats.arrays.mat5_loading import Inexact, load_variables
from shardmill.tasks.formats.arrays.slabs import describe, describe_attribute, unreadable
from shardmill.tasks.formats.hdf5.places import Indirect, encode_place
from shardmill.tasks.layout.conventions.matlab import REFERENCES
from shardmill.tasks.layout.variables import join_path
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.tree import Array, Group, Tree

_CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single"}
_CLASSES["bool"] = "logical"
_DEEPEST = 48
_TRANSPOSED = encode_place(Indirect(is_transposed=True))


class Mat5Tree(Tree):
    """Holds the whole file in memory, as SciPy cannot read part of a variable."""

    def __init__(self, blob: Blob, settings: Settings) -> None:
        self._groups: dict[str, list[str]] = {"": []}
        self._arrays: dict[str, NDArray[Any]] = {}  # With MATLAB's axes reversed.
        self._problems: dict[str, str] = {}
        self._attributes: dict[str, dict[str, NDArray[Any]]] = {}
        self._item_numbers = itertools.count()
        with blob:
            for name, value in load_variables(blob, settings):
                self._add(name, value, 0)

    def _add(self, path: str, value: Any, depth: int) -> None:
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
        self._arrays[path] = values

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
        values = self._arrays[path]
        return describe(path, values.shape, values.dtype, max(1, len(values)))

    def attributes(self, path: str) -> list[Array]:
        return [describe_attribute(path, *named) for named in self._attributes.get(path, {}).items()]

    def _values(self, array: Array) -> NDArray[Any]:
        if array.attribute is not None:
            return self._attributes[array.path][array.attribute]
        return self._arrays[array.path].T if array.place == _TRANSPOSED else self._arrays[array.path]

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        values = self._values(array)
        return (from_numpy(values[at : min(at + step, stop)]) for at in range(start, stop, step))

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        return from_numpy(np.moveaxis(self._values(array), axis, 0)[start:stop].reshape(-1))

    def whole(self, array: Array) -> pa.Array:
        return from_numpy(self._values(array)[None])

    @classmethod
    def transposed(cls, array: Array) -> Array:
        shape = (array.shape or ())[::-1]
        return replace(array, shape=shape, chunk_rows=max((1, *shape[:1])), place=_TRANSPOSED)

    def close(self) -> None:
        self._arrays.clear()


def _class_of(dtype: np.dtype[Any]) -> str:
    kinds = {"U": "char", "O": "cell", "V": "struct"}
    return kinds.get(dtype.kind) or _CLASSES.get(dtype.name, dtype.name)


def _object_name(path: str, value: Any) -> str:
    """SciPy calls a variable that is an object "None", and leaves its name in its first field."""
    return bytes(value[0][0]).decode("latin-1") if path == "None" else path.rpartition("/")[2]
