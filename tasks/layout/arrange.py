"""Decide what a row is from the surveys of all files, whatever their order."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout import describe, proposals, rules
from shardmill.tasks.layout.blocks import decode_form, encode
from shardmill.tasks.layout.decision import Decision, decode_decision
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.selection import Selection, lineage, nothing_matches
from shardmill.tasks.layout.shapes import Cohort, count_forms
from shardmill.tasks.layout.survey import Survey, SurveyedFile, regroup
from shardmill.tasks.layout.variables import ANY_MEANING, STORED
from shardmill.tasks.readers.base import Layout


class Shapes(NamedTuple):
    pattern: Pattern
    surveys: list[Survey]
    items: list[Cohort]
    outside: list[Cohort]  # Of files, if they are not the items.
    are_siblings: bool = False


class Arranger:
    def __init__(self, files: Sequence[SurveyedFile], options: ReadOptions, selection: Selection) -> None:
        self._files = sorted(files, key=lambda file: file.name)
        self._options, self._selection = options, selection

    def afresh(self) -> Layout:
        options = self._options
        is_free = options.rows == "auto" and not options.groups
        shapes = self._find_items() if is_free else self._count(Pattern.parse(options.groups))
        self._check_options(shapes)
        if undecoded := _disputed(shapes.items):
            shapes = self._count(shapes.pattern, undecoded)._replace(are_siblings=shapes.are_siblings)
        decision = self._choose_rows(shapes, is_free)
        decision = _with_marks(shapes.items, decision, dict.fromkeys(undecoded, STORED))
        self._check_columns(shapes, decision)
        hints = describe.other_readings(decision, shapes.items) if is_free else []
        return Layout(
            describe.sentence(decision, shapes.items),
            encode(decision),
            tuple(describe.roles(decision, shapes.items, shapes.outside)),
            (*hints, *describe.notes([*shapes.items, *shapes.outside])),
        )

    def _check_columns(self, shapes: Shapes, decision: Decision) -> None:
        """Files with no data give a dataset with no rows, but options that leave no column are a mistake."""
        if any("column" in decision.roles(cohort.members, is_item=True) for cohort in shapes.items):
            return
        if not decision.whole and any(cohort.datasets for cohort in shapes.items):
            raise UsageError("no dataset has an axis to cut into rows: use --rows whole")
        if self._selection.globs:
            raise UsageError("no column is left: widen --include, or narrow --exclude and --constant")

    def _choose_rows(self, shapes: Shapes, is_free: bool) -> Decision:
        cohorts, blank = shapes.items, Decision(shapes.pattern)
        if is_free and not shapes.are_siblings:
            return rules.choose_rows(cohorts, blank)
        if self._options.rows == "whole" or (is_free and not rules.declares_rows(cohorts)):
            return rules.as_whole(cohorts, blank)
        lengths = rules.find_lengths(cohorts)
        if self._options.rows == "auto" and not lengths.leads:
            return rules.as_whole(cohorts, blank)
        decision = replace(blank, mains=tuple(dict.fromkeys(lengths.leads.values())))
        return rules.as_slices(cohorts, decision, lengths.columns)

    def extend(self, earlier: Layout) -> Layout:
        """Names that are new get a role, and all else stays."""
        decision = decode_decision(earlier.decision)
        named = {role.name for role in earlier.roles} | decision.columns

        def is_settled(name: str) -> bool:
            return name in named or describe.collapsed(name) in named

        shapes = self._count(decision.items, decision.undecoded)
        meanings = dict(decision.meanings)
        if undecoded := _disputed(shapes.items) - named:
            meanings |= dict.fromkeys(undecoded, STORED)
            shapes = self._count(decision.items, decision.undecoded | undecoded)
        cohorts = shapes.items
        if decision.mains and self._options.rows == "auto":
            cohorts, mains = rules.find_kin(cohorts, decision.mains, named)
            decision = replace(decision, mains=mains)
        if decision.whole:
            mixed = rules.as_whole(cohorts, decision).demoted - named
            decision = replace(decision, demoted=decision.demoted | mixed)
        else:
            lengths = rules.find_lengths(cohorts, decision.columns, is_settled)
            leads = [
                lead
                for cohort, lead in lengths.leads.items()
                if cohort.arrays.keys().isdisjoint(decision.mains)
            ]
            decision = replace(
                decision, columns=lengths.columns, mains=(*decision.mains, *dict.fromkeys(leads))
            )
        decision = _with_marks(cohorts, decision, meanings, named)
        fresh = [
            role for role in describe.roles(decision, cohorts, shapes.outside) if not is_settled(role.name)
        ]
        notes = dict.fromkeys([*earlier.notes, *describe.notes([*cohorts, *shapes.outside])])
        return Layout(earlier.sentence, encode(decision), (*earlier.roles, *fresh), tuple(notes))

    def _count(self, pattern: Pattern, undecoded: Collection[str] = ()) -> Shapes:
        surveys = [regroup(file, pattern, undecoded, self._selection) for file in self._files]
        named = list(zip((file.name for file in self._files), surveys, strict=True))
        files = count_forms((name, [survey.outside]) for name, survey in named)
        if not pattern:
            return Shapes(pattern, surveys, files, [])
        return Shapes(pattern, surveys, count_forms((name, survey.blocks) for name, survey in named), files)

    def _find_items(self) -> Shapes:
        for pattern in proposals.sibling_patterns(self._files):
            shapes = self._count(pattern)
            if pattern.segments[-1] == "*" and (
                unlike := proposals.unlike_items(shapes.items, shapes.surveys)
            ):
                shapes = self._count(replace(pattern, but=pattern.but | unlike))
            if proposals.hold_most(shapes.items, shapes.surveys) and not proposals.are_wide_tables(
                shapes.surveys
            ):
                return shapes._replace(are_siblings=True)
        shapes = self._count(Pattern())
        wrapper = proposals.wrapper_pattern(shapes.items)
        return self._count(wrapper) if wrapper else shapes

    def _check_options(self, shapes: Shapes) -> None:
        members = [member for cohort in (*shapes.items, *shapes.outside) for member in cohort.members]
        if self._options.groups and not shapes.items and not any(map(self._is_in_item, shapes.surveys)):
            paths = [above for member in members for above in reversed(list(lineage(member.path)))]
            raise nothing_matches("groups", self._options.groups, [*map(describe.collapsed, paths), *paths])
        if self._selection.globs:
            matched = {place for member in members for place in member.selected.globs}
            names = sorted(members, key=lambda member: member.attribute is not None)
            self._selection.check(matched, [each.name for each in names if each.marks.use != "bookkeeping"])

    @staticmethod
    def _is_in_item(survey: Survey) -> bool:
        """Whether anything matches, though it was excluded."""
        return any(survey.pattern.item_of(member.path) for member in decode_form(survey.outside.forms[0]))


def _disputed(cohorts: Sequence[Cohort]) -> frozenset[str]:
    """The datasets that do not mean the same in every item."""
    seen: dict[str, set[str]] = {}
    for cohort in cohorts:
        for member in cohort.members:
            if member.attribute is None and member.is_kept and member.marks.meaning != ANY_MEANING:
                seen.setdefault(member.name, set()).add(member.marks.meaning)
    return frozenset(name for name, meanings in seen.items() if len(meanings) > 1)


def _with_marks(
    cohorts: Sequence[Cohort], decision: Decision, known: dict[str, str], settled: Collection[str] = ()
) -> Decision:
    """Record what each column means and how its axes are ordered, which later files must keep to."""
    meanings: dict[str, str] = {}
    orders = Counter[tuple[str, tuple[str, ...]]]()
    for cohort in cohorts:
        for member, role in zip(cohort.members, decision.roles(cohort.members, is_item=True), strict=True):
            if role not in ("column", "attached") or member.name in settled:
                continue
            if member.marks.meaning not in ("", ANY_MEANING):
                meanings[member.name] = member.marks.meaning
            if len(member.marks.axes) > 1:
                orders[member.name, member.marks.axes] += cohort.count
    axes = dict(order for order, _ in reversed(orders.most_common())) | dict(decision.axes)
    return replace(
        decision, meanings=tuple(sorted((meanings | known).items())), axes=tuple(sorted(axes.items()))
    )
