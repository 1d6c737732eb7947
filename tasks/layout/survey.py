"""What a probe found, sorted into units and the rest."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from shardmill.storage.files import natural_order
from shardmill.tasks.layout.blocks import Block, Contents, decode_form, pack, unpack
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.variables import STORED, Variable, name_of
from shardmill.tasks.layout.wishes import Wishes
from shardmill.tasks.sources.base import Probed

_BLOCK_UNITS = 1024
_BLOCK_VARIABLES = 16_384


class Survey(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A probe cannot know which units all the files will agree on, so it packs by its own best guess."""

    outside: Block  # One unit: the file, but for what is in `blocks`.
    blocks: list[Block] = []
    pattern: Pattern = Pattern()
    declined: Pattern = Pattern()

    @property
    def inside_bytes(self) -> int:
        return sum(unit.nbytes for block in self.blocks for unit in block.units)

    @property
    def nbytes(self) -> int:
        return self.inside_bytes + self.outside.units[0].nbytes


class SurveyedFile(NamedTuple):
    name: str
    surveys: list[Survey]


_natural_order = functools.lru_cache(maxsize=1024)(natural_order)
_SURVEY = msgspec.msgpack.Decoder(Survey)


def surveyed(probed: Probed) -> SurveyedFile:
    return SurveyedFile(probed.file.name, [_SURVEY.decode(probe.detail) for probe in probed.probes])


def gather(variables: Iterable[Variable], pattern: Pattern, wishes: Wishes) -> Survey:
    outside, units = _sort(variables, pattern, wishes)
    return Survey(pack([outside], wishes), _blocks(units, wishes), pattern)


def _sort(variables: Iterable[Variable], pattern: Pattern, wishes: Wishes) -> tuple[Contents, list[Contents]]:
    if not pattern:
        return Contents("", list(variables)), []
    found: dict[str | None, list[Variable]] = {None: []}
    unit = None
    for variable in variables:
        if unit is None or not (variable.path == unit or variable.path.startswith(f"{unit}/")):
            unit = pattern.unit_of(variable.path)
        found.setdefault(unit, []).append(variable)
    outside, units = found.pop(None), []
    for path, held in found.items():
        assert path is not None
        if any(each.stored and not wishes.of(each, each.path[len(path) + 1 :]).excluded for each in held):
            units.append(Contents(path, held))
        else:
            outside += held
    return Contents("", outside), units


def _blocks(units: list[Contents], wishes: Wishes) -> list[Block]:
    size = max(1, min(_BLOCK_UNITS, _BLOCK_VARIABLES // len(units[0].variables))) if units else 1
    return [pack(units[start : start + size], wishes) for start in range(0, len(units), size)]


def regroup(file: SurveyedFile, pattern: Pattern, undecoded: Collection[str], wishes: Wishes) -> Survey:
    """The whole file under the pattern that was chosen. Only what a probe guessed wrongly is packed again."""
    if len(file.surveys) == 1 and not undecoded and file.surveys[0].pattern == pattern:
        return file.surveys[0]
    fitting = [_fits(survey, pattern, undecoded) for survey in file.surveys]
    survey = _join(file.surveys, fitting, pattern, undecoded, wishes)
    if any(one.units[-1].path == other.units[0].path for one, other in itertools.pairwise(survey.blocks)):
        # Sections began inside a unit, so each has only some of it.
        return _join(file.surveys, [False] * len(fitting), pattern, undecoded, wishes)
    return survey


def _join(
    surveys: list[Survey], fitting: list[bool], pattern: Pattern, undecoded: Collection[str], wishes: Wishes
) -> Survey:
    outside: list[Variable] = []
    blocks: list[Block] = []
    for fits, pairs in itertools.groupby(zip(fitting, surveys, strict=True), lambda pair: pair[0]):
        run = [survey for _, survey in pairs]
        if fits:
            outside += variables_of([survey.outside for survey in run])
            blocks += (block for survey in run for block in survey.blocks)
            continue
        variables = variables_of([block for survey in run for block in (survey.outside, *survey.blocks)])
        variables.sort(key=_walk_order)
        rest, units = _sort(variables, pattern, wishes)
        outside += _undo(rest, undecoded).variables
        blocks += _blocks([_undo(unit, undecoded) for unit in units], wishes)
    return Survey(pack([Contents("", outside)], wishes), blocks, pattern)


def _walk_order(variable: Variable) -> list[Any]:
    """The columns of a table stay in its own order."""
    path = variable.path.removesuffix(variable.marks.label)
    return [_natural_order(name) for name in path.split("/") if name]


def variables_of(blocks: Sequence[Block]) -> list[Variable]:
    return [variable for block in blocks for unit in unpack(block) for variable in unit.variables]


def _fits(survey: Survey, pattern: Pattern, undecoded: Collection[str]) -> bool:
    forms = (form for block in (survey.outside, *survey.blocks) for form in block.forms)
    if undecoded and any(not _decoded_names(form).isdisjoint(undecoded) for form in forms):
        return False
    if survey.pattern == pattern:
        return True
    return all(
        pattern.unit_of(unit.path) == unit.path for block in survey.blocks for unit in block.units
    ) and not any(pattern.unit_of(member.path) for member in decode_form(survey.outside.forms[0]))


@functools.lru_cache(maxsize=4096)
def _decoded_names(form: bytes) -> frozenset[str]:
    members = decode_form(form)
    return frozenset(each.name for each in members if each.marks.convention and each.marks.meaning != STORED)


def _undo(unit: Contents, undecoded: Collection[str]) -> Contents:
    skip = len(unit.path) + bool(unit.path)
    variables = [
        each.decoder.undone(each).marked(meaning=STORED)
        if each.decoder and name_of(each.path[skip:], each.attribute) in undecoded
        else each
        for each in unit.variables
    ]
    return Contents(unit.path, variables)
