"""What the parser and the library each tell of a file's objects."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from shardmill.storage.columns.types import Type
from shardmill.tasks.formats.hdf5.places import Indirect, Place


class Datatype(NamedTuple):
    """What the cells of a dataset or attribute become, or the `problem` that keeps them from being read."""

    element: Type
    size: int  # Of one cell, not counting what it points to.
    stored: bytes = b""  # An encoded `StoredType`; empty if HDF5 must convert the bytes.
    is_variable: bool = False
    enums: tuple[tuple[str, ObjectEntry], ...] = ()  # A named table of codes for each enum in it.
    problem: str = ""


class ObjectEntry(NamedTuple):
    """What the file's metadata says about a dataset or an attribute."""

    shape: tuple[int, ...] | None
    datatype: Datatype
    place: Place = Indirect()
    problem: str = ""


class GroupListing(NamedTuple):
    identity: Hashable  # The same at each place where the group is linked.
    names: list[str]


class Attributes(NamedTuple):
    entries: dict[bytes, ObjectEntry]
    enums: tuple[tuple[str, ObjectEntry], ...]  # Of the object's own type, if it is a dataset.
