"""Agree on what each column means from what all the files declare, or ask where they conflict.

Most files declare nothing, so the code for clocks and labels is imported where it is needed.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.columns.types import TEXT, Type
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import natural_order, some_of
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.alignment.units import same_units
from shardmill.tasks.layout.blocks import Member, decode_form, unpack_items
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.declarations import Declared, Standard, StandardAxis, StandardClock, local_name
from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.questions import ask_about_meaning
from shardmill.tasks.layout.survey import Survey, SurveyedFile
from shardmill.tasks.layout.variables import common_type, is_readable, number_dtype
from shardmill.tasks.readers.meanings import AxisLabels, Meaning
from shardmill.tasks.readers.tree import Array, Tree


class _Claim(NamedTuple):
    """What one item declares about a column."""

    place: str
    declared: Declared


class Agreement:
    """Adds a `Standard` to a decision. The first file, in the natural order of names, sets it."""

    def __init__(
        self, files: Sequence[SurveyedFile], options: ReadOptions, open_tree: Callable[[str], Tree]
    ) -> None:
        declared = {file.name: found for file in files if (found := file.declarations)}
        self._files = {name: declared[name] for name in sorted(declared, key=natural_order)}
        self._align, self._open_tree = options.align, open_tree
        self._applies = options.revision > 1 and not options.raw  # Release 0.1 held files to no standard.
        self.notes: list[str] = []  # For the plan: what is done to bring the files into line.

    def settle(
        self, decision: Decision, forms: Sequence[CountedForm], settled: Collection[str] = ()
    ) -> Decision:
        """Give a standard to each column but those `settled` by rows that are already stored.

        Raises `UsageError` if files conflict, and `--align` does not say what to do.
        """
        if not (self._applies and any(each.variables for each in self._files.values())):
            return decision
        columns = _columns(decision, forms)
        claims: dict[str, list[_Claim]] = {}
        for file, declarations in self._files.items():
            for path, declared in declarations.variables.items():
                if (name := local_name(decision.items, path)) in columns:
                    claims.setdefault(name, []).append(_Claim(_place(decision, file, path), declared))
        fresh = {name: claims[name] for name in sorted(claims) if name not in settled}
        earlier = decision.standard
        # Stored rows that named no units leave them open for the first file that does.
        unmeasured = {name: claims[name] for name in sorted(claims.keys() - dict(earlier.units).keys())}
        floats = [name for name in fresh if _mixes_integers_and_floats(columns[name])]
        standard = Standard(
            (*earlier.units, *self._units(decision, unmeasured, columns)),
            (*earlier.fills, *self._fills(earlier, claims, fresh, columns)),
            (*earlier.clocks, *self._clocks(decision, fresh, columns)),
            (*earlier.axes, *self._axes(decision, claims, fresh, columns)),
            earlier.numeric,
            (*earlier.floats, *floats),
        )
        return decision if standard == earlier else replace(decision, standard=standard)

    def _units(
        self, decision: Decision, claims: dict[str, list[_Claim]], columns: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield each column's units, which must be the same in all the files that give any."""
        for name, every in claims.items() if self._align != "none" else ():
            if not (found := [claim for claim in every if claim.declared.units]):
                continue
            first = found[0]
            path, _, attribute = first.declared.units_attribute.rpartition("@")
            owner = local_name(decision.items, path)
            if f"{owner}@{attribute}" in columns or (owner == "data" and f"@{attribute}" in columns):
                continue  # Each row has its own units beside it.
            for place, declared in every:
                if (units := declared.any_units) and not same_units(first.declared.units, units):
                    raise _other_units(name, (first.place, first.declared.units), (place, units))
            yield name, first.declared.units

    def _fills(
        self,
        earlier: Standard,
        claims: dict[str, list[_Claim]],
        fresh: Collection[str],
        columns: dict[str, Counter[Member]],
    ) -> Iterator[tuple[str, int | None]]:
        """Keep a fill value only if every item has it, since in another it may be a true value."""
        for name in sorted(claims.keys() - dict(earlier.fills).keys()):
            fills = [declared.fills for _, declared in claims[name] if declared.fills and not declared.clock]
            is_float = name in earlier.floats or (name in fresh and _mixes_integers_and_floats(columns[name]))
            if is_float or not fills:
                continue
            shared = [fill for fill in fills[0] if all(fill in others for others in fills)]
            is_common = shared and name in fresh and len(fills) >= columns[name].total()
            if any(len(each) > bool(is_common) for each in fills):
                self.notes.append(f"{name}: as it has no single fill value, fill values become null.")
            yield name, int(shared[0]) if is_common else None

    def _clocks(
        self, decision: Decision, claims: dict[str, list[_Claim]], columns: dict[str, Counter[Member]]
    ) -> Iterator[StandardClock]:
        """Yield the epoch and unit of each column of times that stay numbers."""
        from shardmill.tasks.layout.alignment.clocks import conversion

        for name in filter(decision.undecoded.__contains__, claims):
            clocks = {each.clock: place for place, each in reversed(claims[name]) if each.clock}
            if not clocks:
                continue
            first = next(each.clock for _, each in claims[name] if each.clock)
            numbers: list[Fraction] = []
            for clock, place in clocks.items():
                change = conversion(clock.units, clock.calendar, first.units, first.calendar)
                if not change and self._align != "none":
                    ours, theirs = (
                        f"{each.units} ({each.calendar or 'standard'})" for each in (first, clock)
                    )
                    raise _other_units(name, (clocks[first], ours), (place, theirs))
                numbers += (*(change or ()), Fraction(clock.scale), Fraction(clock.offset))
            if any(clock.units != first.units for clock in clocks):
                self.notes.append(f"{name}: counted in {first.units}, as in {clocks[first]}.")
            has_fractions = any(number.denominator > 1 for number in numbers)
            is_float = has_fractions or _mixes_integers_and_floats(columns[name])
            yield StandardClock(name, first.units, first.calendar, is_float)

    def _axes(
        self,
        decision: Decision,
        claims: dict[str, list[_Claim]],
        fresh: Collection[str],
        columns: dict[str, Counter[Member]],
    ) -> Iterator[StandardAxis]:
        """Agree on the labels of each axis of the columns, but for the axis that rows run along."""
        from shardmill.tasks.layout.alignment import joining

        wanted: dict[str, set[str]] = {}  # The columns that have each axis.
        taken = {axis.name for axis in decision.standard.axes}
        for name, found in claims.items() if self._align != "none" else ():
            row_axes = {member.marks.axis for member in columns[name] if name in decision.columns}
            for axis, path in {pair for claim in found for pair in claim.declared.axes.items()}:
                if name in fresh and axis not in row_axes:
                    wanted.setdefault(local_name(decision.items, path), set()).add(name)
                else:
                    taken.add(local_name(decision.items, path))
        labelled: dict[str, list[joining.Labelled]] = {name: [] for name in sorted(wanted.keys() - taken)}
        for file, declarations in self._files.items():
            for path, labels in declarations.axes.items():
                if (name := local_name(decision.items, path)) in labelled:
                    labelled[name].append(joining.Labelled(file, _place(decision, file, path), labels))
        has_names = any(each.labels.are_names for found in labelled.values() for each in found)
        for name, files in labelled.items():
            # Beside genes, the option is the answer about those, and tiles of a map stay tiles.
            is_meant = not has_names or any(each.labels.are_names for each in files)
            agreed, note = joining.agree_on(name, files, self._align if is_meant else None, self._open_tree)
            self.notes += filter(None, [note])
            yield replace(agreed, columns=tuple(sorted(wanted[name])))

    def allow_missing_words(
        self, decision: Decision, forms: Sequence[CountedForm], surveys: dict[str, Survey]
    ) -> Decision:
        """Make a column of each attribute that is a number but for words such as "None", read as null."""
        if not (self._applies and decision.demoted):
            return decision
        from shardmill.tasks.layout.alignment.decoders import are_missing_words

        types: dict[str, set[Type]] = {name: set() for name in decision.demoted}
        for form in forms:
            for member in form.members:
                if member.name in types:
                    types[member.name].add(member.type(form.common_sizes))
        numeric = {name for name, kinds in types.items() if TEXT in kinds and _are_numbers(kinds - {TEXT})}
        for file, survey in surveys.items():
            if numeric and (words := _texts(survey, numeric)):
                with self._open_tree(file) as tree:
                    numeric -= {
                        name for name, found in words.items() if not are_missing_words(tree.cells(found))
                    }
        if not numeric:
            return decision
        self.notes.append(f"{some_of(sorted(numeric))}: words for a missing number become null.")
        standard = replace(decision.standard, numeric=tuple(sorted(numeric)))
        return replace(decision, demoted=decision.demoted - numeric, standard=standard)


def _place(decision: Decision, file: str, path: str) -> str:
    """Name, for a message, the file that holds a path, and its item if the file has several."""
    item = decision.items.item_of(path) if decision.items else None
    return f"{item!r} of {file}" if item else file


def _columns(decision: Decision, forms: Sequence[CountedForm]) -> dict[str, Counter[Member]]:
    """For each column, how many items have it as each member."""
    found: dict[str, Counter[Member]] = {}
    for form in forms:
        for member in decision.members_as(form.members, "column", "attached"):
            found.setdefault(member.name, Counter())[member] += form.count
    return found


def _mixes_integers_and_floats(members: Collection[Member]) -> bool:
    kinds = {dtype.kind == "f" for each in members if (dtype := number_dtype(each.element)) is not None}
    return len(kinds) > 1


def _are_numbers(kinds: set[Type]) -> bool:
    return (common := common_type(kinds)) is not None and number_dtype(common) is not None


def _texts(survey: Survey, names: Collection[str]) -> dict[str, list[Array]]:
    """Find the attributes with these names that are text, in the items of one file."""
    found: dict[str, list[Array]] = {}
    for block in survey.blocks if survey.pattern else [survey.outside]:
        places = [
            {each.name: place for place, each in enumerate(decode_form(form)) if each.element == TEXT}
            for form in block.forms
        ]
        if any(name in each for each in places for name in names):
            for item, contents in zip(block.items, unpack_items(block), strict=True):
                for name, place in places[item.form].items():
                    if name in names and is_readable(variable := contents.variables[place]):
                        found.setdefault(name, []).append(variable.stored[0])
    return found


def _other_units(name: str, first: tuple[str, str], other: tuple[str, str]) -> UsageError:
    return ask_about_meaning(
        f"{name!r} is in {first[1]!r} in {first[0]}, but in {other[1]!r} in {other[0]}",
        ("convert each kind of file apart", "one dataset for each, which a frame can rescale and concat"),
        (f"--exclude {shlex.quote(name)}", "convert the rest"),
        ("--align none", "stack the numbers as they are stored"),
    )


def column_fills(decision: Decision, *, nested: bool) -> dict[str, int]:
    """Return the standard's fill values by the names of their columns, or of their fields with `--nest`."""
    fills = decision.standard.fills
    return {_column_name(decision, name, nested=nested): fill for name, fill in fills if fill is not None}


def column_meanings(decision: Decision, *, nested: bool) -> dict[str, Meaning]:
    """Return the standard's units and labels, under the same names as `column_fills`."""
    standard = decision.standard
    meanings = {name: Meaning(units) for name, units in standard.units}
    meanings |= {clock.name: Meaning(clock.units, clock.calendar) for clock in standard.clocks}
    for axis in standard.axes:
        labels = AxisLabels(
            axis.name, axis.order_digest, axis.set_digest, axis.direction, axis.others == "kept"
        )
        for name in axis.columns:
            meaning = meanings.get(name, Meaning())
            meanings[name] = replace(meaning, axes=(*meaning.axes, labels))
    return {_column_name(decision, name, nested=nested): meaning for name, meaning in meanings.items()}


def _column_name(decision: Decision, name: str, *, nested: bool) -> str:
    name = name.removeprefix(decision.table)
    return name.replace("/", ".") if nested else name
