"""Decide, over all items, whether one is a row or is cut into rows, and which datasets are columns."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.columns.types import Type
from shardmill.tasks.layout import ambiguity
from shardmill.tasks.layout.blocks import SINGLE_SLOT
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.shapes import Cohort
from shardmill.tasks.layout.siblings import FEW, MOST
from shardmill.tasks.layout.variables import common_type, is_text

_RELATED_SHARE = 0.25  # Of an item's bytes, which another must have too if they are of one kind.
_DECLARED_SHARE = 0.5  # Enough for rows along a dimension that the file names.


class Lengths(NamedTuple):
    """Which datasets run along the rows."""

    leads: dict[Cohort, str]  # The dataset that gives each its number of rows.
    columns: frozenset[str]


def choose_rows(cohorts: Sequence[Cohort], blank: Decision) -> Decision:
    """With no word from the user: stop at an ambiguity, and cut only if the columns hold most bytes."""
    kin, mains = find_kin(cohorts)
    related = set(kin)
    strangers = [cohort for cohort in _with_data(cohorts) if cohort not in related]
    if strangers and _count(strangers) >= _count(kin):
        raise ambiguity.unrelated_files(kin[0], strangers[0])
    lengths, decision = find_lengths(kin or cohorts), replace(blank, mains=mains)
    return (
        as_slices(cohorts, decision, lengths.columns) if _should_cut(lengths) else as_whole(cohorts, decision)
    )


def _should_cut(lengths: Lengths) -> bool:
    if not lengths.leads:
        return False
    main = next(iter(lengths.leads.values()))
    led = [cohort for cohort, lead in lengths.leads.items() if lead == main]
    marks = led[0].arrays[main].marks
    if marks.use == "whole":
        return False
    is_cut = marks.use == "rows" or _share(lengths) >= (_DECLARED_SHARE if marks.axis else MOST)
    if not led[0].is_empty_along(main):
        ambiguity.check_lengths(led, main, lengths.columns)
        if is_cut:
            ambiguity.check_labels(led, main, lengths.columns)
    return is_cut


def declares_rows(cohorts: Sequence[Cohort]) -> bool:
    mains = [cohort.datasets[cohort.main] for cohort in cohorts if cohort.main]
    return bool(mains) and all(main.marks.use == "rows" for main in mains)


def as_slices(cohorts: Sequence[Cohort], decision: Decision, columns: frozenset[str]) -> Decision:
    members = [member for cohort in cohorts for name, member in cohort.arrays.items() if name in columns]
    tables = {
        member.name.removesuffix(member.marks.label) if member.marks.label else "" for member in members
    }
    return replace(decision, columns=columns, table=tables.pop() if len(tables) == 1 else "")


def as_whole(cohorts: Sequence[Cohort], decision: Decision) -> Decision:
    """An attribute that is a number here and a word there stays a constant, which may have any type."""
    decision = replace(decision, whole=True)
    types: dict[str, set[Type]] = {}
    for cohort in cohorts:
        for member, part in zip(cohort.members, decision.roles(cohort.members, is_item=True), strict=True):
            if part == "column" and member.attribute is not None:
                types.setdefault(member.name, set()).add(member.type(cohort.common_sizes))
    return replace(
        decision, demoted=frozenset(name for name, kinds in types.items() if not common_type(kinds))
    )


def _count(cohorts: Collection[Cohort]) -> int:
    return sum(cohort.count for cohort in cohorts)


def _with_data(cohorts: Sequence[Cohort]) -> list[Cohort]:
    return [cohort for cohort in cohorts if cohort.main in cohort.arrays and cohort.nbytes[cohort.main]]


def find_kin(
    cohorts: Sequence[Cohort], mains: Sequence[str] = (), known: Collection[str] = ()
) -> tuple[list[Cohort], tuple[str, ...]]:
    """The cohorts of the most common kind, or of the `known` one, and datasets of which each has one."""
    waiting, mains, names = _with_data(cohorts), list(mains), set(known)
    kin: list[Cohort] = []
    holders = Counter[str]()
    for cohort in waiting:
        holders.update(dict.fromkeys(cohort.datasets, cohort.count))
    joining = [] if names else sorted(waiting, key=lambda cohort: -holders[cohort.main or ""])[:1]
    while joining := joining or [cohort for cohort in waiting if _is_related(cohort, names, mains)]:
        for cohort in joining:
            if cohort.main and cohort.datasets.keys().isdisjoint(mains):
                mains.append(cohort.main)
            names.update(name for name, member in cohort.datasets.items() if member.marks.use != "coordinate")
        kin += joining
        joined, joining = set(joining), []
        waiting = [cohort for cohort in waiting if cohort not in joined]
    return kin, tuple(mains)


def _is_related(cohort: Cohort, names: set[str], mains: list[str]) -> bool:
    if not cohort.datasets.keys().isdisjoint(mains):
        return True
    shared = sum(cohort.nbytes[name] for name in cohort.datasets if name in names)
    return shared >= _RELATED_SHARE * sum(cohort.nbytes[name] for name in cohort.datasets)


def find_lengths(
    cohorts: Sequence[Cohort],
    known: frozenset[str] = frozenset(),
    is_settled: Callable[[str], bool] | None = None,
) -> Lengths:
    """`known` are columns already, and no name that `is_settled` may become one."""
    cohorts = [cohort for cohort in cohorts if cohort.arrays]
    rank = _ranking(cohorts)
    leads: dict[Cohort, str] = {}
    agreeing, differing = Counter[str](), Counter[str]()
    for cohort in sorted(cohorts, key=lambda cohort: min(map(rank.__getitem__, cohort.arrays))):
        proven = [name for name in cohort.arrays if name in known or agreeing[name] > differing[name]]
        fresh = [name for name in cohort.arrays if not (differing[name] or (is_settled and is_settled(name)))]
        if not (lead := min(proven or fresh, key=rank.__getitem__, default=None)):
            continue
        leads[cohort] = lead
        if not cohort.is_empty_along(lead):
            for name in cohort.datasets:
                if cohort.datasets[name].slots is not None:
                    (agreeing if _runs_along(cohort, name, lead) else differing)[name] += cohort.count
    # Items with no rows have a say only if no item has any.
    leads = {cohort: lead for cohort, lead in leads.items() if not (agreeing and cohort.is_empty_along(lead))}
    if not agreeing:
        agreeing.update(
            name for each, lead in leads.items() for name in each.arrays if _runs_along(each, name, lead)
        )
    columns = {
        name
        for name, count in agreeing.items()
        if count > differing[name] or (count == differing[name] and _varies(leads, name))
    }
    return Lengths(leads, known | {name for name in columns if not (is_settled and is_settled(name))})


def _ranking(cohorts: Sequence[Cohort]) -> dict[str, int]:
    """By their bytes in all items, but with coordinates last."""
    weights = Counter[tuple[bool, str]]()
    for cohort in cohorts:
        for name, member in cohort.arrays.items():
            weights[member.marks.use == "coordinate", name] += cohort.nbytes[name]
    ordered = sorted(weights, key=lambda key: (key[0], -weights[key]))
    return {name: place for place, (_, name) in reversed(list(enumerate(ordered)))}


def _runs_along(cohort: Cohort, name: str, lead: str) -> bool:
    ours, theirs = cohort.datasets[name].marks, cohort.datasets[lead].marks
    if len({ours.axis, theirs.axis} - {""}) > 1 or ours.use == "whole" != theirs.use:
        return False
    return cohort.slot(name) == cohort.slot(lead)


def _varies(cohorts: Collection[Cohort], name: str) -> bool:
    return len({length for cohort in cohorts if name in cohort.arrays for length in cohort.lengths(name)}) > 1


def _share(lengths: Lengths) -> float:
    """Of the bytes that are not headers, and do not label the other axes of the columns."""
    inside = outside = 0
    for cohort, lead in lengths.leads.items():
        columns = [member for name, member in cohort.arrays.items() if name in lengths.columns]
        other_axes = {(slot,) for each in columns for slot in (each.slots or ())[1:] if slot != SINGLE_SLOT}
        is_long = max(cohort.lengths(lead)) > FEW
        for name, member in cohort.datasets.items():
            is_header = not member.slots and (
                cohort.is_empty_along(lead) or (is_long and is_text(member.element))
            )
            if name in lengths.columns:
                inside += cohort.nbytes[name]
            elif not (is_header or member.marks.use == "coordinate" or member.slots in other_axes):
                outside += cohort.nbytes[name]
    return inside / (inside + outside) if outside else 1
