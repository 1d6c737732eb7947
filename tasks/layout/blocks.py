"""Pack items into blocks, which store each distinct structure once.

Thousands of items share a few forms, and planning reads only those. Where each variable's bytes lie is packed
apart, and is unpacked only to read them.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import Type, array_of, nullable
from shardmill.tasks.layout.selection import Selected, Selection
from shardmill.tasks.layout.variables import (
    Marks,
    Variable,
    join_path,
    load_decoder,
    name_of,
    path_within,
    save_decoder,
)
from shardmill.tasks.readers.tree import Array

EMPTY_SLOT, SINGLE_SLOT = 0, 1  # These always stand for the lengths 0 and 1.
_COMPRESS_FROM_BYTES = 16 << 10


class Member(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One variable of a form."""

    path: str  # Within the item.
    attribute: str | None
    slots: tuple[int, ...] | None  # Where in the item's `sizes` the length of each axis is.
    element: Type
    marks: Marks
    selected: Selected
    problem: str

    @property
    def name(self) -> str:
        return name_of(self.path, self.attribute)

    @property
    def is_kept(self) -> bool:
        return not self.selected.excluded and self.marks.use not in ("bookkeeping", "link")

    @property
    def is_filled_array(self) -> bool:
        """Whether it is a dataset that is kept, and has an axis and some values."""
        return self.is_kept and self.attribute is None and EMPTY_SLOT not in (self.slots or (EMPTY_SLOT,))

    def type(self, sizes: Sequence[int | None], skipped_axes: int = 0) -> Type:
        """Return the type of its values without the leading axes. None in `sizes` is a length that varies."""
        shape = [sizes[slot] for slot in (self.slots or ())[skipped_axes:]]
        kind = array_of(self.element, tuple(size or 0 for size in shape))
        return kind if self.slots is not None else nullable(kind)


Form: TypeAlias = tuple[Member, ...]


class Item(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One item of a block. `form` is an index into the block's forms."""

    path: str
    form: int
    sizes: tuple[int, ...]  # The distinct lengths of its axes.
    nbytes: int  # Of what is kept and can be read.


class ItemBlock(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Consecutive items of one file."""

    forms: list[bytes]
    items: list[Item]
    weights: list[list[int]]  # For each form, the bytes of each member in all these items.
    places: bytes  # What only reading needs.
    inflated: int = 0  # The size of `places` before compression, if it is compressed.


class _Place(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Where one variable's values are, and how to decode them."""

    nbytes: int = 0
    chunk_rows: int = 0  # Zero unless the variable is its own stored array.
    place: bytes = b""
    stored: tuple[int, ...] = ()  # Among its item's shared arrays.
    decoder: bytes = b""


class UnpackedItem(NamedTuple):
    """An item, unpacked. Its variables have their whole paths, in the order of its form."""

    path: str
    variables: list[Variable]


_FORM = msgspec.msgpack.Decoder(Form)
_PLACES = msgspec.msgpack.Decoder(list[tuple[list[_Place], list[Array]]])
encode = msgspec.msgpack.Encoder(order="deterministic").encode


@functools.lru_cache(maxsize=4096)
def decode_form(form: bytes) -> Form:
    return _FORM.decode(form)


def source_name(file: str, item: str) -> str:
    return f"{file}::{item}" if item else file


def common_sizes(sizes: Iterable[tuple[int, ...]]) -> tuple[int | None, ...]:
    """Return each length that is the same in all these items of one form, and None for the others."""
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*sizes, strict=True))


def pack_items(items: Sequence[UnpackedItem], selection: Selection) -> ItemBlock:
    """Pack items into one block, noting what the user's globs select."""
    forms: dict[bytes, int] = {}
    weights: list[list[int]] = []
    packed, places = [], []
    for path, variables in items:
        slots, members, own, nbytes = {0: EMPTY_SLOT, 1: SINGLE_SLOT}, [], [], 0
        for variable in variables:
            members.append(member := _member(variable, path_within(path, variable.path), slots, selection))
            own.append(weight := variable.nbytes if member.is_kept else 0)
            nbytes += 0 if member.problem else weight
        number = forms.setdefault(encode(members), len(forms))
        if number == len(weights):
            weights.append(own)
        else:
            weights[number] = list(map(operator.add, weights[number], own))
        packed.append(Item(path, number, tuple(slots), nbytes))
        places.append(_places(variables))
    data, inflated = encode(places), 0
    if len(items) > 1 and len(data) > _COMPRESS_FROM_BYTES:
        data, inflated = pa.Codec("zstd", 1).compress(data, asbytes=True), len(data)
    return ItemBlock(list(forms), packed, weights, data, inflated)


def _member(variable: Variable, path: str, slots: dict[int, int], selection: Selection) -> Member:
    """Describe a variable without its lengths, adding any new ones to `slots`."""
    axes = variable.shape and tuple([slots.setdefault(size, len(slots)) for size in variable.shape])
    problem = ""
    for array in variable.stored:
        problem = problem or array.problem
    selected = selection.of(variable, path)
    return Member(path, variable.attribute, axes, variable.element, variable.marks, selected, problem)


def _places(variables: list[Variable]) -> tuple[list[_Place], list[Array]]:
    """Record where an item's variables lie. An array that several are decoded from is listed once."""
    shared: dict[Array, int] = {}
    places = []
    for variable in variables:
        if variable.decoder is None and variable.stored:
            places.append(_Place(variable.nbytes, variable.stored[0].chunk_rows, variable.stored[0].place))
        else:
            stored = tuple(shared.setdefault(array, len(shared)) for array in variable.stored)
            places.append(_Place(variable.nbytes, 0, b"", stored, save_decoder(variable.decoder)))
    return places, list(shared)


def unpack_items(block: ItemBlock) -> list[UnpackedItem]:
    """Rebuild the items of a block, with all that reading them needs."""
    data = block.places
    if block.inflated:
        data = pa.Codec("zstd").decompress(data, block.inflated, asbytes=True)
    forms = [decode_form(form) for form in block.forms]
    return [
        UnpackedItem(
            item.path, [_variable(item, *each, shared) for each in zip(forms[item.form], places, strict=True)]
        )
        for item, (places, shared) in zip(block.items, _PLACES.decode(data), strict=True)
    ]


def _variable(item: Item, member: Member, place: _Place, shared: list[Array]) -> Variable:
    path, sizes = join_path(item.path, member.path), item.sizes
    shape = member.slots and tuple([sizes[slot] for slot in member.slots])
    described = path, member.attribute, shape, member.element, place.nbytes
    if place.chunk_rows:
        stored: tuple[Array, ...] = (Array(*described, place.chunk_rows, place.place, member.problem),)
    else:
        stored = tuple([shared[number] for number in place.stored])
    return Variable(*described, stored, load_decoder(place.decoder), member.marks)
