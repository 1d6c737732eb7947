"""Tell which arrays are as long as the rows only by chance, and so are constants.

Short lengths coincide often: a 3-by-3 matrix in a file of 3 steps, or 2 channels beside 2 regions.
"""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.patterns import words
from shardmill.tasks.layout.siblings import SHORT_AXIS
from shardmill.tasks.layout.variables import parent_of

Leads: TypeAlias = Mapping[CountedForm, str]  # The dataset that gives each form its number of rows.

# Things that files count along a short axis. Arrays that are named for two of them do not share rows.
_COUNTED = {"band", "camera", "channel", "detector", "electrode", "plane", "region", "roi", "sensor", "zone"}


def disproved(leads: Leads, columns: Collection[str]) -> set[str]:
    """Name the small matrices and the like that keep one shape, while the number of rows varies."""
    return {name for name in _undeclared(leads, columns) if _is_disproved(_having(leads, name), name)}


def unproved(leads: Leads, columns: Collection[str]) -> set[str]:
    """Name the arrays that look unrelated to the rows, where every item has the same few rows."""
    lengths = {length for form, lead in leads.items() for length in form.lengths(lead)}
    if len(lengths) != 1 or not 1 < min(lengths) <= SHORT_AXIS:
        return set()
    things = {thing for name in columns for thing in _things(name)}
    return {
        name
        for name in _undeclared(leads, columns)
        if all(_looks_unrelated(form, name, lead, things) for form, lead in _having(leads, name).items())
    }


def _having(leads: Leads, name: str) -> Leads:
    return {form: lead for form, lead in leads.items() if name in form.arrays}


def _undeclared(leads: Leads, columns: Collection[str]) -> set[str]:
    """Name the columns of which the files say nothing but their length."""
    names = {name for form in leads for name in form.arrays if name in columns} - set(leads.values())
    arrays = ((name, member.marks) for form in leads for name, member in form.arrays.items())
    return names - {name for name, marks in arrays if marks.axis or marks.use}


def _is_disproved(leads: Leads, name: str) -> bool:
    """Whether an array keeps one small or square shape, although the number of rows varies."""
    if all(form.slot(name) == form.slot(lead) for form, lead in leads.items()):
        return False
    shapes = {
        tuple(sizes[slot] for slot in form.arrays[name].slots or ()) for form in leads for sizes in form.sizes
    }
    if len(shapes) > 1:
        return False
    # Any other array of a fixed length may well be a column, in a file where the main one is damaged.
    length, *others = shapes.pop()
    is_coordinate = all(length in form.shape(lead)[1:] for form, lead in leads.items())
    return length <= SHORT_AXIS or length in others or is_coordinate


def _looks_unrelated(form: CountedForm, name: str, lead: str, things: set[str]) -> bool:
    """Whether an array's shape, name or group suggests that its short axis is not that of the rows."""
    ours, theirs = form.shape(name), form.shape(lead)
    if ours in ((3, 3), (4, 4)) and theirs[:2] != ours:
        return True
    if (len(things) > 1 or ours[0] == 2) and _things(name) and _things(name).isdisjoint(_things(lead)):
        return True
    groups = [parent_of(each) + "/" for each in (name, lead) if "/" in each]
    is_elsewhere = len(groups) == 2 and not max(groups).startswith(min(groups))
    return ours[0] == 2 and is_elsewhere and ours[:2] != theirs[:2]


def _things(name: str) -> set[str]:
    return _COUNTED.intersection(word.removesuffix("s") for word in words(name))
