"""What a probe found, sorted into items and the rest."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from shardmill.tasks.layout.blocks import ItemBlock, UnpackedItem, decode_form, pack_items, unpack_items
from shardmill.tasks.layout.declarations import Declarations
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.variables import STORED, Variable, name_of, path_within
from shardmill.tasks.layout.walk import cached_natural_order
from shardmill.tasks.readers.base import Probed

Decodings: TypeAlias = tuple[tuple[str, str], ...]  # Names within an item, each with a `Marks.decoding`.

_BLOCK_ITEMS = 1024
_BLOCK_VARIABLES = 16_384


class Survey(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A file's variables, packed by item.

    A probe cannot know which items all the files will agree on, so it packs by its own guess, and `regroup`
    packs again if that was wrong.
    """

    outside: ItemBlock  # One item: the file, but for what is in `blocks`.
    blocks: list[ItemBlock] = []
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
    """A file's name, and the survey of each of its probes."""

    name: str
    surveys: list[Survey]

    @property
    def declarations(self) -> Declarations | None:
        """What all of the file's sections declare, if they declare anything."""
        found = [each.declarations for each in self.surveys if each.declarations]
        if len(found) < 2:
            return found[0] if found else None
        return Declarations(
            {name: each for section in found for name, each in section.variables.items()},
            {path: each for section in found for path, each in section.axes.items()},
        )


_SURVEY = msgspec.msgpack.Decoder(Survey)


def surveyed(probed: Probed) -> SurveyedFile:
    return SurveyedFile(probed.file.name, [_SURVEY.decode(probe.detail) for probe in probed.probes])


def gather(variables: Iterable[Variable], pattern: Pattern, selection: Selection) -> Survey:
    """Sort variables into the items of a pattern, and pack them."""
    outside, items = _sort(variables, pattern, selection)
    return Survey(pack_items([outside], selection), _blocks(items, selection), pattern)


def _sort(
    variables: Iterable[Variable], pattern: Pattern, selection: Selection
) -> tuple[UnpackedItem, list[UnpackedItem]]:
    """Sort variables into those outside every item, and those of each item."""
    if not pattern:
        return UnpackedItem("", list(variables)), []
    found: dict[str | None, list[Variable]] = {None: []}
    item = None
    for variable in variables:
        if item is None or not (variable.path == item or variable.path.startswith(f"{item}/")):
            item = pattern.item_of(variable.path)
        found.setdefault(item, []).append(variable)
    outside, items = found.pop(None), []
    for path, held in found.items():
        assert path is not None
        if any(
            each.stored and not selection.of(each, path_within(path, each.path)).excluded for each in held
        ):
            items.append(UnpackedItem(path, held))
        else:
            outside += held
    return UnpackedItem("", outside), items


def _blocks(items: list[UnpackedItem], selection: Selection) -> list[ItemBlock]:
    size = max(1, min(_BLOCK_ITEMS, _BLOCK_VARIABLES // len(items[0].variables))) if items else 1
    return [pack_items(items[start : start + size], selection) for start in range(0, len(items), size)]


def regroup(file: SurveyedFile, pattern: Pattern, decodings: Decodings, selection: Selection) -> Survey:
    """Join a file's surveys under the chosen pattern, packing again only those that guessed another.

    A dataset that `decodings` names takes that decoding, if it is "as stored" or is its latent one.
    """
    fitting = [_fits(survey, pattern, decodings) for survey in file.surveys]
    if fitting == [True] and file.surveys[0].pattern == pattern:
        return file.surveys[0]
    survey = _join(file.surveys, fitting, pattern, decodings, selection)
    if any(one.items[-1].path == other.items[0].path for one, other in itertools.pairwise(survey.blocks)):
        # Sections began inside an item, so each has only some of it.
        return _join(file.surveys, [False] * len(fitting), pattern, decodings, selection)
    return survey


def _join(
    surveys: list[Survey],
    fitting: list[bool],
    pattern: Pattern,
    decodings: Decodings,
    selection: Selection,
) -> Survey:
    """Join surveys into one, unpacking and sorting anew those that are not `fitting`."""
    outside: list[Variable] = []
    blocks: list[ItemBlock] = []
    for fits, pairs in itertools.groupby(zip(fitting, surveys, strict=True), lambda pair: pair[0]):
        run = [survey for _, survey in pairs]
        if fits:
            outside += _variables_of([survey.outside for survey in run])
            blocks += (block for survey in run for block in survey.blocks)
            continue
        variables = _variables_of([block for survey in run for block in (survey.outside, *survey.blocks)])
        variables.sort(key=_walk_order)
        rest, items = _sort(variables, pattern, selection)
        outside += _redecode(rest, decodings).variables
        blocks += _blocks([_redecode(item, decodings) for item in items], selection)
    return Survey(pack_items([UnpackedItem("", outside)], selection), blocks, pattern)


def _walk_order(variable: Variable) -> list[Any]:
    """Sort variables as the walk found them, keeping the columns of a table in the table's order."""
    path = variable.path.removesuffix(variable.marks.label)
    return [cached_natural_order(name) for name in path.split("/") if name]


def _variables_of(blocks: Sequence[ItemBlock]) -> list[Variable]:
    return [variable for block in blocks for item in unpack_items(block) for variable in item.variables]


def _fits(survey: Survey, pattern: Pattern, decodings: Decodings) -> bool:
    """Whether a survey is already packed as `regroup` would pack it."""
    blocks = (survey.outside, *survey.blocks)
    if decodings and any(_must_redecode(form, decodings) for block in blocks for form in block.forms):
        return False
    if survey.pattern == pattern:
        return True
    return all(
        pattern.item_of(item.path) == item.path for block in survey.blocks for item in block.items
    ) and not any(pattern.item_of(member.path) for member in decode_form(survey.outside.forms[0]))


@functools.lru_cache(maxsize=4096)
def _must_redecode(form: bytes, decodings: Decodings) -> bool:
    wanted = dict(decodings)
    return any(
        wanted.get(each.name) == each.marks.latent_decoding
        or (wanted.get(each.name) == STORED != each.marks.decoding and each.marks.convention)
        for each in decode_form(form)
    )


def _redecode(item: UnpackedItem, decodings: Decodings) -> UnpackedItem:
    if not (wanted := dict(decodings)):
        return item

    def redecoded(variable: Variable) -> Variable:
        decoding = wanted.get(name_of(path_within(item.path, variable.path), variable.attribute))
        if decoding == STORED and variable.decoder:
            return variable.decoder.undone(variable).marked(decoding=STORED)
        if decoding == variable.marks.latent_decoding:
            from shardmill.tasks.layout.conventions.indexes import as_one_row

            return as_one_row(variable)
        return variable

    return UnpackedItem(item.path, list(map(redecoded, item.variables)))
