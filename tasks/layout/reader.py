"""The reader for every format that is a tree of named arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from shardmill.storage.inputs import InputFile
from shardmill.tasks.layout import axes, conventions
from shardmill.tasks.layout.alignment.agreement import Agreement, column_fills, column_meanings
from shardmill.tasks.layout.arrange import Arranger
from shardmill.tasks.layout.blocks import encode
from shardmill.tasks.layout.cutting import Cutter, TreeSplit
from shardmill.tasks.layout.decision import decode_decision
from shardmill.tasks.layout.declarations import NO_STANDARD, Declarations
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.reading import TreeSplitRows
from shardmill.tasks.layout.remarks import complete_remarks
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.siblings import Finding, find_items, may_be_in_item
from shardmill.tasks.layout.survey import gather, regroup, surveyed
from shardmill.tasks.layout.variables import Variable, with_distinct_names
from shardmill.tasks.layout.walk import Section, Walk
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probe, Probed, Reader, Reading, Rows, Split
from shardmill.tasks.readers.tree import Tree

_TREE_SPLIT = msgspec.msgpack.Decoder(TreeSplit)


class TreeReader(Reader):
    """A reader that gets its rows from a `Tree`. A format subclasses it and sets `tree`."""

    tree: ClassVar[type[Tree]]
    skips_rows = True

    @functools.cached_property
    def _selection(self) -> Selection:
        return Selection(self.options)

    def open_tree(self, file: InputFile) -> Tree:
        """Open a file. A reader whose files come in several formats chooses among trees here."""
        return self.tree(file, reference=self.reference)

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        asked = msgspec.msgpack.decode(section, type=Section) if section else None
        with self.open_tree(file) as tree:

            def may_stop(group: str) -> bool:
                return asked is None and conventions.may_divide(tree, group, self.options)

            variables, sections = Walk(tree, self._selection).run(asked.paths if asked else [""], may_stop)
            variables, declarations = conventions.apply(tree, variables, self.options)
            remarks = complete_remarks(tree.remarks(), variables, self._selection)
        variables = with_distinct_names(variables)
        items, declined = self._guess_items(variables, asked)
        survey = gather(variables, items, self._selection)
        survey.declined, survey.declarations = declined, declarations
        return Probe(survey.nbytes, encode(survey), [encode(each) for each in sections], remarks)

    def _guess_items(self, variables: list[Variable], section: Section | None) -> Finding:
        if self.options.groups or self.options.rows != "auto":
            return Finding(Pattern.parse(self.options.groups))
        datasets = [each for each in variables if may_be_in_item(each)]
        if self._selection.globs:
            datasets = self._selection.likely_columns(datasets)
        return find_items(datasets, section.paths[0].count("/") + 1 if section and section.is_wide else 0)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        inputs, surveys = {each.file.name: each.file for each in files}, list(map(surveyed, files))
        agreement = Agreement(surveys, self.options, lambda name: self.open_tree(inputs[name]))
        arranger = Arranger(surveys, self.options, self._selection, agreement)
        if earlier and any(role.role == "column" for role in earlier.roles):
            layout = arranger.extend(earlier)
        else:
            layout = arranger.afresh()
        decision, nested = decode_decision(layout.decision), self.options.nest
        meanings = {} if self.options.align == "none" else column_meanings(decision, nested=nested)
        return msgspec.structs.replace(layout, fills=column_fills(decision, nested=nested), meanings=meanings)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        decided = decode_decision(decision)
        file = surveyed(probed)
        survey = regroup(file, decided.items, decided.decodings, self._selection)
        survey = axes.move_axes(survey, self.options.axis, decided.columns, self._selection)
        if decided.standard != NO_STANDARD:
            from shardmill.tasks.layout.alignment.conforming import Conformer

            conformer = Conformer(decided, file.declarations or Declarations(), self.options)
            survey = conformer.conform(survey, self._selection)
        cutter = Cutter(probed.file.name, decided, size, self._selection, self.tree)
        return cutter.cut(survey, nested=self.options.nest)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        with self.open_tree(file) as tree:
            reader = TreeSplitRows(
                axes.MovedAxes(tree), reading, nested=self.options.nest, reference=self.reference
            )
            yield from reader.read(file.name, _TREE_SPLIT.decode(split.detail))
