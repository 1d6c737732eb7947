"""Bring one file's variables to the dataset's standard, or refuse the file."""

from fractions import Fraction

import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import NULL, TEXT, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.alignment.clocks import conversion
from shardmill.tasks.layout.alignment.decoders import Aligned, MissingWord, Restated, standard_labels
from shardmill.tasks.layout.alignment.units import same_units
from shardmill.tasks.layout.blocks import ItemBlock, UnpackedItem, decode_form, pack_items, unpack_items
from shardmill.tasks.layout.conventions.ragged import RaggedRows
from shardmill.tasks.layout.conventions.wrappers import Recoded
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.declarations import (
    Declarations,
    Declared,
    Labels,
    Standard,
    StandardAxis,
    StandardClock,
    local_name,
)
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.survey import Survey
from shardmill.tasks.layout.variables import (
    Variable,
    is_integer,
    is_readable,
    name_of,
    number_dtype,
    path_within,
)

_REMEDY = "convert all the files together, with --mode overwrite"


class Conformer:
    """Compares one file's declarations with the standard. Most files need nothing changed."""

    def __init__(self, decision: Decision, declarations: Declarations, options: ReadOptions) -> None:
        """Raises `InputError` if the file cannot be made to fit."""
        self._decision, self._declared = decision, declarations.variables
        standard = decision.standard
        axes = {axis.name: axis for axis in standard.axes}
        self._axes = {
            path: (axis, labels)
            for path, labels in declarations.axes.items()
            if (axis := axes.get(local_name(decision.items, path))) and _must_move(labels, axis)
        }
        self._clocks: dict[str, tuple[StandardClock, Fraction, Fraction]] = {}
        self._nulled: set[str] = set()  # Integers whose fill values are not their column's.
        units, fills = dict(standard.units), dict(standard.fills)
        clocks = {clock.name: clock for clock in standard.clocks}
        for path, declared in self._declared.items():
            name = local_name(decision.items, path)
            if name in units and (found := declared.any_units) and not same_units(found, units[name]):
                raise _other_units(name, found, units[name])
            if declared.units and name in clocks and options.align != "none":
                raise _other_units(name, declared.units, clocks[name].units)
            if declared.clock and (clock := clocks.get(name)):
                own = declared.clock
                if change := conversion(own.units, own.calendar, clock.units, clock.calendar):
                    self._clocks[path] = clock, *change
                elif options.align != "none":
                    ours, theirs = (f"{each.units} ({each.calendar or 'standard'})" for each in (own, clock))
                    raise _other_units(name, ours, theirs)
            elif declared.fills and (
                name in standard.floats or (name in fills and declared.fills != (fills[name],))
            ):
                self._nulled.add(path)

    def conform(self, survey: Survey, selection: Selection) -> Survey:
        """Return the file's survey with its variables as the standard has them."""
        is_changed = bool(self._axes or self._clocks or self._nulled)
        if not (is_changed or self._decision.standard.numeric):
            return survey

        def conformed(block: ItemBlock) -> ItemBlock:
            if not (is_changed or self._has_words(block)):
                return block
            items = [
                UnpackedItem(item.path, [self._conform(each, item.path) for each in item.variables])
                for item in unpack_items(block)
            ]
            return pack_items(items, selection)

        return replace(survey, outside=conformed(survey.outside), blocks=list(map(conformed, survey.blocks)))

    def _has_words(self, block: ItemBlock) -> bool:
        numeric = self._decision.standard.numeric
        members = (member for form in block.forms for member in decode_form(form))
        return bool(numeric) and any(each.element == TEXT and each.name in numeric for each in members)

    def _conform(self, variable: Variable, item: str) -> Variable:
        """Add the decoders that one variable of an item needs to meet the standard."""
        if not is_readable(variable):
            return variable
        if variable.attribute == "units" and variable.path in self._clocks:
            clock, *change = self._clocks[variable.path]
            return variable if change == [1, 0] else variable.but(decoder=Restated([clock.units]))
        name = name_of(path_within(item, variable.path), variable.attribute)
        if variable.element == TEXT and name in self._decision.standard.numeric:
            return variable.but(element=NULL, decoder=MissingWord())
        if not (declared := self._declared.get(variable.name)):
            return variable
        if isinstance(variable.decoder, RaggedRows):
            return variable.decoder.with_flat(variable, lambda flat: self._conform(flat, item))
        if variable.name in self._clocks and number_dtype(variable.element) is not None:
            variable = _recounted(variable, declared, *self._clocks[variable.name])
        elif variable.name in self._nulled and is_integer(variable.element):
            variable = _without_fills(variable, name, declared, self._decision.standard)
        return self._aligned(variable, declared)

    def _aligned(self, variable: Variable, declared: Declared) -> Variable:
        """Give a variable the standard's labels, along each axis where the file has others."""
        moving = {name: self._axes[path] for name, path in declared.axes.items() if path in self._axes}
        if not moving:
            return variable
        lengths = {name: _length(labels, axis) for name, (axis, labels) in moving.items()}
        if declared.shape_of:
            sizes: list[str | int | float] = [lengths.get(name, size) for name, size in declared.shape_of]
            return variable.but(decoder=Restated(sizes))
        for axis, labels in moving.values():
            if labels.variable == variable.name and axis.others == "outer":
                return _with_standard_labels(variable, axis)
        own, names = variable.shape or (), variable.marks.axes
        axes = [
            (at, moving[name][0].name, moving[name][1]) for at, name in enumerate(names) if name in moving
        ]
        if unplaced := moving.keys() - set(names):
            raise InputError(
                f"{moving[min(unplaced)][1].variable!r} differs from other files', and could label more than "
                f"one axis of {variable.name!r}: convert this file apart, or use --align none"
            )
        for number, _, labels in axes:
            if own[number : number + 1] not in ((), (labels.count,)):
                raise InputError(
                    f"{variable.name!r} is not as long as its labels, {labels.variable!r}, so it cannot be "
                    "aligned: --exclude it, or use --align none"
                )
        changes = {number: lengths[names[number]] for number, _, _ in axes}
        shape = tuple(changes.get(number, size) for number, size in enumerate(own))
        return Aligned.to(shape, variable, axes)


def _must_move(labels: Labels, axis: StandardAxis) -> bool:
    """Whether the file's cells need rearranging along an axis. Raises `InputError` if none would do."""
    if labels.order_digest == axis.order_digest:
        return False
    if labels.are_distinct and (labels.set_digest == axis.set_digest or axis.others in ("outer", "inner")):
        return True
    if axis.others == "kept":
        return labels.direction * axis.direction < 0
    raise InputError(
        f"{labels.variable!r} has other labels than in the rows already stored: {_REMEDY} and --align"
    )


def _length(labels: Labels, axis: StandardAxis) -> int:
    return labels.count if axis.others == "kept" else axis.count


def _with_standard_labels(variable: Variable, axis: StandardAxis) -> Variable:
    kinds = set(map(type, standard_labels(axis)))
    is_whole = kinds == {int} and is_integer(variable.element)
    element = TEXT if str in kinds else scalar(pa.int64() if is_whole else pa.float64())
    decoder = Restated([], axis.name)
    return variable.but(shape=(axis.count,), element=element, nbytes=len(axis.labels), decoder=decoder)


def _without_fills(variable: Variable, name: str, declared: Declared, standard: Standard) -> Variable:
    """Turn integers' fill values into NaN in a column of floats, or else all but the column's into null."""
    if name in standard.floats and (bits := variable.arrow.bit_width) < 64:
        return Recoded.widened(pa.float32() if bits < 32 else pa.float64(), variable, declared.fills)
    own = dict(standard.fills).get(name)
    return Recoded.around(variable, tuple(fill for fill in declared.fills if fill != own))


def _recounted(
    variable: Variable, declared: Declared, clock: StandardClock, factor: Fraction, shift: Fraction
) -> Variable:
    """Count times in the standard's units, from its epoch."""
    assert declared.clock
    scale, offset = Fraction(declared.clock.scale) * factor, Fraction(declared.clock.offset) * factor + shift
    if scale == 1 and not offset and not clock.is_float:
        return Recoded.around(variable, declared.fills)
    if is_integer(variable.element) and scale.denominator == offset.denominator == 1 and not clock.is_float:
        return Recoded.widened(pa.int64(), variable, declared.fills, int(scale), int(offset))
    return Recoded.widened(pa.float64(), variable, declared.fills, float(scale), float(offset))


def _other_units(name: str, ours: str, theirs: str) -> InputError:
    return InputError(
        f"{name!r} is in {ours!r}, but in {theirs!r} in the rows already stored: convert this file apart"
    )
