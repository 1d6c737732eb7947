"""List what a tree holds, in natural order. A very wide tree is left to sections that run in parallel."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from shardmill.storage.inputs import natural_order
from shardmill.tasks.layout import row_limits
from shardmill.tasks.layout.selection import Selection
from shardmill.tasks.layout.siblings import MANY_SIBLINGS
from shardmill.tasks.layout.variables import Marks, Variable, join_path, last_name_of, parent_of
from shardmill.tasks.readers.tree import Array, Link, Tree

WIDE_GROUP = 2048  # More members of one group than this are probed in sections.
_LONG_WALK = 20_000  # After this many variables, so are as few as `MANY_SIBLINGS`.
_FEWEST_SECTIONS, _LARGEST_SECTION = 16, 4096

cached_natural_order = functools.lru_cache(maxsize=4096)(natural_order)  # Files repeat their names.


class Section(msgspec.Struct, array_like=True):
    """Consecutive members of one group."""

    group: str
    names: list[str]
    is_wide: bool  # There are too many of them in all to be anything but items.

    @property
    def paths(self) -> list[str]:
        return [join_path(self.group, name) for name in self.names]


class Walk(NamedTuple):
    """Lists the variables of a tree, without entering the groups that are excluded."""

    tree: Tree
    selection: Selection

    def run(self, paths: list[str], may_stop: Callable[[str], bool]) -> tuple[list[Variable], list[Section]]:
        """List the variables at and under `paths`.

        At a very wide group for which `may_stop` is true, stop and return all that is left as sections.
        """
        variables: list[Variable] = []
        pending = paths[::-1]
        while pending:
            path = pending.pop()
            names = self._visit(path, variables)
            if len(names) > (WIDE_GROUP if len(variables) < _LONG_WALK else MANY_SIBLINGS) and may_stop(path):
                return variables, _sections(path, names, pending[::-1])
            pending += [join_path(path, name) for name in reversed(names)]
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
        return sorted(self.tree.members(path), key=cached_natural_order)


def _sections(group: str, names: list[str], later: list[str]) -> list[Section]:
    sections = _divide(group, names, is_wide=len(names) > WIDE_GROUP)
    for parent, paths in itertools.groupby(later, lambda path: parent_of(path)):
        sections += _divide(parent, [last_name_of(path) for path in paths], is_wide=False)
    return sections


def _divide(group: str, names: list[str], *, is_wide: bool) -> list[Section]:
    size = min(_LARGEST_SECTION, math.ceil(len(names) / _FEWEST_SECTIONS))
    return [Section(group, names[start : start + size], is_wide) for start in range(0, len(names), size)]
