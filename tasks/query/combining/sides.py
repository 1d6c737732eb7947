"""What `concat`, `zip` and `join` share: several inputs in one job, each read in its own way."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from shardmill.storage.columns.types import Schema, Type
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, SideInput, some_of
from shardmill.storage.naming import common_root, marks
from shardmill.storage.values import FLOAT
from shardmill.tasks.formats.dataset import load_dataset
from shardmill.tasks.inputs.finding import Choice
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import Query, with_reader
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probe, Probed, Reader, Reading, Rows, Split
from shardmill.tasks.readers.fills import common_fills
from shardmill.tasks.readers.row_sources import RowSources


def combined_choice(name: str, choices: Sequence[Choice], *, keeps_names: bool) -> Choice:
    """List the files of all sides, named from the folder above them unless they are to keep their names.

    A name that is taken gets a mark, as in `a.h5#2`.
    """
    root = (
        None if keeps_names else common_root(list({file.root for choice in choices for file in choice.files}))
    )
    files: list[InputFile] = []
    taken: set[str] = set()
    for number, (reader, found, *_) in enumerate(choices):
        for own in found:
            file = replace(own.under(root) if root else own, via=SideInput(number, reader, own, len(found)))
            marked = (replace(file, name=file.name + mark) for mark in marks(number + 1))
            file = next(each for each in marked if taken.isdisjoint(_names(each)))
            files.append(file)
            taken.update(_names(file))
    listed = {file.location for choice in choices for file in choice.files}
    others = [file for choice in choices for file in choice.passed_over if file.location not in listed]
    reasons = {file.location: choice.why_not(file) for choice in choices for file in choice.passed_over}
    return Choice(name, files, others, reasons)


def _names(file: InputFile) -> set[str]:
    """Return the names that a file takes up: its own, and those of a dataset's sources."""
    if file.via is None:
        return {file.name}
    own = file.via.file
    inner = load_dataset(own).catalog.sources if file.via.reader == "dataset" else _names(own)
    return {file.name, *(outer_name(file, name) for name in inner)}


def check_right_side(held: Sequence[InputFile], found: Sequence[InputFile]) -> None:
    """Refuse to extend a joined dataset if its right side has gained or lost a file."""
    if others := {file.name for file in held} ^ {file.name for file in found}:
        raise right_side_changed(sorted(others))


def right_side_changed(names: Sequence[str]) -> UsageError:
    """Make the error for an append or sync after these files of a join's right side have changed."""
    return UsageError(
        f"the right side of the join has changed ({some_of(names)}), and any row's match may have too: "
        "use --mode overwrite to replace all rows"
    )


def via(file: InputFile) -> SideInput:
    """Return how a file came into the combination."""
    assert file.via
    return file.via


def outer_name(file: InputFile, source: str) -> str:
    """Turn a side's name for a source into the name that the whole job knows it by."""
    folder, _, mark = (
        file.name.rpartition(via(file).file.name) if via(file).file.name else (file.name, "", "")
    )
    return folder + source + mark


def _renamed(file: InputFile, items: Iterable[Rows | Constant]) -> Iterator[Rows | Constant]:
    """Give the sources of a side's rows and constants the names that the whole job knows."""
    given: Sequence[str] = ()
    for item in items:
        if isinstance(item, Constant):
            yield item._replace(source=outer_name(file, item.source))
        elif isinstance(item.runs, RowSources):
            if item.runs.names is not given:
                given, names = item.runs.names, [outer_name(file, source) for source in item.runs.names]
            yield item._replace(runs=RowSources(names, item.runs.codes))
        else:
            yield item._replace(runs=[(outer_name(file, source), count) for source, count in item.runs])


def _inner(probed: Probed) -> Probed:
    """Return a probed file as its own side knows it."""
    return Probed(via(probed.file).file, probed.probes)


class CombinedReader(Reader):
    """Hands each file to the reader of its side."""

    def __init__(self, sides: Sequence[Query], open_side: Callable[..., Reader], *, reference: bool) -> None:
        super().__init__(ReadOptions(), reference=reference)
        self.sides, self._open_side = sides, open_side
        self._readers: dict[int, Reader] = {}

    def reader_of(self, file: InputFile) -> Reader:
        side = via(file).side
        if side not in self._readers:
            query = with_reader(self.sides[side], via(file).reader)
            self._readers[side] = self._open_side(query, reference=self.reference)
        return self._readers[side]

    def by_side(self, files: Sequence[Probed]) -> list[list[Probed]]:
        sides: list[list[Probed]] = [[] for _ in self.sides]
        for probed in files:
            sides[via(probed.file).side].append(probed)
        return sides

    def arrange_side(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        return self.reader_of(files[0].file).arrange([_inner(probed) for probed in files], earlier)

    def cut_side(self, probed: Probed, decision: bytes, size: int) -> Cut:
        """Cut a file as its own side does, given that side's decision."""
        return self.reader_of(probed.file).cut(_inner(probed), decision, size)

    def read_side(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        """Read a split as its own side does, and give its sources the names that the whole job knows."""
        return _renamed(file, self.reader_of(file).read(via(file).file, split, reading))

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        return self.reader_of(file).probe(via(file).file, section)

    def settle(self, types: frozenset[Type]) -> Type | None:
        """Settle on floats, whose casts are checked, if any side would. Text needs every side to agree."""
        settled = {reader.settle(types) for reader in self._readers.values()}
        return FLOAT if FLOAT in settled else settled.pop() if len(settled) == 1 else None

    def check_append(self, stored: Schema, wider: Schema) -> None:
        for reader in self._readers.values():
            reader.check_append(stored, wider)


def joined_layout(sentence: str, decision: bytes, layouts: Sequence[Layout | None]) -> Layout:
    """Make one layout out of those of the sides, whose own sentences become notes."""
    present = [(number, layout) for number, layout in enumerate(layouts, 1) if layout]
    notes = [
        f"Frame {number}: {text}" for number, layout in present for text in (layout.sentence, *layout.notes)
    ]
    roles = {(role.name, role.role): role for _, layout in present for role in layout.roles}
    fills = common_fills(layout.fills for _, layout in present)
    meanings = {name: each for _, layout in reversed(present) for name, each in layout.meanings.items()}
    return Layout(sentence, decision, tuple(roles.values()), tuple(notes), fills, meanings)
