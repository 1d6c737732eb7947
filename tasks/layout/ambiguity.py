"""Stop with a question where files have two likely readings, and a wrong guess would go unnoticed."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence

from shardmill.storage.columns.types import Record
from shardmill.storage.errors import UsageError
from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.patterns import groups_holding, words
from shardmill.tasks.layout.questions import ask_about_rows
from shardmill.tasks.layout.siblings import ROW_SHARE, SHORT_AXIS
from shardmill.tasks.layout.variables import is_text, last_name_of, parent_of

_MOST_LISTED = 12
_BOUNDARIES = {"indptr", "offset", "offsets", "edges"}
_LABELS = {"class", "classes", "label", "labels", "target", "targets"}
_COLOURS = (1, 3, 4)
_SPLIT = re.compile("(train|test|val|dev|eval)(?:ing|id|idation|uation|set)?")


def _option(option: str, names: Sequence[str]) -> str:
    """Spell out an option once for each name, as it would be typed."""
    listed = " ".join(f"--{option} {shlex.quote(name)}" for name in names[:_MOST_LISTED])
    return listed if len(names) <= _MOST_LISTED else f"{listed} and {len(names) - _MOST_LISTED:,} more"


def unrelated_files(first: CountedForm, other: CountedForm) -> UsageError:
    """Make the question for two kinds of file that have no main dataset in common."""
    assert first.main
    assert other.main
    return ask_about_rows(
        f"the files share no main dataset: {first.example} has {first.describe(first.main)} "
        f"and {other.example} has {other.describe(other.main)}",
        *_join_on_coordinate(first, other),
        ("convert each kind of file apart", "one dataset for each"),
        ("--rows slices", "stack their rows, with nulls for what a file lacks"),
        ("--rows whole", "one row for each file"),
    )


def _join_on_coordinate(first: CountedForm, other: CountedForm) -> Iterator[tuple[str, str]]:
    """Offer a join if both main datasets run along a dimension whose coordinate both files hold."""
    forms = (first, other)
    axes = {form.datasets[form.main].marks.axis for form in forms if form.main}
    for name, member in first.arrays.items():
        if axes == {member.marks.axis} and member.marks.use == "coordinate" and name in other.arrays:
            ours, theirs = (shlex.quote(form.example) for form in forms)
            if last_name_of(name) == last_name_of(member.marks.axis):
                yield (
                    f"{ours} --join {theirs} --on {shlex.quote(name)}",
                    f"{first.main} beside {other.main} for each {name} (give each kind of file by its path "
                    "or a glob, and repeat --join and --on for more)",
                )


def check_lengths(forms: Sequence[CountedForm], main: str, columns: Collection[str]) -> None:
    """Ask if an array forms a second table beside `main`, or always differs from it in length by one.

    In all of `forms`, `main` gives the number of rows.
    """
    first = forms[0]
    for name in first.arrays:
        having = [form for form in forms if name in form.arrays]
        if name == main or first.arrays[name].marks.use == "whole":
            continue
        if all(_is_other_table(form, main, name) for form in having):
            raise _two_tables(first, main, name)
        if first.arrays[name].marks.axis and first.arrays[main].marks.axis:
            continue
        if name not in columns and all(_is_off_by_one(form, main, name) for form in having):
            raise _off_by_one(first, main, name)


def check_labels(forms: Sequence[CountedForm], main: str, columns: Collection[str]) -> None:
    """Ask if a 1-D column could as well be the coordinate of another axis of the same length."""
    first = forms[0]
    for name, member in first.arrays.items():
        if name == main or name not in columns or (member.marks.axis and first.arrays[main].marks.axis):
            continue
        if all(_may_be_coordinate(form, name) for form in forms if name in form.arrays):
            raise _label_or_coordinate(first, main, name)


def check_last_axis(forms: Sequence[CountedForm], main: str) -> None:
    """Ask if the samples seem to lie along the last axis, which other arrays share with `main`."""
    first, marks = forms[0], forms[0].arrays[main].marks
    if marks.axis or marks.use or len({length for form in forms for length in form.lengths(main)}) > 1:
        return
    for name in first.arrays:
        if all(_shares_last_axis(form, main, name) for form in forms if name in form.arrays):
            raise ask_about_rows(
                f"{first.describe(main)} and {first.describe(name)} may hold samples along their last axis",
                ("--axis -1", "a row for each slice along the last axis"),
                ("--rows slices", f"a row for each slice along the first axis of {main!r}"),
                ("--rows whole", "one row for each file"),
            )


def _shares_last_axis(form: CountedForm, main: str, name: str) -> bool:
    """Whether an array seems to hold a label or a mask for each slice along the last axis of `main`."""
    ours, theirs = form.shape(name), form.shape(main)
    if name == main or len(theirs) < 2 or ours[-1] != theirs[-1] or ours[-1] <= SHORT_AXIS:
        return False
    beside = [form.shape(each) for each in _as_long(form, main) if each != main]
    if len(theirs) == 4 and theirs[2] in _COLOURS and min(theirs[:2]) >= max(theirs[2], SHORT_AXIS):
        # Height, width, colour and sample. Masks or depths have the same height, but labels would not.
        is_per_sample = ours[:-1] in ((), theirs[:2], (*theirs[:2], 1)) or len(ours) == 2
        return is_per_sample and all(shape[:2] == theirs[:2] for shape in beside)
    if beside:
        return False
    if len(ours) > 1 and ours[0] > 1:  # Features by samples beside targets by samples.
        return ours[-1] > max(theirs[:-1]) or _is_named_label(form, main, name)
    return _is_named_label(form, main, name)


def _is_named_label(form: CountedForm, main: str, name: str) -> bool:
    """Whether an array is named as labels are. Floats named `y` are a coordinate, except beside `X`."""
    found, member = words(name), form.arrays[name]
    is_coordinate = len(member.slots or ()) == 1 and str(member.element).startswith("float")
    return not _LABELS.isdisjoint(found) or (
        found[-1:] == ["y"] and (words(main)[-1:] == ["x"] or not is_coordinate)
    )


def _is_off_by_one(form: CountedForm, main: str, name: str) -> bool:
    """Whether two arrays differ in length by one in every item, like T+1 observations and T actions."""
    ours, theirs = form.arrays[name], form.arrays[main]
    assert ours.slots
    assert theirs.slots
    is_table = isinstance(ours.element, Record) and isinstance(theirs.element, Record)
    if is_table or theirs.marks.use or is_text(ours.element) or ours.slots[0] in theirs.slots:
        return False
    if _has_many_lengths(form, main, name) or _holds_boundaries(form, name, main):
        return False
    lengths = [(sizes[ours.slots[0]], sizes[theirs.slots[0]]) for sizes in form.sizes]
    return all(abs(one - other) == 1 and min(one, other) > 2 for one, other in lengths)


def _holds_boundaries(form: CountedForm, *names: str) -> bool:
    """Whether the longest of these arrays is named as edges or offsets, which are always one longer."""
    longer = max(names, key=form.shape)
    return len(form.shape(longer)) == 1 and not _BOUNDARIES.isdisjoint(words(last_name_of(longer)))


def _has_many_lengths(form: CountedForm, main: str, name: str) -> bool:
    """Whether much of the item is of yet other lengths, so that neither choice of rows would suit it."""
    slots = {form.slot(name), *(form.arrays[main].slots or ())}
    others = sum(form.nbytes[each] for each in form.arrays if form.slot(each) not in slots)
    return others > (1 - ROW_SHARE) * form.data_bytes()


def _off_by_one(form: CountedForm, main: str, name: str) -> UsageError:
    longer, shorter = sorted((main, name), key=lambda each: -form.shape(each)[0])
    return ask_about_rows(
        f"{form.describe(longer)} is always one longer than {form.describe(shorter)}",
        ("--rows whole", "one row for each file, with every step of both"),
        (_option("constant", _as_long(form, longer)), f"a row for each slice of {shorter!r}"),
        (_option("constant", _as_long(form, shorter)), f"a row for each slice of {longer!r}"),
    )


def _as_long(form: CountedForm, name: str) -> list[str]:
    """List the arrays that have the same length as this one."""
    return [other for other in form.arrays if form.slot(other) == form.slot(name)]


def _may_be_coordinate(form: CountedForm, name: str) -> bool:
    member, slot = form.arrays[name], form.slot(name)
    if len(member.slots or ()) > 1 or member.marks.use or form.shape(name)[0] <= SHORT_AXIS:
        return False
    if is_text(member.element) or isinstance(member.element, Record):
        return False
    return slot in form.square_slots


def _label_or_coordinate(form: CountedForm, main: str, name: str) -> UsageError:
    slot = form.slot(name)
    square = next(each for each, member in form.arrays.items() if slot in (member.slots or ())[1:])
    doubtful = [each for each in _as_long(form, main) if each != main and _may_be_coordinate(form, each)]
    return ask_about_rows(
        f"{form.describe(name)} could label the rows of {form.describe(square)} or another of its axes",
        ("--rows slices", f"{name!r} has a value for each row"),
        (_option("constant", doubtful), "a coordinate, which is stored once"),
        ("--rows whole", "one row for each file"),
    )


def _split_of(name: str) -> str | None:
    """Return the part of a machine-learning split that a name mentions, such as 'train'."""
    return next((each[1] for each in map(_SPLIT.fullmatch, words(name)) if each), None)


def _is_other_table(form: CountedForm, main: str, name: str) -> bool:
    """Whether an array belongs to a second table that is like the one that `main` is in."""
    ours, theirs = form.arrays[name], form.arrays[main]
    assert ours.slots
    assert theirs.slots
    length = form.shape(name)[0]
    is_parallel = ours.element == theirs.element and ours.slots[1:] == theirs.slots[1:]
    if is_parallel and length and len({_split_of(main), _split_of(name)} - {None}) == 2:
        return True
    if ours.slots[0] in theirs.slots or length <= SHORT_AXIS:
        return False
    if ours.marks.label and theirs.marks.label:
        # A small frame beside a large one describes it.
        sizes = [sum(form.nbytes[each] for each in _as_long(form, one)) for one in (name, main)]
        return ours.marks.label == theirs.marks.label or 9 * sizes[0] > sizes[1]
    is_wide = len(ours.slots) > 1 or isinstance(ours.element, Record)
    is_peer = main.count("/") == name.count("/")
    is_table = is_wide and not theirs.marks.axis and len(_as_long(form, name)) > 1
    return is_parallel and is_peer and is_table and not _has_many_lengths(form, main, name)


def _two_tables(form: CountedForm, main: str, name: str) -> UsageError:
    readings = [(_choice(form, each), f"a row for each slice of {each!r}") for each in (main, name)]
    if pattern := groups_holding(main, [name]):
        readings.append((_option("groups", [str(pattern)]), "the rows of both, with their group in _source"))
    return ask_about_rows(
        f"{form.describe(main)} and {form.describe(name)} belong to two tables",
        *readings,
        ("--rows whole", "one row for each file, holding both"),
    )


def _choice(form: CountedForm, name: str) -> str:
    """Return the shortest options that pick the table that `name` is in."""
    split = _split_of(name)
    table = [each for each in _as_long(form, name) if split is None or _split_of(each) in (split, None)]
    group = name
    while group := parent_of(group):
        under = [each for each in form.arrays if each.startswith(f"{group}/")]
        if set(under) == set(table):
            return _option("include", [group])
    return _option("include", table)
