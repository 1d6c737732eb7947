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
from shardmill.tasks.formats.arrays.mat5_loading import Inexact, Mat5File
from shardmill.tasks.formats.arrays.slabs import describe_array, describe_attribute, unreadable
from shardmill.tasks.formats.arrays.spill import KeptArrays
from shardmill.tasks.formats.hdf5.places import Indirect, encode_place
from shardmill.tasks.layout.conventions.matlab import REFERENCES
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.tree import Array, Group, Tree

_CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single"}
_CLASSES["bool"] = "logical"
_DEEPEST = 48
_TRANSPOSED = encode_place(Indirect(is_transposed=True))


class Mat5Tree(Tree):
    """A MAT-file. SciPy cannot read part of a variable, so each is loaded whole, one after another."""

    def __init__(self, blob: Blob, settings: Settings) -> None:
        self._file = Mat5File(blob, settings)
        self._groups: dict[str, dict[str, None]] = {"": {}}
        self._nodes: dict[str, Array] = {}
        self._attributes: dict[str, dict[str, NDArray[Any]]] = {}
        self._arrays = KeptArrays()
        self._is_listed = False

    def _load(self, name: str, *, may_spill: bool) -> None:
        """Load one variable, describe its nodes, and keep its arrays."""
        nodes = _Nodes(name, self._file.load(name))
        for path, attributes in nodes.attributes.items():
            group, _, member = path.rpartition("/")
            self._groups[group][member] = None
            self._attributes[path] = {key: np.array(value) for key, value in attributes.items()}
            if path in nodes.problems:
                self._nodes[path] = unreadable(path, nodes.problems[path])
            elif (values := nodes.arrays.get(path)) is not None:
                self._nodes[path] = describe_array(path, values.shape, values.dtype, max(1, len(values)))
                self._arrays.add(path, values, may_spill=may_spill)
            else:
                self._groups.setdefault(path, {})

    def _list(self) -> None:
        """Describe every variable. Values that do not fit in memory are loaded again if they are read."""
        if not self._is_listed:
            for name in self._file.variables:
                self._load(name, may_spill=False)
            self._is_listed = True

    def members(self, group: str) -> list[str]:
        self._list()
        return list(self._groups[group])

    def node(self, path: str) -> Group | Array:
        self._list()
        return Group(path) if path in self._groups else self._nodes[path]

    def attributes(self, path: str) -> list[Array]:
        self._list()
        return [describe_attribute(path, *named) for named in self._attributes.get(path, {}).items()]

    def _read(self, array: Array, start: int, stop: int, axis: int = 0) -> NDArray[Any]:
        if array.path not in self._arrays:
            self._load(_variable_of(array.path), may_spill=True)
        return self._arrays.read(array.path, start, stop, axis, is_reversed=array.place == _TRANSPOSED)

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        return (from_numpy(self._read(array, at, min(at + step, stop))) for at in range(start, stop, step))

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        return from_numpy(self._read(array, start, stop, axis).reshape(-1))

    def whole(self, array: Array) -> pa.Array:
        if array.attribute is None:
            return from_numpy(self._read(array, 0, (array.shape or (1,))[0])[None])
        if array.path not in self._attributes:
            self._load(_variable_of(array.path), may_spill=True)
        return from_numpy(self._attributes[array.path][array.attribute][None])

    @classmethod
    def transposed(cls, array: Array) -> Array:
        shape = (array.shape or ())[::-1]
        return replace(array, shape=shape, chunk_rows=max((1, *shape[:1])), place=_TRANSPOSED)

    def close(self) -> None:
        self._arrays.close()
        self._file.close()


def _variable_of(path: str) -> str:
    """Name the variable that holds a path. The items of its cells are `#refs#/NAME-NUMBER`."""
    top, *below = path.split("/")
    return below[0].rpartition("-")[0] if top == REFERENCES else top


class _Nodes:
    """The groups and datasets in which version 7.3 would store one variable, by their paths."""

    def __init__(self, name: str, value: Any) -> None:
        self.attributes: dict[str, dict[str, object]] = {}  # Of every node. A group precedes its members.
        self.arrays: dict[str, NDArray[Any]] = {}  # With MATLAB's axes reversed.
        self.problems: dict[str, str] = {}
        self._item_paths = (f"{REFERENCES}/{name}-{number}" for number in itertools.count())
        self._add(name, value, 0)

    def _add(self, path: str, value: Any, depth: int) -> None:
        """Add a value from SciPy at a path, with all that is nested in it."""
        if depth > _DEEPEST:
            raise InputError(f"its cells and structs are nested more than the limit of {_DEEPEST} deep")
        if isinstance(value, Inexact):
            self._refuse(path, "SciPy would round its complex values: save the file with -v7.3")
        elif type(value).__name__ == "MatlabOpaque":
            self._refuse(path, "it is a MATLAB object, such as a table or a string: save it as a plain array")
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
        self._add_group(REFERENCES)
        paths = []
        for item in items.T.flat:
            paths.append(next(self._item_paths))
            self._add(paths[-1], item, depth + 1)
        return np.array(paths).reshape(items.shape[::-1])

    def _add_group(self, path: str, **attributes: object) -> None:
        self.attributes[path] = attributes

    def _add_array(self, path: str, values: NDArray[Any], **attributes: object) -> None:
        self.attributes[path], self.arrays[path] = attributes, values

    def _refuse(self, path: str, problem: str) -> None:
        self.attributes[path], self.problems[path] = {}, problem


def _class_of(dtype: np.dtype[Any]) -> str:
    kinds = {"U": "char", "O": "cell", "V": "struct"}
    return kinds.get(dtype.kind) or _CLASSES.get(dtype.name, dtype.name)
