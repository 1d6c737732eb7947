"""Decide what a row is from the surveys of all files, whatever their order."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout import axes, describe, proposals, rules
from shardmill.tasks.layout.alignment.agreement import Agreement
from shardmill.tasks.layout.blocks import decode_form, encode
from shardmill.tasks.layout.decision import Decision, decode_decision
from shardmill.tasks.layout.forms import CountedForm, count_forms
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.selection import Selection, lineage, nothing_matches
from shardmill.tasks.layout.survey import Survey, SurveyedFile, regroup
from shardmill.tasks.layout.variables import ANY_DECODING, STORED
from shardmill.tasks.readers.base import Layout


class Grouping(NamedTuple):
    """All the files, with their contents grouped into items by one pattern."""

    pattern: Pattern
    surveys: list[Survey]
    items: list[CountedForm]
    outside: list[CountedForm]  # What lies outside the items, in each file.
    are_siblings: bool = False  # The items were found as like siblings.


class Arranger:
    """Makes the layout of one job from its surveyed files."""

    def __init__(
        self, files: Sequence[SurveyedFile], options: ReadOptions, selection: Selection, agreement: Agreement
    ) -> None:
        self._agreement = agreement
        self._files = sorted(files, key=lambda file: file.name)
        self._options, self._selection = options, selection

    def afresh(self) -> Layout:
        """Decide the layout of a new dataset."""
        options = self._options
        is_auto = options.rows == "auto" and not options.groups
        grouping = self._find_items() if is_auto else self._group(Pattern.parse(options.groups))
        self._check_options(grouping)
        if decodings := _reconciled_decodings(grouping.items):
            grouping = self._group(grouping.pattern, decodings)._replace(are_siblings=grouping.are_siblings)
        decision = self._choose_rows(self._along_rows(grouping), is_auto and options.axis is None)
        grouping = self._along_rows(grouping, decision.columns)
        decision = _with_decodings_and_axes(grouping.items, decision, decodings)
        self._check_columns(grouping, decision)
        surveys = dict(zip((file.name for file in self._files), grouping.surveys, strict=True))
        decision = self._agreement.settle(decision, grouping.items)
        decision = self._agreement.allow_missing_words(decision, grouping.items, surveys)
        hints = describe.other_readings(decision, grouping.items, options)
        return Layout(
            describe.sentence(decision, grouping.items, options.axis),
            encode(decision),
            tuple(describe.roles(decision, grouping.items, grouping.outside)),
            (*hints, *describe.notes([*grouping.items, *grouping.outside]), *self._agreement.notes),
        )

    def _check_columns(self, grouping: Grouping, decision: Decision) -> None:
        """Refuse options that leave no column. Files with no data are no error, and give no rows."""
        if any(decision.members_as(form.members, "column") for form in grouping.items):
            return
        if not decision.whole and any(form.datasets for form in grouping.items):
            raise UsageError("no dataset has an axis to cut into rows: use --rows whole")
        if self._selection.globs:
            raise UsageError("no column is left: widen --include, or narrow --exclude and --constant")

    def _choose_rows(self, grouping: Grouping, is_auto: bool) -> Decision:
        """Decide whether the items are cut into rows, and which of their datasets are columns."""
        forms, blank = grouping.items, Decision(grouping.pattern)
        if is_auto and not grouping.are_siblings:
            return rules.choose_rows(forms, blank, self._options)
        if self._options.rows == "whole" or (is_auto and not rules.declares_rows(forms)):
            return rules.as_whole(forms, blank)
        lengths = rules.without_coincidences(rules.find_lengths(forms), self._options)
        if self._options.rows == "auto" and not lengths.leads:
            return rules.as_whole(forms, blank)
        decision = replace(blank, mains=tuple(dict.fromkeys(lengths.leads.values())))
        return rules.as_slices(forms, decision, lengths.columns)

    def extend(self, earlier: Layout) -> Layout:
        """Add files to an existing layout: new names get a role, and every earlier choice stays."""
        decision = decode_decision(earlier.decision)
        named = {role.name for role in earlier.roles} | decision.columns

        def is_settled(name: str) -> bool:
            return name in named or describe.collapsed(name) in named

        decodings = dict(decision.decodings)
        grouping = self._group(decision.items, decodings)
        reconciled = _reconciled_decodings(grouping.items)
        if new_names := reconciled.keys() - named:
            decodings |= {name: reconciled[name] for name in new_names}
            grouping = self._group(decision.items, decodings)
        forms = self._along_rows(grouping).items
        if decision.mains and self._options.rows == "auto":
            forms, mains = rules.find_related(forms, decision.mains, named)
            decision = replace(decision, mains=mains)
        if decision.whole:
            mixed = rules.as_whole(forms, decision).demoted - named
            decision = replace(decision, demoted=decision.demoted | mixed)
        else:
            lengths = rules.find_lengths(forms, decision.columns, is_settled)
            leads = [
                lead for form, lead in lengths.leads.items() if form.arrays.keys().isdisjoint(decision.mains)
            ]
            decision = replace(
                decision, columns=lengths.columns, mains=(*decision.mains, *dict.fromkeys(leads))
            )
        if (moved := self._along_rows(grouping, decision.columns)) is not grouping:
            names = {form.example for form in forms}
            forms = [form for form in moved.items if form.example in names]
        decision = _with_decodings_and_axes(forms, decision, decodings, named)
        decision = self._agreement.settle(decision, forms, named)
        fresh = [
            role for role in describe.roles(decision, forms, grouping.outside) if not is_settled(role.name)
        ]
        notes = dict.fromkeys(
            [*earlier.notes, *describe.notes([*forms, *grouping.outside]), *self._agreement.notes]
        )
        return Layout(earlier.sentence, encode(decision), (*earlier.roles, *fresh), tuple(notes))

    def _group(self, pattern: Pattern, decodings: dict[str, str] | None = None) -> Grouping:
        """Group every file by a pattern, and give datasets these decodings as `regroup` does."""
        pairs = tuple((decodings or {}).items())
        return self._counted(
            pattern, [regroup(each, pattern, pairs, self._selection) for each in self._files]
        )

    def _along_rows(self, grouping: Grouping, columns: Collection[str] | None = None) -> Grouping:
        """Move the row axis to the front of these columns, or by default of all that might be columns."""
        axis = self._options.axis
        if axis is None and not any(axes.declares_axis(form.encoded) for form in grouping.items):
            return grouping
        surveys = [axes.move_axes(survey, axis, columns, self._selection) for survey in grouping.surveys]
        return self._counted(grouping.pattern, surveys)._replace(are_siblings=grouping.are_siblings)

    def _counted(self, pattern: Pattern, surveys: list[Survey]) -> Grouping:
        named = list(zip((file.name for file in self._files), surveys, strict=True))
        files = count_forms((name, [survey.outside]) for name, survey in named)
        if not pattern:
            return Grouping(pattern, surveys, files, [])
        return Grouping(pattern, surveys, count_forms((name, survey.blocks) for name, survey in named), files)

    def _find_items(self) -> Grouping:
        """Group the files by the first proposed pattern that fits them, or else take each file as an item."""
        for pattern in proposals.sibling_patterns(self._files):
            grouping = self._group(pattern)
            if pattern.segments[-1] == "*" and (
                unlike := proposals.unlike_items(grouping.items, grouping.surveys)
            ):
                grouping = self._group(replace(pattern, but=pattern.but | unlike))
            if proposals.hold_most(grouping.items, grouping.surveys) and not proposals.are_wide_tables(
                grouping.surveys
            ):
                return grouping._replace(are_siblings=True)
        grouping = self._group(Pattern())
        wrapper = proposals.wrapper_pattern(grouping.items)
        return self._group(wrapper) if wrapper else grouping

    def _check_options(self, grouping: Grouping) -> None:
        """Refuse a pattern, an axis or a glob that matches nothing."""
        members = [member for form in (*grouping.items, *grouping.outside) for member in form.members]
        if self._options.groups and not grouping.items and not any(map(self._is_in_item, grouping.surveys)):
            paths = [above for member in members for above in reversed(list(lineage(member.path)))]
            raise nothing_matches("groups", self._options.groups, [*map(describe.collapsed, paths), *paths])
        if self._options.axis is not None:
            axes.check_axis(self._options, grouping.items)
        if self._selection.globs:
            matched = {place for member in members for place in member.selected.globs}
            names = sorted(members, key=lambda member: member.attribute is not None)
            self._selection.check(matched, [each.name for each in names if each.marks.use != "bookkeeping"])

    @staticmethod
    def _is_in_item(survey: Survey) -> bool:
        """Whether the pattern matches anything in a file, even something that was excluded."""
        return any(survey.pattern.item_of(member.path) for member in decode_form(survey.outside.forms[0]))


def _reconciled_decodings(forms: Sequence[CountedForm]) -> dict[str, str]:
    """Choose a decoding for each dataset whose items differ in it: one that all can take, or "as stored"."""
    seen: dict[str, set[tuple[str, str]]] = {}
    for form in forms:
        for member in form.members:
            marks = member.marks
            if member.attribute is None and member.is_kept and marks.decoding != ANY_DECODING:
                seen.setdefault(member.name, set()).add(
                    (marks.decoding, marks.latent_decoding or marks.decoding)
                )
    chosen = {}
    for name, pairs in seen.items():
        own, possible = map(set, zip(*pairs, strict=True))
        if len(own) > 1:
            chosen[name] = possible.pop() if len(possible) == 1 else STORED
    return chosen


def _with_decodings_and_axes(
    forms: Sequence[CountedForm], decision: Decision, known: dict[str, str], settled: Collection[str] = ()
) -> Decision:
    """Record each column's decoding and the order of its axes, which later files must keep to."""
    decodings: dict[str, str] = {}
    orders = Counter[tuple[str, tuple[str, ...]]]()
    for form in forms:
        for member in decision.members_as(form.members, "column", "attached"):
            if member.name in settled:
                continue
            if member.marks.decoding not in ("", ANY_DECODING):
                decodings[member.name] = member.marks.decoding
            if len(member.marks.axes) > 1:
                orders[member.name, member.marks.axes] += form.count
    usual = dict(order for order, _ in reversed(orders.most_common())) | dict(decision.axes)
    return replace(
        decision, decodings=tuple(sorted((decodings | known).items())), axes=tuple(sorted(usual.items()))
    )
