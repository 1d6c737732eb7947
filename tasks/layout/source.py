"""The source for every format that is a tree of named arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from shardmill.storage.files import InputFile
from shardmill.tasks.layout import conventions
from shardmill.tasks.layout.arrange import Arranger
from shardmill.tasks.layout.blocks import encode
from shardmill.tasks.layout.cutting import Cutter, Portion
from shardmill.tasks.layout.decision import decode_decision
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.reading import PortionReader
from shardmill.tasks.layout.siblings import Finding, find_units, may_be_in_unit
from shardmill.tasks.layout.survey import gather, regroup, surveyed
from shardmill.tasks.layout.variables import Variable, with_distinct_names
from shardmill.tasks.layout.walk import Section, Walk
from shardmill.tasks.layout.wishes import Wishes
from shardmill.tasks.sources.base import Constant, Cut, Layout, Probe, Probed, Reading, Rows, Source, Split
from shardmill.tasks.sources.tree import Tree

_PORTION = msgspec.msgpack.Decoder(Portion)


class TreeSource(Source):
    tree: ClassVar[type[Tree]]

    @functools.cached_property
    def _wishes(self) -> Wishes:
        return Wishes(self.options)

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        part = msgspec.msgpack.decode(section, type=Section) if section else None
        with self.tree(file, reference=self.reference) as tree:

            def may_stop(group: str) -> bool:
                return part is None and (self.options.raw or conventions.may_divide(tree, group))

            variables, sections = Walk(tree, self._wishes).run(part.paths if part else [""], may_stop)
            if not self.options.raw:
                variables = conventions.apply(tree, variables)
        variables = with_distinct_names(variables)
        units, declined = self._guess_units(variables, part)
        survey = gather(variables, units, self._wishes)
        survey.declined = declined
        return Probe(survey.nbytes, encode(survey), [encode(each) for each in sections])

    def _guess_units(self, variables: list[Variable], section: Section | None) -> Finding:
        if self.options.groups or self.options.rows != "auto":
            return Finding(Pattern.parse(self.options.groups))
        datasets = [each for each in variables if may_be_in_unit(each)]
        if self._wishes.globs:
            datasets = self._wishes.likely_columns(datasets)
        return find_units(datasets, section.paths[0].count("/") + 1 if section and section.is_crowd else 0)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        arranger = Arranger([surveyed(probed) for probed in files], self.options, self._wishes)
        if earlier and any(role.role == "column" for role in earlier.roles):
            return arranger.extend(earlier)
        return arranger.afresh()

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        decided = decode_decision(decision)
        survey = regroup(surveyed(probed), decided.units, decided.undecoded, self._wishes)
        cutter = Cutter(probed.file.name, decided, size, self._wishes, self.tree)
        return cutter.cut(survey, nested=self.options.nest)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        with self.tree(file, reference=self.reference) as tree:
            reader = PortionReader(tree, reading, nested=self.options.nest, reference=self.reference)
            yield from reader.read(file.name, _PORTION.decode(split.detail))
