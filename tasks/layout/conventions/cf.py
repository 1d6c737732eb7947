"""CF and netCDF-4, wherever their attributes appear: dimensions, and which encoding each variable has."""

import codecs
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import TEXT, List, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.conventions.cf_fills import fills_of
from shardmill.tasks.layout.conventions.cf_times import UNITS, Undecodable, plan_times
from shardmill.tasks.layout.conventions.cf_values import (
    Characters,
    DimensionList,
    Packed,
    Reinterpreted,
    can_recover,
    holds_characters,
)
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.wrappers import Transcoded
from shardmill.tasks.layout.declarations import Clock
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import (
    Decoder,
    Use,
    Variable,
    is_readable,
    is_text,
    join_path,
    last_name_of,
    number_dtype,
    numbers,
    parent_of,
)
from shardmill.tasks.readers.base import BATCH_BYTES

NAME = "CF/netCDF"
_BOOKKEEPING = ("REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict")
_PACKING = ("scale_factor", "add_offset")
_RECODING = (*_PACKING, "_Unsigned")
_HDF4_CALIBRATION = ("calibrated_nt", "scale_factor_err", "add_offset_err")

_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_CLASH_PREFIX = "_nc4_non_coord_"  # For a variable that has a dimension's name but is not its coordinate.
_MAP_AXES = ("lat", "lon", "latitude", "longitude")
_HORIZONTAL = ("latitude", "longitude", "x_coordinate", "y_coordinate")


def apply(inventory: Inventory) -> None:
    file = _File(inventory)
    inventory.dimensions = file.dimensions
    for path in file.placeholders:
        inventory.discard([inventory.datasets[path]], NAME, "a dimension with no values")
        inventory.discard(inventory.under(path), NAME)
    for name in _BOOKKEEPING:
        inventory.discard(inventory.having(name).values(), NAME)
    for attribute in inventory.unclaimed(file.dimension_lists):
        listed = file.dimension_lists[attribute]
        if listed and all(scales and all(isinstance(path, str) for path in scales) for scales in listed):
            inventory.replace(attribute, attribute.but(decoder=DimensionList(listed)))
    named = [path for path in file.scales if inventory.text(path, "NAME") == last_name_of(path)]
    inventory.discard_attributes(["CLASS"], file.scales, NAME)
    inventory.discard_attributes(["NAME"], named, NAME)
    marked = {*file.dimensions, *file.time_units}.union(*map(inventory.having, _RECODING))
    marked.update(file.encodings)
    marked.update(path for path in inventory.datasets if _CLASH_PREFIX in path)
    for variable in inventory.unclaimed(each for path, each in inventory.datasets.items() if path in marked):
        try:
            inventory.replace(variable, file.decode(variable) if is_readable(variable) else variable)
        except Undecodable as reason:
            inventory.keep_stored(variable, NAME, str(reason))
        if axes := file.dimensions.get(variable.path):
            names = tuple(last_name_of(axis) for axis in axes)
            inventory.remark(variable, convention=NAME, axes=names, use=file.use(variable.path))


class _File:
    """The dimensions and encodings that one file declares."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.scales = [
            path
            for path, kind in inventory.texts("CLASS").items()
            if kind == "DIMENSION_SCALE" and path in inventory.datasets
        ]
        self.placeholders = {
            path for path in self.scales if inventory.text(path, "NAME").startswith(_PLACEHOLDER)
        }
        self.dimension_lists: dict[Variable, list[Any]] = {}
        self.dimensions = self._dimensions()
        self.time_units = {
            path: path for path, units in inventory.texts("units").items() if UNITS.fullmatch(units)
        }
        bounded = self._bounded("bounds")
        self._calendars = inventory.texts("calendar")
        self.encodings: dict[str, str] = {}
        self._calibrated: set[str] = set()  # The datasets that are scaled in HDF4's way.
        if inventory.revision > 1:
            bounded |= self._bounded("climatology")
            inherited = {bounds: self._calendars.get(time, "") for bounds, time in bounded.items()}
            self._calendars = inherited | self._calendars
            self.encodings = inventory.texts("_Encoding")
            self._calibrated = self._calibrated.union(*map(inventory.having, _HDF4_CALIBRATION))
        self.time_units = bounded | self.time_units

    def _bounded(self, attribute: str) -> dict[str, str]:
        """The path of the times that each array of bounds belongs to, and takes its units from."""
        return {
            join_path(parent_of(path), bounds): path
            for path in reversed(self.time_units)
            if (bounds := self._inventory.text(path, attribute))
        }

    def _dimensions(self) -> dict[str, list[str]]:
        """The path of the scale of each axis of each dataset, or "" where it has none."""
        inventory = self._inventory
        found = {path: [path] for path in self.scales}
        for path, attribute in inventory.having("DIMENSION_LIST").items():
            if isinstance(attribute.element, List):
                listed = self.dimension_lists[attribute] = inventory.read(attribute)
                found[path] = [str((scales or [""])[0] or "").lstrip("/") for scales in listed]
        for path, attribute in inventory.having("_ARRAY_DIMENSIONS").items():
            found[path] = [join_path(parent_of(path), str(name)) for name in inventory.read(attribute)]
        return {path: axes for path, axes in found.items() if axes and path not in self.placeholders}

    def use(self, path: str) -> Use:
        """Tell from a dataset's first dimension whether it is a coordinate, a series or a map."""
        inventory, axes = self._inventory, self.dimensions[path]
        first = axes[0]
        if first == path:
            return "coordinate"
        axis, name = inventory.text(first, "axis").upper(), last_name_of(first).lower()
        if first in self.time_units or axis == "T" or name == "time":
            return "rows"
        is_horizontal = (
            axis in ("X", "Y")
            or name in _MAP_AXES
            or inventory.text(first, "standard_name").endswith(_HORIZONTAL)
            or inventory.text(first, "units").lower().endswith(("_north", "_east"))
        )
        return "whole" if is_horizontal and len(axes) > 1 else ""

    def decode(self, variable: Variable) -> Variable:
        """Decode a dataset's numbers or text. Raises `Undecodable` if it must stay as stored."""
        if (dtype := number_dtype(variable.element)) is not None:
            variable = self._decode_numbers(variable, dtype)
        elif holds_characters(variable) and self._spells_along_last_axis(variable):
            variable = variable.but(shape=(variable.shape or ())[:-1], decoder=Characters())
            variable = variable.marked(convention=NAME, note="characters joined into text")
        if is_text(variable.element) and (encoding := self.encodings.get(variable.path)):
            variable = _transcoded(variable, encoding)
        if _CLASH_PREFIX in variable.path:
            path = variable.path.replace(_CLASH_PREFIX, "")
            variable = variable.but(path=path, decoder=variable.decoder or Decoder())
            return variable.marked(convention=NAME, note=variable.marks.note or "under its netCDF name")
        return variable

    def _spells_along_last_axis(self, variable: Variable) -> bool:
        axes = self.dimensions.get(variable.path, [])
        if variable.path in self.encodings:
            return True
        if len(axes) < variable.rank:
            return bool(axes)  # A coordinate does not list its other dimensions.
        return axes[-1] not in self._counting_dimensions

    @functools.cached_property
    def _counting_dimensions(self) -> set[str]:
        """The dimensions that have a coordinate, or are used for anything but the characters of text."""
        datasets = self._inventory.datasets
        return {
            axis
            for path, axes in self.dimensions.items()
            # Text with no cells, such as an Argo file's empty history, says nothing about its last axis.
            if path in datasets and not (self._inventory.revision > 1 and _is_empty_text(datasets[path]))
            for axis in (axes[:-1] if holds_characters(datasets[path]) and axes[0] != path else axes)
        }

    def _decode_numbers(self, variable: Variable, dtype: np.dtype[Any]) -> Variable:
        """Decode numbers as times, as packed values or with another sign, as their attributes say."""
        inventory, path = self._inventory, variable.path
        if path not in self.time_units and inventory.attributes(path).keys().isdisjoint(_RECODING):
            return variable
        flags = [str(flag).lower() for flag in inventory.values(path, "_Unsigned")]
        kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, "".join(flags)), dtype.kind)
        meant = np.dtype(f"{kind}{dtype.itemsize}")
        scale, offset = self._factor(path, "scale_factor", 1), self._factor(path, "add_offset", 0)
        if path in self._calibrated:
            offset *= -scale  # HDF4 subtracts the offset, and then scales.
        packed = Packed(meant.name, "float64", scale, offset, fills_of(inventory, path, meant))
        if owner := self.time_units.get(path):
            if meant == np.int64:  # xarray writes NaT as it is, with no fill value to say so.
                packed = replace(packed, fills=(*packed.fills, -(2**63)))
            units = inventory.text(owner, "units")
            calendar = self._calendars.get(owner, "").strip()
            # For the case that the times stay numbers, because of this file or another.
            inventory.declare(variable, clock=Clock(units, calendar, scale, offset), fills=packed.fills)
            times, unit = plan_times(units, calendar, packed, self._batches(variable))
            return _decoded(variable, times, pa.timestamp(unit), "decoded as times", decoding="time")
        factors = list(filter(None, map(inventory.attributes(path).get, _PACKING)))
        if factors and (kind != "f" or (scale, offset) != (1, 0)):
            wide = self._unpacked_dtype(variable, packed, {str(factor.element) for factor in factors})
            packed = replace(packed, unpacked=wide)
            return _decoded(variable, packed, pa.from_numpy_dtype(wide), "unpacked, with NaN for fill values")
        if meant != dtype:
            return _decoded(
                variable, Reinterpreted(), pa.from_numpy_dtype(meant), "with the sign that _Unsigned gives it"
            )
        return variable

    def _factor(self, path: str, name: str, default: float) -> float:
        if name not in self._inventory.attributes(path):
            return default
        match self._inventory.values(path, name):
            case [int() | float() as factor] if math.isfinite(factor) and (factor or not default):
                return float(factor)
        raise Undecodable(f"its {name} is not one usable number")

    def _unpacked_dtype(self, variable: Variable, packed: Packed, factor_types: set[str]) -> str:
        """Choose the type of the scale and offset, as CF says, or a wider one if that would lose values."""
        dtype = np.dtype(packed.stored)
        if dtype.kind == "f":
            return "float64"
        largest = 2.0 ** (8 * dtype.itemsize - (dtype.kind == "i"))
        for wide in ("float32", "float64") if factor_types == {"float32"} else ("float64",):
            if can_recover(wide, packed.scale, packed.offset, largest):
                return wide
        largest = 1.0
        for cells in self._batches(variable):
            stored = numbers(cells).view(dtype)
            present = stored[~np.isin(stored, np.array(packed.fills, dtype))]
            largest = max(largest, np.abs(present.astype(np.float64)).max(initial=0))
        if can_recover("float64", packed.scale, packed.offset, largest):
            return "float64"
        raise Undecodable("no float could recover its stored integers")

    def _batches(self, variable: Variable) -> Iterator[pa.Array]:
        length = (variable.shape or (1,))[0]
        rows = range(0, length, max(1, BATCH_BYTES * length // max(1, variable.nbytes)))
        try:
            yield from Values(self._inventory.tree).stored_cells(variable.stored[0], rows)
        except InputError as error:  # Reading will report it, unless the variable is excluded.
            raise Undecodable(str(error)) from None


def _transcoded(variable: Variable, encoding: str) -> Variable:
    try:
        "".encode(encoding)  # Codecs that are not for text, such as zlib, fail here too.
    except (LookupError, ValueError):
        raise Undecodable(f"its _Encoding, {encoding!r}, is not one that Python knows") from None
    if codecs.lookup(encoding).name in ("utf-8", "ascii"):
        return variable
    return Transcoded.around(variable, encoding).marked(convention=NAME, note="decoded from its _Encoding")


def _is_empty_text(variable: Variable) -> bool:
    return variable.element == TEXT and 0 in (variable.shape or ())


def _decoded(
    variable: Variable, decoder: Decoder, arrow: pa.DataType, note: str, decoding: str = ""
) -> Variable:
    nbytes = math.prod(variable.shape or ()) * arrow.byte_width
    variable = variable.but(element=scalar(arrow), nbytes=nbytes, decoder=decoder)
    return variable.marked(convention=NAME, note=note, decoding=decoding)
