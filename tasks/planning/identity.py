"""Tell which of the files that a run has found are those that the dataset already holds."""

import functools
import itertools
from collections.abc import Callable, Sequence
from os.path import realpath
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from shardmill.storage.evidence import WHOLE_CHECKSUM_BYTES, checksum_of, current_state
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import is_url
from shardmill.tasks.inputs.addresses import reader_of_url

# Whether a file gives the very rows that the dataset holds under its name. This may read all of it.
SameRows: TypeAlias = Callable[[InputFile], bool]
# An input's sides in a combined job, and its location.
Place: TypeAlias = tuple[tuple[int, ...], str]

# What a moved file may share with its record besides its size and checksum. The surest is tried on all files
# first, so that identical files keep their own names.
_CLUES: tuple[Callable[[InputFile], object], ...] = (
    lambda file: (_path(file), file.own.stamp),
    lambda file: _path(file),
    lambda file: file.own.stamp,
    lambda file: _path(file).rpartition("/")[2],
    lambda _: None,
)
_MOST_TRIES = 8  # For each clue, as a try may read the whole file.


class Match(NamedTuple):
    """A held file, and the found one that is the same file or its new version."""

    held: InputFile
    found: InputFile  # As the listing names it.
    is_same: bool


def match_files(held: Sequence[InputFile], found: Sequence[InputFile], same_rows: SameRows) -> list[Match]:
    """Pair held files with found ones. A found file with no pair is new, and a held one with none is gone.

    Equal contents in the same place come first, then equal contents that have moved. Only then is another
    file in the same place taken for a change, so a file that was moved aside for a new one is followed.
    """
    matcher = _Matcher(held, found, same_rows)
    matcher.pair_in_place(is_same=True)
    if matcher.held and matcher.found:
        matcher.pair_moved()
        matcher.pair_in_place(is_same=False)
        matcher.pair_in_moved_folders()
    return matcher.matches


def place_of(file: InputFile) -> Place:
    return file.sides, file.own.location


def updated_record(held: InputFile, found: InputFile) -> InputFile:
    """Update the record of a held file that is found unchanged with its present place, time and inode."""
    own = replace(found.own, checksum=held.own.checksum, needs=held.own.needs)
    if own.needs:
        needs = tuple(
            replace(need, file=replace(current_state(file), root=need.file.root, checksum=file.checksum))
            for need, file in zip(own.needs, own.needed_files(), strict=True)
        )
        own = replace(own, needs=needs)
    return found.with_own(own).named_like(held)


class _Matcher:
    def __init__(self, held: Sequence[InputFile], found: Sequence[InputFile], same_rows: SameRows) -> None:
        # Those with no pair yet. Held files go by name, since two may have had one place in turn.
        self.held = {file.name: file for file in held}
        self.found = {place_of(file): file for file in found}
        self.matches: list[Match] = []
        self._places = frozenset(self.found)
        self._same_rows = functools.cache(same_rows)
        self._checksum = functools.cache(_checksum)

    def _pair(self, held: InputFile, found: InputFile, *, is_same: bool) -> None:
        self.matches.append(Match(self.held.pop(held.name), self.found.pop(place_of(found)), is_same))

    def pair_in_place(self, *, is_same: bool) -> None:
        for held in reversed(list(self.held.values())):  # A place belongs to the latest file that had it.
            found = self.found.get(place_of(held))
            if found and (not is_same or self._is_same(held, found)):
                self._pair(held, found, is_same=is_same)

    def pair_moved(self) -> None:
        """Pair files of equal contents in different places. What a server lists does not move."""
        sizes = {file.own.size for file in self.found.values()}
        candidates = [
            file
            for file in self.held.values()
            if file.own.size in sizes and not reader_of_url(file.own.address)
        ]
        sizes = {file.own.size for file in candidates if file.own.checksum}
        checksums = {
            at: self._checksum(file.own) for at, file in self.found.items() if file.own.size in sizes
        }
        for clue in _CLUES:
            index: dict[object, dict[str, InputFile]] = {}
            for held in candidates:
                if held.name in self.held and (clue is _CLUES[0] or not held.own.address):
                    traits = held.sides, held.own.size, clue(held), held.own.checksum
                    index.setdefault(traits, {})[held.name] = held
            for place, found in list(self.found.items()):
                key = found.sides, found.own.size, clue(found)
                alike = index.get((*key, checksums.get(place) or None))
                if not alike and clue is not _CLUES[-1]:  # A size alone is no reason to compare rows.
                    alike = index.get((*key, ""))
                if alike:
                    self._pair_first(found, alike)

    def _pair_first(self, found: InputFile, candidates: dict[str, InputFile]) -> None:
        movable = (held for held in candidates.values() if self._may_have_moved(held, found))
        for held in itertools.islice(movable, _MOST_TRIES):
            if self._is_same(held, found):
                self._pair(candidates.pop(held.name), found, is_same=True)
                return

    def _may_have_moved(self, held: InputFile, found: InputFile) -> bool:
        """Whether `found` may be `held` in a new place. A renamed copy is not, while its original stays."""
        if _path(held) == _path(found) or place_of(held) in self._places or held.has_changed():
            return True
        return realpath(held.own.location) == realpath(found.own.location)

    def pair_in_moved_folders(self) -> None:
        """Pair the files of one name in two folders that are the same folder, by a link or by a move."""
        moved = {
            (held.own.root, found.own.root)
            for held, found, _ in self.matches
            if (held.own.address or held.own.inode)
            and held.own.inode == found.own.inode
            and _path(held) == _path(found)
        }
        real = functools.cache(realpath)
        namesakes: dict[Place, list[InputFile]] = {}
        for file in self.found.values():
            namesakes.setdefault((file.sides, _path(file)), []).append(file)
        for held in list(self.held.values()):
            for found in namesakes.get((held.sides, _path(held)), ()):
                old, new = held.own.root, found.own.root
                if ((old, new) in moved or real(old) == real(new)) and place_of(found) in self.found:
                    self._pair(held, found, is_same=False)
                    break

    def _is_same(self, held: InputFile, found: InputFile) -> bool:
        verdict = self._has_same_bytes(held.own, found.own)
        if verdict is not False and held.own.needs:
            needs = replace(found.own, needs=held.own.needs).needed_files()
            verdicts = {verdict, *(self._has_same_bytes(need, current_state(need)) for need in needs)}
            verdict = False if False in verdicts else None if None in verdicts else True
        return self._same_rows(updated_record(held, found)) if verdict is None else verdict

    def _has_same_bytes(self, held: InputFile, found: InputFile) -> bool | None:
        """Whether two records are of equal contents, or None if only the rows can tell."""
        if held.size != found.size or bool(held.stamp) != bool(found.stamp):
            return False
        if held.address:
            return held.stamp == found.stamp
        # An ETag vouches for the contents. A time does so with its inode or, lacking one, in its old place.
        is_vouched = (
            held.inode == found.inode if held.inode else is_url(held.root) or held.location == found.location
        )
        if held.stamp == found.stamp and is_vouched:
            return True
        if held.checksum and held.checksum != self._checksum(found):
            return False
        return True if held.checksum and held.size <= WHOLE_CHECKSUM_BYTES else None


def _checksum(file: InputFile) -> str:
    try:
        return "" if file.marker or file.address or not file.stamp else checksum_of(file)
    except (PermissionError, FileNotFoundError, EOFError):  # Reading it fails too, and says why.
        return ""


def _path(file: InputFile) -> str:
    return file.own.path or file.own.name
