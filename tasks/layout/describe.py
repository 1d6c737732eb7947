"""Say what a decision means: one sentence, a role for every name, and notes."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from shardmill.storage.columns.types import Type
from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.blocks import Member
from shardmill.tasks.layout.decision import Decision, RoleKind
from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.patterns import NUMBER, groups_holding, template
from shardmill.tasks.layout.siblings import ROW_SHARE, SHORT_AXIS
from shardmill.tasks.layout.variables import common_type
from shardmill.tasks.readers.base import Role

_ROLES_IN_FULL = 256  # Beyond this many, names that differ only in their numbers share a role.
_MOST_ROLES = 4096
_MOST_LINK_NOTES = 8
_FIELD = re.compile("_[0-9]+_")  # PyTables has marks for each field of a table.

Seen = list[tuple[CountedForm, Member]]
Key = tuple[str, RoleKind, bool]  # A name, its role, and whether it is within an item.


def sentence(decision: Decision, forms: Sequence[CountedForm], axis: int | str | None) -> str:
    """Say in one sentence what a row is."""
    kind = "dataset" if any(not each.path for form in forms for each in form.datasets.values()) else "group"
    item = f"{kind} matching {decision.items}" if decision.items else "file"
    if not any(decision.members_as(form.members, "column") for form in forms):
        return f"There are no rows, as no {item} holds any data."
    if decision.whole:
        return f"A row is one whole {item}."
    columns = {name: each for form in forms for name, each in form.arrays.items() if name in decision.columns}
    names = sorted(columns, key=lambda name: name not in decision.mains)
    listed = some_of([decision.column_name(columns[name]) for name in names])
    marks, where = columns[names[0]].marks, f", in each {item}" if decision.items else ""
    if marks.axis:
        return f"A row is one slice along the dimension {marks.axis!r} of {listed}{where}."
    if marks.label and decision.table:
        return f"A row is one row of the table {decision.table.rstrip('/')!r}{where}."
    along = f"axis {axis}" if axis else "the first axis"
    return f"A row is one slice along {along} of {listed}{where}."


def other_readings(decision: Decision, forms: Sequence[CountedForm], options: ReadOptions) -> list[str]:
    """Name the likely readings that `--rows auto` passed over, with the option that gives each."""
    if options.rows != "auto" or not forms or not (main := forms[0].main):
        return []
    first, found = forms[0], []
    if not decision.items and (pattern := groups_holding(main, first.datasets.keys() - decision.columns)):
        found.append(
            f"Several groups hold {main.rpartition('/')[2]!r}: --groups {shlex.quote(str(pattern))} "
            "stacks their rows, and with --rows whole each is one row."
        )
    if decision.whole and decision.items and not decision.items.but and all(map(_has_steps, forms)):
        found.append(
            f"--groups {shlex.quote(str(decision.items))} gives a row for each slice of {main!r} instead."
        )
    if main in decision.columns and (names := _as_long_by_chance(decision, forms, main)):
        found.append(
            f"The length of {some_of(names)} is taken to agree with the rows by chance: "
            "if it does not, use --rows slices."
        )
    if options.axis is None and decision.columns == {main} and (name := _along_last_axis(forms, main)):
        found.append(f"{name!r} is as long as the last axis of {main!r}: --axis -1 cuts both along it.")
    return found


def _along_last_axis(forms: Sequence[CountedForm], main: str) -> str | None:
    """Name a 1-D array that may label samples along the last axis of `main`, whose first is of one length."""
    first, lengths = forms[0], {size for form in forms if main in form.arrays for size in form.lengths(main)}
    member = first.arrays[main]
    if len(lengths) > 1 or member.marks.axis or member.marks.use or first.shape(main)[-1] <= SHORT_AXIS:
        return None
    series = (name for name, each in first.arrays.items() if each.slots == (member.slots or ())[1:][-1:])
    return next(series, None)


def _has_steps(form: CountedForm) -> bool:
    """Whether an item looks like a table or a batch: arrays of one length, or a bare one of many axes."""
    main = form.arrays.get(form.main or "")
    if not main or main.marks.use in ("whole", "image"):
        return False
    as_long = [name for name in form.arrays if form.slot(name) == form.slot(main.name)]
    is_table = (
        len(as_long) > 1 and sum(form.nbytes[name] for name in as_long) >= ROW_SHARE * form.data_bytes()
    )
    return is_table or (not main.path and len(main.slots or ()) > 2)


def _as_long_by_chance(decision: Decision, forms: Sequence[CountedForm], main: str) -> list[str]:
    """Name the constants that have the length of `main` in every item, and that no convention describes."""
    return [
        name
        for name, member in forms[0].arrays.items()
        if not (name in decision.columns or member.marks.use or member.marks.axis)
        and all(form.slot(name) == form.slot(main) for form in forms if {name, main} <= form.arrays.keys())
    ]


def collapsed(name: str) -> str:
    """Replace the numbers in a name with `*`."""
    return template(name).replace(NUMBER, "*")


def roles(decision: Decision, items: Sequence[CountedForm], outside: Sequence[CountedForm]) -> list[Role]:
    """List the role of every name, columns first. Long families of constants are folded into one line."""
    seen: dict[Key, Seen] = {}
    for forms, is_item in ((items, True), (outside, False)):
        for form in forms:
            for member, role in zip(form.members, decision.roles(form.members, is_item=is_item), strict=True):
                name = decision.column_name(member) if role == "column" else member.name
                seen.setdefault((name, role, is_item), []).append((form, member))
    # A column that has no value in some item is still one thing.
    seen = {
        key: each
        for key, each in seen.items()
        if key[1] != "constant" or (key[0], "column", key[2]) not in seen
    }
    seen = _merge(seen, _bookkeeping_name)
    if sum(role in ("constant", "excluded") for _, role, _ in seen) > _ROLES_IN_FULL:
        seen = _merge(seen, _numbered_name)
    found = [_role(name, role, is_item, each, decision) for (name, role, is_item), each in seen.items()]
    columns = [role for role in found if role.role == "column"]
    others = sorted(
        (role for role in found if role.role != "column"), key=lambda role: (role.role, "@" in role.name)
    )
    rest = others[_MOST_ROLES:]
    summaries = [
        Role(f"… and {count:,} more", role, "")
        for role in ("constant", "excluded")
        if (count := sum(each.role == role for each in rest))
    ]
    return columns + others[:_MOST_ROLES] + summaries


def _bookkeeping_name(name: str, role: RoleKind, member: Member) -> str:
    is_mark = member.attribute is not None and member.marks.use == "bookkeeping"
    return f"*@{_FIELD.sub('_*_', member.attribute or '')}" if is_mark else name


def _numbered_name(name: str, role: RoleKind, member: Member) -> str:
    return collapsed(name) if role in ("constant", "excluded") else name


def _merge(seen: dict[Key, Seen], shared_name: Callable[[str, RoleKind, Member], str]) -> dict[Key, Seen]:
    """Fold the names that have the same `shared_name` into one entry under that name."""
    families: dict[Key, list[str]] = {}
    for (name, role, is_item), found in seen.items():
        families.setdefault((shared_name(name, role, found[0][1]), role, is_item), []).append(name)
    return {
        (shared if len(names) > 1 else names[0], role, is_item): [
            each for name in names for each in seen[name, role, is_item]
        ]
        for (shared, role, is_item), names in families.items()
    }


def _role(name: str, role: RoleKind, is_item: bool, seen: Seen, decision: Decision) -> Role:
    """Describe one name for the plan, from the members that have it."""
    member = seen[0][1]
    notes = [next(filter(None, (each.marks.note for _, each in seen)), "")]
    if role == "excluded":
        is_mention = member.slots is None and not member.is_kept
        why = "as asked" if member.selected.excluded and not notes[0] else notes[0]
        why = why if is_item else f"{why}; of the file"
        return Role(name, role, "" if is_mention else _type(seen, 0), why)
    if role == "attached":
        notes.append("a constant, repeated on each row")
    elif not is_item:
        notes.append("of the file")
    elif name in decision.demoted:
        notes.append("not a column, as no one type holds all its values")
    kind = _type(seen, role == "column" and not decision.whole)
    return Role(name, "constant" if role == "constant" else "column", kind, "; ".join(filter(None, notes)))


def _type(seen: Seen, skipped_axes: int) -> str:
    types: dict[Type, None] = {member.type(form.common_sizes, skipped_axes): None for form, member in seen}
    return str(common_type(types) or " or ".join(sorted(map(str, types))[:3]))


def notes(forms: Iterable[CountedForm]) -> list[str]:
    """List the conventions that were applied, and the links that were not followed."""
    applied: dict[str, dict[str, dict[str, None]]] = {}
    links: dict[str, None] = {}
    for member in (member for form in forms for member in form.members if not member.selected.excluded):
        marks = member.marks
        if marks.use == "link":
            links[f"{member.name} is {marks.note}."] = None
        elif marks.convention:
            done = applied.setdefault(marks.convention, {})
            if marks.note and marks.use != "bookkeeping":
                done.setdefault(marks.note, {})[member.name] = None
    found = []
    for convention, done in sorted(applied.items()):
        found.append(f"The {convention} convention applies; --raw keeps every dataset as stored.")
        found += (f"{some_of(names)}: {note}." for note, names in done.items())
    found += list(links)[:_MOST_LINK_NOTES]
    if len(links) > _MOST_LINK_NOTES:
        found.append(f"{len(links) - _MOST_LINK_NOTES:,} more links were not followed.")
    return found
