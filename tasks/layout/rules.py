"""Decide, over all items, whether one is a row or is cut into rows, and which datasets are columns."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.columns.types import Type
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout import ambiguity, coincidences
from shardmill.tasks.layout.blocks import SINGLE_SLOT
from shardmill.tasks.layout.decision import Decision
from shardmill.tasks.layout.forms import CountedForm
from shardmill.tasks.layout.siblings import ROW_SHARE, SHORT_AXIS
from shardmill.tasks.layout.variables import common_type, is_text

_RELATED_SHARE = 0.25  # Of an item's bytes, which another must have too if they are of one kind.
_DECLARED_SHARE = 0.5  # Enough for rows along a dimension that the file names.


class Lengths(NamedTuple):
    """Which datasets run along the rows."""

    leads: dict[CountedForm, str]  # The dataset that gives each its number of rows.
    columns: frozenset[str]


def choose_rows(forms: Sequence[CountedForm], blank: Decision, options: ReadOptions) -> Decision:
    """Decide `--rows auto`: cut the items if the columns hold most bytes, and ask where that is unclear."""
    related, mains = find_related(forms)
    known = set(related)
    unrelated = [form for form in _with_data(forms) if form not in known]
    if unrelated and _count(unrelated) >= _count(related):
        raise ambiguity.unrelated_files(related[0], unrelated[0])
    lengths = without_coincidences(find_lengths(related or forms), options)
    decision = replace(blank, mains=mains)
    if _should_cut(lengths, options):
        return as_slices(forms, decision, lengths.columns)
    return as_whole(forms, decision)


def without_coincidences(lengths: Lengths, options: ReadOptions) -> Lengths:
    """Drop the columns whose length agrees by chance. `--rows slices` keeps all that always agree."""
    if options.revision < 2:
        return lengths
    chance = coincidences.disproved(*lengths)
    if options.rows == "auto":
        chance |= coincidences.unproved(*lengths)
    return lengths._replace(columns=lengths.columns - chance)


def _should_cut(lengths: Lengths, options: ReadOptions) -> bool:
    """Whether to cut the items into rows. Raises `UsageError` if that is unclear."""
    if not lengths.leads:
        return False
    main = next(iter(lengths.leads.values()))
    led = [form for form, lead in lengths.leads.items() if lead == main]
    marks = led[0].arrays[main].marks
    if marks.use in ("whole", "image"):
        return False
    is_cut = marks.use == "rows" or _column_share(lengths) >= (_DECLARED_SHARE if marks.axis else ROW_SHARE)
    if not led[0].is_empty_along(main):
        ambiguity.check_lengths(led, main, lengths.columns)
        if options.revision >= 2:
            ambiguity.check_last_axis(led, main)
        if is_cut:
            ambiguity.check_labels(led, main, lengths.columns)
    return is_cut


def declares_rows(forms: Sequence[CountedForm]) -> bool:
    """Whether a convention says of every form's main dataset that its first axis is rows."""
    mains = [form.datasets[form.main] for form in forms if form.main]
    return bool(mains) and all(main.marks.use in ("rows", "bucket") for main in mains)


def as_slices(forms: Sequence[CountedForm], decision: Decision, columns: frozenset[str]) -> Decision:
    """Complete a decision to cut items into these columns."""
    members = [member for form in forms for name, member in form.arrays.items() if name in columns]
    tables = {
        member.name.removesuffix(member.marks.label) if member.marks.label else "" for member in members
    }
    return replace(decision, columns=columns, table=tables.pop() if len(tables) == 1 else "")


def as_whole(forms: Sequence[CountedForm], decision: Decision) -> Decision:
    """Complete a decision to keep items whole. An attribute that no one type holds stays a constant."""
    decision = replace(decision, whole=True)
    types: dict[str, set[Type]] = {}
    for form in forms:
        for member in decision.members_as(form.members, "column"):
            if member.attribute is not None:
                types.setdefault(member.name, set()).add(member.type(form.common_sizes))
    demoted = frozenset(name for name, kinds in types.items() if not common_type(kinds))
    return replace(decision, demoted=demoted)


def _count(forms: Collection[CountedForm]) -> int:
    return sum(form.count for form in forms)


def _with_data(forms: Sequence[CountedForm]) -> list[CountedForm]:
    return [form for form in forms if form.main in form.arrays and form.nbytes[form.main]]


def find_related(
    forms: Sequence[CountedForm], mains: Sequence[str] = (), known: Collection[str] = ()
) -> tuple[list[CountedForm], tuple[str, ...]]:
    """Find the forms that belong in one dataset, and main datasets of which each has at least one.

    The search starts from the `known` names, or else from the most common main dataset, and takes in each
    form that shares enough with those found so far.
    """
    waiting, mains, names = _with_data(forms), list(mains), set(known)
    related: list[CountedForm] = []
    holders = Counter[str]()
    for form in waiting:
        holders.update(dict.fromkeys(form.datasets, form.count))
    joining = [] if names else sorted(waiting, key=lambda form: -holders[form.main or ""])[:1]
    while joining := joining or [form for form in waiting if _is_related(form, names, mains)]:
        for form in joining:
            if form.main and form.datasets.keys().isdisjoint(mains):
                mains.append(form.main)
            names.update(name for name, member in form.datasets.items() if member.marks.use != "coordinate")
        related += joining
        joined, joining = set(joining), []
        waiting = [form for form in waiting if form not in joined]
    return related, tuple(mains)


def _is_related(form: CountedForm, names: set[str], mains: list[str]) -> bool:
    if not form.datasets.keys().isdisjoint(mains):
        return True
    shared = sum(form.nbytes[name] for name in form.datasets if name in names)
    return shared >= _RELATED_SHARE * sum(form.nbytes[name] for name in form.datasets)


def find_lengths(
    forms: Sequence[CountedForm],
    known: frozenset[str] = frozenset(),
    is_settled: Callable[[str], bool] | None = None,
) -> Lengths:
    """Find the dataset that gives each form its number of rows, and the datasets that run along it.

    Each item votes on whether a dataset has that length. `known` are columns already, and no name that
    `is_settled` may become one.
    """
    forms = [form for form in forms if form.arrays]
    rank = _ranking(forms)
    leads: dict[CountedForm, str] = {}
    agreeing, differing = Counter[str](), Counter[str]()
    for form in sorted(forms, key=lambda form: min(map(rank.__getitem__, form.arrays))):
        proven = [name for name in form.arrays if name in known or agreeing[name] > differing[name]]
        fresh = [name for name in form.arrays if not (differing[name] or (is_settled and is_settled(name)))]
        if not (lead := min(proven or fresh, key=rank.__getitem__, default=None)):
            continue
        leads[form] = lead
        if not form.is_empty_along(lead):
            for name in form.datasets:
                if form.datasets[name].slots is not None:
                    (agreeing if _runs_along(form, name, lead) else differing)[name] += form.count
    # Items with no rows have a say only if no item has any.
    leads = {form: lead for form, lead in leads.items() if not (agreeing and form.is_empty_along(lead))}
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


def _ranking(forms: Sequence[CountedForm]) -> dict[str, int]:
    """Rank the arrays by their bytes in all items, with coordinates last."""
    weights = Counter[tuple[bool, str]]()
    for form in forms:
        for name, member in form.arrays.items():
            weights[member.marks.use == "coordinate", name] += form.nbytes[name]
    ordered = sorted(weights, key=lambda key: (key[0], -weights[key]))
    return {name: place for place, (_, name) in reversed(list(enumerate(ordered)))}


def _runs_along(form: CountedForm, name: str, lead: str) -> bool:
    """Whether a dataset is as long as `lead`, and is not declared to run along something else."""
    ours, theirs = form.datasets[name].marks, form.datasets[lead].marks
    if len({ours.axis, theirs.axis} - {""}) > 1:
        return False
    if ours.use in ("whole", "image") and theirs.use not in ("whole", "image"):
        return False
    return form.slot(name) == form.slot(lead)


def _varies(forms: Collection[CountedForm], name: str) -> bool:
    """Whether an array's length differs between items."""
    return len({length for form in forms if name in form.arrays for length in form.lengths(name)}) > 1


def _column_share(lengths: Lengths) -> float:
    """Return the columns' share of the bytes, not counting headers and the labels of their other axes."""
    inside = outside = 0
    for form, lead in lengths.leads.items():
        columns = [member for name, member in form.arrays.items() if name in lengths.columns]
        other_axes = {(slot,) for each in columns for slot in (each.slots or ())[1:] if slot != SINGLE_SLOT}
        is_long = max(form.lengths(lead)) > SHORT_AXIS
        for name, member in form.datasets.items():
            is_header = not member.slots and (
                form.is_empty_along(lead) or (is_long and is_text(member.element))
            )
            if name in lengths.columns:
                inside += form.nbytes[name]
            elif not (is_header or member.marks.use == "coordinate" or member.slots in other_axes):
                outside += form.nbytes[name]
    return inside / (inside + outside) if outside else 1
