"""What a probe found, sorted into items and the rest."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from shardmill.storage.inputs import natural_order
from shardmill.tasks.layout.blocks import Block, Contents, decode_form, pack, unpack
from shardmill.tasks.layout.declarations import Declarations
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.variables import STORED, Variable, name_of
from shardmill.tasks.readers.base import Probed

_BLOCK_ITEMS = 1024
_BLOCK_VARIABLES = 16_384


class Survey(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A file's variables, packed by item.

    A probe cannot know which items all the files will agree on, so it packs by its own guess, and `regroup`
    packs again if that was wrong.
    """

    outside: Block  # One item: the file, but for what is in `blocks`.
    blocks: list[Block] = []
    pattern: Pattern = Pattern()
    declined: Pattern = Pattern()
    declarations: Declarations | None = None  # Only in a probe's own survey.

    @property
    def inside_bytes(self) -> int:
        return sum(item.nbytes for block in self.blocks for item in block.items)

    @property
    def nbytes(self) -> int:
        return self.inside_bytes + self.outside.items[0].nbytes


class SurveyedFile(NamedTuple):
    name: str
    surveys: list[Survey]

    @property
    def declarations(self) -> Declarations:
        return Declarations.of_sections([each.declarations for each in self.surveys if each.declarations])


_natural_order = functools.lru_cache(maxsize=1024)(natural_order)
_SURVEY = msgspec.msgpack.Decoder(Survey)


def surveyed(probed: Probed) -> SurveyedFile:
    return SurveyedFile(probed.file.name, [_SURVEY.decode(probe.detail) for probe in probed.probes])


def gather(variables: Iterable[Variable], pattern: Pattern, selection: Selection) -> Survey:
    """Sort variables into the items of a pattern, and pack them."""
    outside, items = _sort(variables, pattern, selection)
    return Survey(pack([outside], selection), _blocks(items, selection), pattern)


def _sort(
    variables: Iterable[Variable], pattern: Pattern, selection: Selection
) -> tuple[Contents, list[Contents]]:
    if not pattern:
        return Contents("", list(variables)), []
    found: dict[str | None, list[Variable]] = {None: []}
    item = None
    for variable in variables:
        if item is None or not (variable.path == item or variable.path.startswith(f"{item}/")):
            item = pattern.item_of(variable.path)
        found.setdefault(item, []).append(variable)
    outside, items = found.pop(None), []
    for path, held in found.items():
        assert path is not None
        if any(each.stored and not selection.of(each, each.path[len(path) + 1 :]).excluded for each in held):
            items.append(Contents(path, held))
        else:
            outside += held
    return Contents("", outside), items


def _blocks(items: list[Contents], selection: Selection) -> list[Block]:
    size = max(1, min(_BLOCK_ITEMS, _BLOCK_VARIABLES // len(items[0].variables))) if items else 1
    return [pack(items[start : start + size], selection) for start in range(0, len(items), size)]


def regroup(file: SurveyedFile, pattern: Pattern, undecoded: Collection[str], selection: Selection) -> Survey:
    """Join a file's surveys under the chosen pattern, packing again only those that guessed another.

    The datasets named in `undecoded` lose their decoding.
    """
    if len(file.surveys) == 1 and not undecoded and file.surveys[0].pattern == pattern:
        return file.surveys[0]
    fitting = [_fits(survey, pattern, undecoded) for survey in file.surveys]
    survey = _join(file.surveys, fitting, pattern, undecoded, selection)
    if any(one.items[-1].path == other.items[0].path for one, other in itertools.pairwise(survey.blocks)):
        # Sections began inside an item, so each has only some of it.
        return _join(file.surveys, [False] * len(fitting), pattern, undecoded, selection)
    return survey


def _join(
    surveys: list[Survey],
    fitting: list[bool],
    pattern: Pattern,
    undecoded: Collection[str],
    selection: Selection,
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
        rest, items = _sort(variables, pattern, selection)
        outside += _undo(rest, undecoded).variables
        blocks += _blocks([_undo(item, undecoded) for item in items], selection)
    return Survey(pack([Contents("", outside)], selection), blocks, pattern)


def _walk_order(variable: Variable) -> list[Any]:
    """Sort variables as the walk found them, keeping the columns of a table in the table's order."""
    path = variable.path.removesuffix(variable.marks.label)
    return [_natural_order(name) for name in path.split("/") if name]


def variables_of(blocks: Sequence[Block]) -> list[Variable]:
    return [variable for block in blocks for item in unpack(block) for variable in item.variables]


def _fits(survey: Survey, pattern: Pattern, undecoded: Collection[str]) -> bool:
    """Whether a survey is already packed as `regroup` would pack it."""
    forms = (form for block in (survey.outside, *survey.blocks) for form in block.forms)
    if undecoded and any(not _decoded_names(form).isdisjoint(undecoded) for form in forms):
        return False
    if survey.pattern == pattern:
        return True
    return all(
        pattern.item_of(item.path) == item.path for block in survey.blocks for item in block.items
    ) and not any(pattern.item_of(member.path) for member in decode_form(survey.outside.forms[0]))


@functools.lru_cache(maxsize=4096)
def _decoded_names(form: bytes) -> frozenset[str]:
    members = decode_form(form)
    return frozenset(each.name for each in members if each.marks.convention and each.marks.meaning != STORED)


def _undo(item: Contents, undecoded: Collection[str]) -> Contents:
    """Return an item with the datasets named in `undecoded` as they are stored."""
    skip = len(item.path) + bool(item.path)
    variables = [
        each.decoder.undone(each).marked(meaning=STORED)
        if each.decoder and name_of(each.path[skip:], each.attribute) in undecoded
        else each
        for each in item.variables
    ]
    return Contents(item.path, variables)
