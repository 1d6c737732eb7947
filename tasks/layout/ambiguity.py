"""The few layouts that have two readings, of which a wrong guess would go unnoticed."""

import re
import shlex
from collections.abc import Collection, Sequence

from shardmill.storage.columns.types import Record
from shardmill.storage.errors import UsageError
from shardmill.tasks.layout.patterns import groups_holding
from shardmill.tasks.layout.shapes import Cohort
from shardmill.tasks.layout.siblings import FEW, MOST
from shardmill.tasks.layout.variables import is_text

_MOST_LISTED = 12
_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_BOUNDARIES = {"indptr", "offset", "offsets", "edges"}
_SPLIT = re.compile("(train|test|val|dev|eval)(?:ing|id|idation|uation|set)?")


def ask(problem: str, *readings: tuple[str, str]) -> UsageError:
    choices = "".join(f"\n  {option}: {meaning}" for option, meaning in readings)
    return UsageError(f"what a row is cannot be told, as {problem}. Choose one:{choices}")


def _option(option: str, names: Sequence[str]) -> str:
    listed = " ".join(f"--{option} {shlex.quote(name)}" for name in names[:_MOST_LISTED])
    return listed if len(names) <= _MOST_LISTED else f"{listed} and {len(names) - _MOST_LISTED:,} more"


def unrelated_files(first: Cohort, other: Cohort) -> UsageError:
    assert first.main
    assert other.main
    return ask(
        f"the files share no main dataset: {first.example} has {first.describe(first.main)} "
        f"and {other.example} has {other.describe(other.main)}",
        ("convert each kind of file apart", "one dataset for each"),
        ("--rows slices", "stack their rows, with nulls for what a file lacks"),
        ("--rows whole", "one row for each file"),
    )


def check_lengths(cohorts: Sequence[Cohort], main: str, columns: Collection[str]) -> None:
    """`cohorts` all have rows along `main`, and so do the `columns` that they have."""
    first = cohorts[0]
    for name in first.arrays:
        having = [cohort for cohort in cohorts if name in cohort.arrays]
        if name == main or first.arrays[name].marks.use == "whole":
            continue
        if all(_is_other_table(cohort, main, name) for cohort in having):
            raise _two_tables(first, main, name)
        if first.arrays[name].marks.axis and first.arrays[main].marks.axis:
            continue
        if name not in columns and all(_is_off_by_one(cohort, main, name) for cohort in having):
            raise _off_by_one(first, main, name)


def check_labels(cohorts: Sequence[Cohort], main: str, columns: Collection[str]) -> None:
    """For items that would be cut, as only there a label differs from a coordinate."""
    first = cohorts[0]
    for name, member in first.arrays.items():
        if name == main or name not in columns or (member.marks.axis and first.arrays[main].marks.axis):
            continue
        if all(_may_be_coordinate(cohort, name) for cohort in cohorts if name in cohort.arrays):
            raise _label_or_coordinate(first, main, name)


def _is_off_by_one(cohort: Cohort, main: str, name: str) -> bool:
    """As with T+1 observations around T actions."""
    ours, theirs = cohort.arrays[name], cohort.arrays[main]
    assert ours.slots
    assert theirs.slots
    is_table = isinstance(ours.element, Record) and isinstance(theirs.element, Record)
    if is_table or theirs.marks.use or is_text(ours.element) or ours.slots[0] in theirs.slots:
        return False
    if _is_mixed_bag(cohort, main, name) or _holds_boundaries(cohort, name, main):
        return False
    lengths = [(sizes[ours.slots[0]], sizes[theirs.slots[0]]) for sizes in cohort.sizes]
    return all(abs(one - other) == 1 and min(one, other) > 2 for one, other in lengths)


def _holds_boundaries(cohort: Cohort, *names: str) -> bool:
    """Whether the longer says where each element of the other begins and ends, and so holds no steps."""
    longer = max(names, key=cohort.shape)
    return len(cohort.shape(longer)) == 1 and not _BOUNDARIES.isdisjoint(_words(longer.rpartition("/")[2]))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def _is_mixed_bag(cohort: Cohort, main: str, name: str) -> bool:
    """Whether much of the item is of yet other lengths, so that neither choice of rows would suit it."""
    slots = {cohort.slot(name), *(cohort.arrays[main].slots or ())}
    others = sum(cohort.nbytes[each] for each in cohort.arrays if cohort.slot(each) not in slots)
    return others > (1 - MOST) * cohort.data_bytes()


def _off_by_one(cohort: Cohort, main: str, name: str) -> UsageError:
    longer, shorter = sorted((main, name), key=lambda each: -cohort.shape(each)[0])
    return ask(
        f"{cohort.describe(longer)} is always one longer than {cohort.describe(shorter)}",
        ("--rows whole", "one row for each file, with every step of both"),
        (_option("constant", _as_long(cohort, longer)), f"a row for each slice of {shorter!r}"),
        (_option("constant", _as_long(cohort, shorter)), f"a row for each slice of {longer!r}"),
    )


def _as_long(cohort: Cohort, name: str) -> list[str]:
    return [other for other in cohort.arrays if cohort.slot(other) == cohort.slot(name)]


def _may_be_coordinate(cohort: Cohort, name: str) -> bool:
    member, slot = cohort.arrays[name], cohort.slot(name)
    if len(member.slots or ()) > 1 or member.marks.use or cohort.shape(name)[0] <= FEW:
        return False
    if is_text(member.element) or isinstance(member.element, Record):
        return False
    return slot in cohort.square_slots


def _label_or_coordinate(cohort: Cohort, main: str, name: str) -> UsageError:
    slot = cohort.slot(name)
    square = next(each for each, member in cohort.arrays.items() if slot in (member.slots or ())[1:])
    doubtful = [each for each in _as_long(cohort, main) if each != main and _may_be_coordinate(cohort, each)]
    return ask(
        f"{cohort.describe(name)} could label the rows of {cohort.describe(square)} or another of its axes",
        ("--rows slices", f"{name!r} has a value for each row"),
        (_option("constant", doubtful), "a coordinate, which is stored once"),
    )


def _split_of(name: str) -> str | None:
    return next((each[1] for each in map(_SPLIT.fullmatch, _words(name)) if each), None)


def _is_other_table(cohort: Cohort, main: str, name: str) -> bool:
    ours, theirs = cohort.arrays[name], cohort.arrays[main]
    assert ours.slots
    assert theirs.slots
    length = cohort.shape(name)[0]
    is_parallel = ours.element == theirs.element and ours.slots[1:] == theirs.slots[1:]
    if (
        is_parallel
        and length
        and None not in (splits := {_split_of(main), _split_of(name)})
        and len(splits) == 2
    ):
        return True
    if ours.slots[0] in theirs.slots or length <= FEW:
        return False
    if ours.marks.label and theirs.marks.label:
        # A small frame beside a large one describes it.
        sizes = [sum(cohort.nbytes[each] for each in _as_long(cohort, one)) for one in (name, main)]
        return ours.marks.label == theirs.marks.label or 9 * sizes[0] > sizes[1]
    is_wide = len(ours.slots) > 1 or isinstance(ours.element, Record)
    is_peer = main.count("/") == name.count("/")
    is_table = is_wide and not theirs.marks.axis and len(_as_long(cohort, name)) > 1
    return is_parallel and is_peer and is_table and not _is_mixed_bag(cohort, main, name)


def _two_tables(cohort: Cohort, main: str, name: str) -> UsageError:
    readings = [(_choice(cohort, each), f"a row for each slice of {each!r}") for each in (main, name)]
    if pattern := groups_holding(main, [name]):
        readings.append((_option("groups", [str(pattern)]), "the rows of both, with their group in _source"))
    return ask(
        f"{cohort.describe(main)} and {cohort.describe(name)} belong to two tables",
        *readings,
        ("--rows whole", "one row for each file, holding both"),
    )


def _choice(cohort: Cohort, name: str) -> str:
    """The shortest options that pick the table that `name` is in."""
    split = _split_of(name)
    table = [each for each in _as_long(cohort, name) if split is None or _split_of(each) in (split, None)]
    group = name
    while group := group.rpartition("/")[0]:
        under = [each for each in cohort.arrays if each.startswith(f"{group}/")]
        if set(under) == set(table):
            return _option("include", [group])
    return _option("include", table)
