"""Apply a decision to a form: which members are read how, or why its items do not fit."""

import functools
from typing import NamedTuple

from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import some_of
from shardmill.tasks.layout import episodes
from shardmill.tasks.layout.blocks import EMPTY_SLOT, SINGLE_SLOT, Form, Member, decode_form
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.variables import ANY_DECODING, STORED


class Assignment(NamedTuple):
    """The role of each member of one form. A member is given by its index in the form."""

    form: Form
    columns: dict[str, int]
    attached: dict[str, int]
    constants: list[int]  # Including those that are attached.
    rows_slot: int  # Where in an item's sizes its number of rows is.
    fault: str  # Why items of this form cannot be converted, if they cannot.
    uneven: tuple[int, ...]  # The column that gives the number of rows, and one that disagrees.
    has_episodes: bool

    def check(self, item: str, sizes: tuple[int, ...]) -> None:
        """Raise `InputError` if the item with this path and these sizes does not fit the decision."""
        if not (self.fault or self.uneven):
            return
        fault = self.fault
        if not fault:
            main, other = (self.form[place] for place in self.uneven)
            found = "is a scalar where others have rows"
            if other.slots:
                lengths = sizes[other.slots[0]], sizes[self.rows_slot]
                found = f"has {lengths[0]:,} rows but {main.name!r} has {lengths[1]:,}, where others agree"
            fault = (
                f"{other.name!r} {found}: repair the file, or use --constant {other.name!r} or --rows whole"
            )
        raise InputError(f"in {item}, {fault}" if item else fault)


@functools.lru_cache(maxsize=4096)
def assign(form: bytes, decision: Decision, is_item: bool = True) -> Assignment:
    """Apply a decision to an encoded form. `is_item` is false for what lies outside a file's items."""
    members = decode_form(form)
    roles = decision.roles(members, is_item=is_item)
    # Datasets come first, and attributes after them.
    order = sorted(range(len(members)), key=lambda place: members[place].attribute is not None)
    columns = {decision.column_name(members[place]): place for place in order if roles[place] == "column"}
    attached = {members[place].name: place for place in order if roles[place] == "attached"}
    constants = [place for place, role in enumerate(roles) if role in ("attached", "constant")]
    rows_slot, uneven = _rows_slot(members, list(columns.values()), decision)
    held = [members[place] for place in columns.values()]
    fault = _unreadable(members) or _other_decoding(held, decision) or _transposed(held, decision)
    fault = fault or (_lacks_main(members, decision) if is_item else "")
    has_episodes = not decision.whole and any(each.marks.convention == episodes.NAME for each in members)
    return Assignment(members, columns, attached, constants, rows_slot, fault, uneven, has_episodes)


def _rows_slot(members: Form, columns: list[int], decision: Decision) -> tuple[int, tuple[int, ...]]:
    """Return the slot of the number of rows, and a pair of columns that disagree on it, if any do."""
    if decision.whole or not columns:
        return SINGLE_SLOT if columns else EMPTY_SLOT, ()
    slots = {place: (members[place].slots or (None,))[0] for place in columns}
    main = max(columns, key=lambda place: (slots[place] is not None, members[place].name in decision.mains))
    other = next((place for place in columns if slots[place] is None or slots[place] != slots[main]), None)
    return slots[main] or EMPTY_SLOT, () if other is None else (main, other)


def _unreadable(members: Form) -> str:
    member = next((member for member in members if member.problem and member.is_kept), None)
    return f"{member.name}: {member.problem} (--exclude {member.name!r} converts the rest)" if member else ""


def _other_decoding(columns: list[Member], decision: Decision) -> str:
    """Describe the fault of an item whose column is not decoded as the dataset's is."""
    decodings = dict(decision.decodings)
    for member in columns:
        expected = decodings.get(member.name, "")
        if expected != STORED and member.marks.decoding not in (expected, ANY_DECODING):
            return (
                f"{member.name!r} cannot be decoded as it was in the rows already stored "
                f"({member.marks.note or 'it is a plain value here'}): convert all the files together"
            )
    return ""


def _transposed(columns: list[Member], decision: Decision) -> str:
    """Describe the fault of an item whose column has its dimensions in an unusual order."""
    usual = dict(decision.axes)
    for member in columns:
        ours, theirs = member.marks.axes, usual.get(member.name, ())
        if ours != theirs and sorted(ours) == sorted(theirs) and all(ours):
            return (
                f"{member.name!r} has the dimensions ({', '.join(ours)}) but ({', '.join(theirs)}) "
                "in other files: transpose it, or convert it apart"
            )
    return ""


def _lacks_main(members: Form, decision: Decision) -> str:
    """Describe the fault of an item that has arrays, but none of the dataset's main ones."""
    arrays = [member.name for member in members if member.is_filled_array]
    has_main = any(member.is_kept and member.name in decision.mains for member in members)
    if not arrays or not decision.mains or has_main:
        return ""
    return f"it has {some_of(arrays)} but, unlike the others, no {decision.mains[0]!r}: convert it apart"


@functools.lru_cache(maxsize=4096)
def item_schema(form: bytes, decision: Decision, sizes: tuple[int | None, ...]) -> Schema:
    """Return the schema of an item's rows. None in `sizes` stands for a length that varies."""
    assignment = assign(form, decision)
    members, skipped_axes = assignment.form, 0 if decision.whole else 1
    types: dict[str, Type] = {
        name: members[place].type(sizes, skipped_axes) for name, place in assignment.columns.items()
    }
    return Record.of(
        types | {name: members[place].type(sizes) for name, place in assignment.attached.items()}
    )
