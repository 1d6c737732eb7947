"""How h5py reads each HDF5 datatype."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from shardmill.storage.columns.types import NULL
from shardmill.storage.errors import InputError
from shardmill.tasks.formats.hdf5.cells import is_variable
from shardmill.tasks.formats.hdf5.entries import Datatype
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.library.python_values import follow_objects
from shardmill.tasks.formats.hdf5.limits import DEEPEST_TYPE
from shardmill.tasks.formats.hdf5.names import to_text
from shardmill.tasks.formats.hdf5.parser.datatypes import describe_dtype, plain_datatype
from shardmill.tasks.formats.hdf5.parser.type_parser import parse_datatype
from shardmill.tasks.readers.tree import StoredClasses


class Conversion(NamedTuple):
    dtype: np.dtype[Any]
    memory: Any  # The HDF5 type of `dtype`.


class _Kind:
    """An open type, compared by its encoding. `h5t.decode` would not give a reference type back."""

    def __init__(self, kind: Any) -> None:
        # A copy, since a named type would keep its file open.
        self.id, self.message = kind.copy(), kind.encode()[2:]

    def __hash__(self) -> int:
        return hash(self.message)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self.message == other.message


def datatype_of(kind: Any) -> Datatype:
    """Describe one of h5py's open types."""
    try:
        return plain_datatype(kind.encode()[2:])
    except Unexpected:
        return _converted_datatype(_Kind(kind))


def conversion_of(kind: Any) -> Conversion:
    return _conversion(_Kind(kind))


@functools.lru_cache(maxsize=256)
def _converted_datatype(kind: _Kind) -> Datatype:
    try:
        return describe_dtype(_conversion(kind).dtype, functools.partial(follow_objects, None))
    except (TypeError, ValueError, InputError) as error:
        return Datatype(NULL, kind.id.get_size(), problem=f"its type cannot be read ({error})")


@functools.lru_cache(maxsize=256)
def _conversion(kind: _Kind) -> Conversion:
    _check_readable(kind.id, 1, is_in_list=False)
    with contextlib.suppress(TypeError, ValueError):
        return Conversion(kind.id.dtype, _memory_type(kind.id, kind.id.dtype))
    # h5py has no dtype for times, for pairs of half floats or for names that are not UTF-8.
    with contextlib.suppress(Unexpected):
        if not is_variable(dtype := parse_datatype(kind.message)[1]):
            return Conversion(dtype, kind.id)
    dtype = _widened(kind.id)
    return Conversion(dtype, _memory_type(kind.id, dtype))


def _memory_type(kind: Any, dtype: np.dtype[Any]) -> Any:
    """Make the type to read into, as h5py would, but leave bitfields and opaque values as they are."""
    if kind.get_class() in (h5t.BITFIELD, h5t.OPAQUE):
        return kind
    if kind.get_class() in (h5t.INTEGER, h5t.FLOAT) and dtype.kind == "V":
        (memory := kind.copy()).set_order(h5t.ORDER_LE)
        return memory
    if kind.get_class() == h5t.ARRAY and dtype.subdtype:
        return h5t.array_create(_memory_type(kind.get_super(), dtype.subdtype[0]), dtype.subdtype[1])
    if kind.get_class() == h5t.COMPOUND and dtype.fields:
        memory = h5t.create(h5t.COMPOUND, dtype.itemsize)
        for member, (part, (field, offset, *_)) in enumerate(
            zip(_parts(kind), dtype.fields.values(), strict=True)
        ):
            memory.insert(kind.get_member_name(member), offset, _memory_type(part, field))
        return memory
    return h5t.py_create(dtype)


def fields_read_as_integers(kind: Any, names: tuple[str, ...] = ()) -> StoredClasses:
    """Find the bitfields and times in a type, by their field names, since their columns do not show them."""
    if kind.get_class() == h5t.ARRAY:
        return fields_read_as_integers(kind.get_super(), names)
    if kind.get_class() == h5t.COMPOUND:
        found: StoredClasses = {}
        for member, part in enumerate(_parts(kind)):
            found |= fields_read_as_integers(part, (*names, to_text(kind.get_member_name(member))))
        return found
    if kind.get_class() == h5t.BITFIELD:
        return {names: "bitfield"}
    return {names: "time"} if kind.get_class() == h5t.TIME else {}


def _widened(kind: Any) -> np.dtype[Any]:
    """Choose a dtype for numbers that h5py has none for.

    Integers of odd sizes, such as 24-bit samples, get the next size. Numbers too wide for NumPy stay bytes.
    """
    match kind.get_class():
        case h5t.INTEGER if kind.get_size() not in (1, 2, 4, 8) and kind.get_precision() <= 64:
            return np.dtype(f"{'i' if kind.get_sign() else 'u'}{4 if kind.get_precision() <= 32 else 8}")
        case h5t.INTEGER | h5t.FLOAT:
            with contextlib.suppress(TypeError, ValueError):
                return kind.dtype
            return np.dtype(f"V{kind.get_size()}")
        case h5t.COMPOUND:
            names = [kind.get_member_name(member).decode() for member in range(kind.get_nmembers())]
            return np.dtype(list(zip(names, map(_widened, _parts(kind)), strict=True)))
        case h5t.ARRAY:
            return np.dtype((_widened(kind.get_super()), kind.get_array_dims()))
    return kind.dtype


def _parts(kind: Any) -> list[Any]:
    if kind.get_class() == h5t.COMPOUND:
        return [kind.get_member_type(member) for member in range(kind.get_nmembers())]
    return [kind.get_super()] if kind.get_class() in (h5t.ARRAY, h5t.VLEN) else []


def _check_readable(kind: Any, depth: int, *, is_in_list: bool) -> None:
    if depth > DEEPEST_TYPE:
        raise InputError(f"it is nested more than {DEEPEST_TYPE} deep")
    if is_in_list and kind == h5t.STD_REF_DSETREG:
        raise InputError("h5py may crash on a variable-length list of region references")
    if kind.get_class() == h5t.FLOAT and kind.get_order() == h5t.ORDER_VAX:
        raise InputError("it is a VAX float")
    for part in _parts(kind):
        _check_readable(part, depth + 1, is_in_list=is_in_list or kind.get_class() == h5t.VLEN)
