"""What an HDF5 datatype becomes, and whether its bytes can be used as the file holds them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np
from h5py import h5t

from shardmill.storage.conform import type_of
from shardmill.storage.errors import InputError
from shardmill.storage.types import NULL
from shardmill.tasks.sources.hdf5.cells import enum_members, to_column
from shardmill.tasks.sources.hdf5.names import to_text
from shardmill.tasks.sources.hdf5.objects import follow_objects
from shardmill.tasks.sources.hdf5.places import HEAP_ID, Datatype, Inline, Stored, Unexpected

_DEEPEST = 32
_ENDINGS = {h5t.STR_NULLTERM: "nul", h5t.STR_SPACEPAD: "spaces"}


class Conversion(NamedTuple):
    """How to have h5py read a type."""

    dtype: np.dtype[Any]
    memory: Any  # The HDF5 type of `dtype`.


def datatype_of(kind: Any) -> Datatype:
    return _datatype(kind.encode())


def conversion_of(kind: Any) -> Conversion:
    return _conversion(kind.encode())


@functools.lru_cache(maxsize=1024)
def _datatype(encoded: bytes) -> Datatype:
    kind = h5t.decode(encoded)
    try:
        dtype = _conversion(encoded).dtype
        element = type_of(to_column(np.empty(0, dtype), functools.partial(follow_objects, None)))
    except (TypeError, ValueError, InputError) as error:
        return Datatype(NULL, kind.get_size(), problem=f"its type cannot be read ({error})")
    stored = b""
    with contextlib.suppress(Unexpected):
        stored = msgspec.msgpack.encode(_stored(kind))
    return Datatype(element, dtype.itemsize, stored, dtype.hasobject, tuple(_enums(dtype, "")))


@functools.lru_cache(maxsize=1024)
def _conversion(encoded: bytes) -> Conversion:
    kind = h5t.decode(encoded)
    _check_depth(kind, 0)
    try:
        return Conversion(kind.dtype, h5t.py_create(kind.dtype))
    except (TypeError, ValueError):
        # h5py has no dtype for times, for pairs of half floats or for names that are not UTF-8.
        if not _holds_pointers(kind):
            with contextlib.suppress(Unexpected):
                return Conversion(_stored(kind).dtype, kind)
        if kind.get_class() == h5t.INTEGER and kind.get_precision() <= 64:  # Such as 24-bit samples.
            size = next(size for size in (4, 8) if 8 * size >= kind.get_precision())
            wider = np.dtype(f"{'i' if kind.get_sign() else 'u'}{size}")
            return Conversion(wider, h5t.py_create(wider))
        raise


def _parts(kind: Any) -> list[Any]:
    if kind.get_class() == h5t.COMPOUND:
        return [kind.get_member_type(member) for member in range(kind.get_nmembers())]
    return [kind.get_super()] if kind.get_class() in (h5t.ARRAY, h5t.VLEN) else []


def _check_depth(kind: Any, depth: int) -> None:
    if depth > _DEEPEST:
        raise InputError(f"it is nested more than {_DEEPEST} deep")
    for part in _parts(kind):
        _check_depth(part, depth + 1)


def _in_heap(kind: Any) -> bool:
    return kind.get_class() == h5t.VLEN or (kind.get_class() == h5t.STRING and kind.is_variable_str())


def _holds_pointers(kind: Any) -> bool:
    return _in_heap(kind) or any(map(_holds_pointers, _parts(kind)))


def _stored(kind: Any) -> Stored:
    size, parts = kind.get_size(), _parts(kind)
    if _in_heap(kind):
        return Stored(f"V{HEAP_ID.itemsize}", base=_stored(parts[0]) if parts else None, in_heap=True)
    match kind.get_class():
        case h5t.COMPOUND:
            return _compound(kind, parts)
        case h5t.ARRAY:
            return Stored("", base=_stored(parts[0]), shape=kind.get_array_dims())
        case h5t.STRING:
            return Stored(f"S{size}", ending=_ENDINGS.get(kind.get_strpad(), ""))  # type: ignore[arg-type]
        case h5t.ENUM if kind.dtype == np.bool_ and size == 1:
            return Stored("?")
        case h5t.ENUM if kind.dtype != np.bool_:
            return Stored(_stored(kind.get_super()).code, enum=enum_members(kind.dtype))
        case h5t.OPAQUE if not kind.dtype.names and not kind.dtype.hasobject:
            return Stored(kind.dtype.str)
        case h5t.TIME if size in (4, 8):
            # h5py cannot ask a time for its byte order, which is the first flag of the encoded type.
            return Stored(f"{'>' if kind.encode()[3] & 1 else '<'}i{size}")
        case h5t.BITFIELD if size in (1, 2, 4, 8):
            return Stored(kind.dtype.str)
        case h5t.INTEGER if size in (1, 2, 4, 8) and kind.get_precision() == 8 * size:
            return Stored(kind.dtype.str)
        case h5t.FLOAT if size <= 8 and kind.equal(h5t.py_create(kind.dtype)):
            return Stored(kind.dtype.str)
        case number if number == getattr(h5t, "COMPLEX", None):
            part = _stored(kind.get_super())
            return Stored(f"V{size}", fields=(("real", 0, part), ("imag", size // 2, part)))
    raise Unexpected


def _compound(kind: Any, parts: list[Any]) -> Stored:
    """HDF5 reports offsets in memory, where a string takes less room than in the file."""
    members = [_stored(part) for part in parts]
    growth = [member.dtype.itemsize - part.get_size() for member, part in zip(members, parts, strict=True)]
    offsets = [kind.get_member_offset(member) for member in range(len(parts))]
    moved = offsets
    if any(growth):
        moved = [own + sum(g for g, o in zip(growth, offsets, strict=True) if o < own) for own in offsets]
    names = [to_text(kind.get_member_name(member)) for member in range(len(parts))]
    return Stored(f"V{kind.get_size() + sum(growth)}", fields=tuple(zip(names, moved, members, strict=True)))


def _enums(dtype: np.dtype[Any], path: str) -> Iterator[tuple[str, Inline, int]]:
    """A table of names and codes for each enum in a type."""
    dtype = dtype.base
    for name in dtype.names or ():
        yield from _enums(dtype[name], f"{path}.{name}")
    if isinstance(base := h5py.check_vlen_dtype(dtype), np.dtype):
        yield from _enums(base, path)
    if h5py.check_enum_dtype(dtype):
        rows = [(name.encode(), code) for name, code in enum_members(dtype)]
        width = max(len(name) for name, _ in rows)
        fields = (("name", 0, Stored(f"S{width}")), ("code", width, Stored(dtype.str)))
        table = Stored(f"V{width + dtype.itemsize}", fields=fields)
        yield path, Inline(msgspec.msgpack.encode(table), np.array(rows, table.dtype).tobytes()), len(rows)
