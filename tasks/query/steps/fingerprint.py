"""Tell whether a function has been edited: its code, and the user's own code and data that it names.

The code that is loaded counts, not the text of its file, which may have changed since.
"""

import argparse
import contextlib
import datetime
import dis
import enum
import functools
import importlib.util
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.dtype, np.generic, re.Pattern)
_SHOWN = (*_PLAIN, os.PathLike, numbers.Number, datetime.date, datetime.timedelta)  # By their `repr`.
_CONTAINERS = (dict, list, set)
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))

_state: dict[int, Any] = {}  # Containers that a batch function has filled: caches and logs, not settings.


def _is_library(file: str | None) -> bool:
    return (
        not file or file in ("built-in", "frozen") or file.startswith(_LIBRARIES) or "site-packages" in file
    )


class Fingerprinter:
    """Hashes one function, and remembers which of the containers that it names are its state."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._home = getattr(function, "__module__", None)
        self._empty: list[Any] = []  # The containers that were empty at the last digest.

    @contextlib.contextmanager
    def noting_state(self) -> Iterator[None]:
        """Note the empty containers that the function fills in the block: they are state, not code."""
        empty = [item for item in self._empty if not item]
        try:
            yield
        finally:
            _state.update({id(item): item for item in empty if item})

    def digest(self) -> str:
        digest, items = xxhash.xxh3_64(), list(self._walk())
        self._empty = [item for item in items if isinstance(item, _CONTAINERS) and not item]
        for item in items:
            if isinstance(item, np.ndarray) and not item.dtype.hasobject:
                digest.update(f"{item.dtype}{item.shape}".encode() + item.tobytes())
            else:
                label = repr(item) if isinstance(item, _SHOWN) else type(item).__name__
                digest.update(label.encode(errors="backslashreplace") + b"\0")
        return digest.hexdigest()

    def _walk(self) -> Iterator[Any]:
        seen: dict[int, Any] = {}  # Holding each item keeps its id from being used again.
        waiting = [self._function]
        while waiting:
            yield (item := waiting.pop())
            # Equal constants may be one object or several, so only what can form a cycle is walked once.
            is_new = isinstance(item, tuple | frozenset) or id(item) not in seen
            if is_new and not isinstance(item, _PLAIN) and id(item) not in _state:
                seen[id(item)] = item
                waiting.extend(self._parts(item))

    def _is_own(self, module: str | None) -> bool:
        is_library = _is_library(getattr(sys.modules.get(module or ""), "__file__", None))
        return module == self._home or not (is_library or (module or "").startswith("shardmill"))

    def _parts(self, item: Any) -> list[Any]:
        """List what an item holds or refers to that could change the function's results."""
        if isinstance(item, dict):
            return [*item.items()]
        if isinstance(item, list | tuple):
            return [len(item), *item] if item else []
        if isinstance(item, set | frozenset):
            return sorted(repr(member) for member in item if isinstance(member, (*_PLAIN, tuple, enum.Enum)))
        if isinstance(item, np.ndarray):
            return item.tolist() if item.dtype.hasobject and item.ndim else []
        if isinstance(item, argparse.Namespace | types.SimpleNamespace):
            return [vars(item)]
        if isinstance(item, types.CodeType):
            return [item.co_code, item.co_consts, item.co_names, item.co_varnames]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, types.MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, property):
            return [item.fget]
        if isinstance(item, types.ModuleType):
            return []
        wrapped = [item.__wrapped__] if "__wrapped__" in getattr(item, "__dict__", ()) else []
        if isinstance(item, staticmethod | classmethod):
            return [item.__func__]
        if not self._is_own(getattr(item, "__module__", None)):
            return [*wrapped, getattr(item, "__name__", None), *_numbers_in(item)]
        if isinstance(item, types.FunctionType):
            return [item.__code__, item.__defaults__, item.__kwdefaults__, *self._named_by(item)]
        if isinstance(item, type):
            members = [pair for pair in vars(item).items() if callable(pair[1]) or pair[0][0] != "_"]
            return [*item.__bases__, *members]
        return wrapped or [type(item), getattr(item, "__dict__", None)]

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        """Find the globals and closure variables that a function reads and never assigns."""
        codes = [function.__code__]
        for code in codes:
            codes.extend(const for const in code.co_consts if isinstance(const, types.CodeType))
        instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
        assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        loaded = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
        found = {name: function.__globals__.get(name) for name in loaded}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found[name] = None if cell == types.CellType() else cell.cell_contents
        attributes = dict.fromkeys(name for code in codes for name in code.co_names)
        values = [value for name, value in found.items() if name not in assigned]
        values += _own_imports(instructions, function.__globals__.get("__package__"))
        for value in values:
            yield value
            if isinstance(value, types.ModuleType) and self._is_own(value.__name__):
                members = [vars(value)[name] for name in attributes if name in vars(value)]
                values.extend([member for member in members if not any(member is other for other in values)])


def _numbers_in(item: Any) -> list[Any]:
    """Find the values in a library's object, such as a tensor, a network or a fitted estimator."""
    kind = type(item)
    if hasattr(kind, "state_dict"):
        return [item.state_dict()]
    if hasattr(kind, "get_params"):
        return [vars(item)]
    with contextlib.suppress(TypeError, RuntimeError):  # Such as for a tensor that has no values.
        if hasattr(kind, "to_dense") and hasattr(kind, "detach"):
            dense = item.to_dense()
            return [(dense.float() if "bfloat" in str(dense.dtype) else dense).numpy(force=True)]
        if hasattr(kind, "__array__") and not hasattr(kind, "chunks"):  # Chunked arrays are files.
            return [np.asarray(item), *map(list, getattr(item, "axes", ()))]
    return []


def _own_imports(instructions: list[dis.Instruction], package: str | None) -> Iterator[types.ModuleType]:
    """Find the user's modules that the code imports as it runs."""
    plain = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    for level, each in zip(plain, plain[2:], strict=False):
        if each.opname == "IMPORT_NAME":
            name = importlib.util.resolve_name("." * level.argval + each.argval, package)
            top = name.partition(".")[0]
            spec = (
                getattr(sys.modules[top], "__spec__", None)
                if top in sys.modules
                else importlib.util.find_spec(top)
            )
            if spec and not _is_library(spec.origin) and top != "shardmill":
                with contextlib.suppress(ImportError):  # The function may never reach this import.
                    yield importlib.import_module(name)
