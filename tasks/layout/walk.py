"""List what a tree holds, in natural order. A very wide tree is left to sections that run in parallel."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from shardmill.storage.inputs import natural_order
from shardmill.tasks.layout import row_limits
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.siblings import MANY
from shardmill.tasks.layout.variables import Marks, Variable, join_path
from shardmill.tasks.readers.tree import Array, Link, Tree

CROWD = 2048  # More members of one group than this are probed in sections.
_LONG_WALK = 20_000  # After this many variables, so are as few as `MANY`.
_FEWEST_SECTIONS, _LARGEST_SECTION = 16, 4096


class Section(msgspec.Struct, array_like=True):
    """Consecutive members of one group."""

    group: str
    names: list[str]
    is_crowd: bool  # There are too many of them in all to be anything but items.

    @property
    def paths(self) -> list[str]:
        return [join_path(self.group, name) for name in self.names]


class Walk(NamedTuple):
    tree: Tree
    selection: Selection

    def run(self, paths: list[str], may_stop: Callable[[str], bool]) -> tuple[list[Variable], list[Section]]:
        """The variables at and under `paths`. At a wide group where `may_stop`, all the rest is sections."""
        variables: list[Variable] = []
        pending = paths[::-1]
        while pending:
            path = pending.pop()
            names = self._visit(path, variables)
            if len(names) > (CROWD if len(variables) < _LONG_WALK else MANY) and may_stop(path):
                return variables, _sections(path, names, pending[::-1])
            pending += (join_path(path, name) for name in reversed(names))
        return variables, []

    def _visit(self, path: str, variables: list[Variable]) -> list[str]:
        """Add the variables at a path, and return the names of its members."""
        node = self.tree.node(path)
        if isinstance(node, Link):
            marks = Marks(note=f"a link to {node.target}, not followed as {node.reason}", use="link")
            variables.append(Variable.mention(path, marks=marks))
            return []
        if isinstance(node, Array):
            variables.append(Variable.of(node))
        elif path and self.selection.excludes_group(path):
            variables.append(Variable.mention(path))
            return []
        variables += map(Variable.of, self.tree.attributes(path))
        if isinstance(node, Array):
            return []
        row_limits.check_depth(path)
        return sorted(self.tree.members(path), key=natural_order)


def _sections(group: str, names: list[str], later: list[str]) -> list[Section]:
    sections = _deal(group, names, is_crowd=len(names) > CROWD)
    for parent, paths in itertools.groupby(later, lambda path: path.rpartition("/")[0]):
        sections += _deal(parent, [path.rpartition("/")[2] for path in paths], is_crowd=False)
    return sections


def _deal(group: str, names: list[str], *, is_crowd: bool) -> list[Section]:
    size = min(_LARGEST_SECTION, math.ceil(len(names) / _FEWEST_SECTIONS))
    return [Section(group, names[start : start + size], is_crowd) for start in range(0, len(names), size)]
