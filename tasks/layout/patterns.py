"""Patterns that say which groups or datasets of a file are its items."""

import fnmatch
import functools
import glob
import re
from collections.abc import Collection, Iterable

import msgspec

from shardmill.storage.errors import UsageError

NUMBER = "\0"  # Stands for a number in a segment. No name holds it.

_DIGIT = re.compile("[0-9]")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_UUID = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_NUMBER = re.compile(rf"(?:{_UUID}|(?:(?<![0-9A-Za-z])-)?[0-9]++(?:\.[0-9]++)?)")


class Pattern(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True):
    """One glob for each level of the tree. With none, the item is the file."""

    segments: tuple[str, ...] = ()
    but: frozenset[str] = frozenset()  # Paths that match, yet are unlike the items.

    @classmethod
    def parse(cls, text: str | None) -> "Pattern":
        if text and "**" in text:
            raise UsageError(
                f"--groups {text!r} cannot use **: give one glob for each level, as in '*/*/run_*'"
            )
        return cls(tuple(filter(None, (text or "").split("/"))))

    def __bool__(self) -> bool:
        return bool(self.segments)

    def __str__(self) -> str:
        return "/".join(self.segments).replace(NUMBER, "*")

    def item_of(self, path: str) -> str | None:
        """Return the path of the item that holds `path`, or None if none does."""
        names = path.split("/", len(self.segments))[: len(self.segments)]
        if not path or len(names) < len(self.segments):
            return None
        for name, segment in zip(names, self.segments, strict=True):
            if not (segment == "*" or name == segment or _compiled(segment).match(name)):
                return None
        item = "/".join(names)
        return None if item in self.but else item


@functools.lru_cache(maxsize=256)
def _compiled(segment: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(segment).replace(NUMBER, _NUMBER.pattern))


@functools.lru_cache(maxsize=4096)
def template(name: str) -> str:
    """Replace each number or UUID with `NUMBER`, so that `demo_1` and `demo_2` become equal."""
    return _NUMBER.sub(NUMBER, name)


def words(name: str) -> list[str]:
    """Split a name in any style, such as `eventOffsets` or `n_hits`, into lower-case words."""
    return [word.lower() for word in _WORD.findall(name)]


def has_number(name: str) -> bool:
    return _DIGIT.search(name) is not None


def literal(names: Iterable[str]) -> tuple[str, ...]:
    """Escape names into segments that match only those names."""
    return tuple(glob.escape(name) for name in names if name)


def segment_for(names: Iterable[str]) -> str:
    """Return the narrowest segment that matches all of these names."""
    return _common(set(literal(names)))


def generalise(patterns: Collection[Pattern]) -> Pattern:
    """Return the narrowest pattern that matches all that these do. They must have one depth."""
    levels = zip(*(pattern.segments for pattern in patterns), strict=True)
    return Pattern(
        tuple(_common(set(level)) for level in levels),
        frozenset().union(*(pattern.but for pattern in patterns)),
    )


def groups_holding(path: str, others: Iterable[str]) -> Pattern:
    """Return a pattern for the groups that hold a dataset named like `path`, at the same depth.

    The pattern is empty if only the group of `path` itself does.
    """
    *own, leaf = path.split("/")
    groups = {tuple(own)}
    for *group, name in (other.split("/") for other in others):
        if name == leaf and len(group) == len(own):
            groups.add(tuple(group))
    return generalise([Pattern(literal(group)) for group in groups]) if len(groups) > 1 else Pattern()


def _common(segments: set[str]) -> str:
    if len(segments) > 1:
        segments = set(map(template, segments))
    return segments.pop() if len(segments) == 1 else "*"
