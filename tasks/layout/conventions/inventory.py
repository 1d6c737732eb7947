"""The variables of a file, for conventions to look up and to replace."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from shardmill.storage.columns.types import TEXT
from shardmill.tasks.layout.declarations import Declarations, Declared
from shardmill.tasks.layout.labels import describe_labels
from shardmill.tasks.layout.variables import STORED, Marks, Variable, is_readable, parent_of
from shardmill.tasks.readers.tree import Tree

Key = tuple[str, str | None]

_NOTHING = Declared()


class Inventory:
    """A file's variables while conventions are applied to them.

    Lookups give variables as they are stored. `current` and `decoded` give what has replaced them.
    `revision` is that of `ReadOptions`: a dataset that release 0.1 began is still read by its rules.
    """

    def __init__(self, tree: Tree, variables: list[Variable], revision: int) -> None:
        self.tree, self.revision = tree, revision
        self.declarations = Declarations()
        self.dimensions: dict[str, list[str]] = {}  # For each dataset, the paths of its named dimensions.
        self._variables = variables
        self._replaced: dict[Key, list[Variable]] = {}
        self.datasets = {each.path: each for each in variables if each.attribute is None and each.stored}
        self._by_path: dict[str, dict[str, Variable]] = {}
        self._by_name: dict[str, dict[str, Variable]] = {}
        self._texts: dict[str, dict[str, str]] = {}
        for each in variables:
            if each.attribute is not None:
                self._by_path.setdefault(each.path, {})[each.attribute] = each
                self._by_name.setdefault(each.attribute, {})[each.path] = each

    def variables(self) -> list[Variable]:
        replaced = self._replaced
        return [new for old in self._variables for new in replaced.get((old.path, old.attribute), (old,))]

    def attributes(self, path: str) -> dict[str, Variable]:
        return self._by_path.get(path, {})

    def having(self, attribute: str) -> dict[str, Variable]:
        """Every attribute with this name, by the path that it is on."""
        return self._by_name.get(attribute, {})

    @functools.cached_property
    def _descendants(self) -> dict[str, list[Variable]]:
        found: dict[str, list[Variable]] = {"": self._variables}
        for variable in self._variables:
            path = variable.path
            while path:
                found.setdefault(path, []).append(variable)
                path = parent_of(path)
        return found

    def under(self, path: str) -> list[Variable]:
        """Everything at or below a path, with its attributes."""
        return self._descendants.get(path, [])

    def datasets_under(self, path: str) -> list[Variable]:
        return [each for each in self.under(path) if each.attribute is None and each.stored]

    def read(self, variable: Variable | None) -> list[Any]:
        """Read a variable's cells as Python values. There are none if it is missing or cannot be read."""
        if variable is None or not is_readable(variable) or not math.prod(variable.shape or ()):
            return []
        return self.tree.cells(variable.stored).to_pylist()

    def values(self, path: str, attribute: str) -> list[Any]:
        return self.read(self.attributes(path).get(attribute))

    def texts(self, attribute: str) -> dict[str, str]:
        """Read every attribute with this name that is one text, by the path that it is on."""
        if attribute not in self._texts:
            found = {
                path: each.stored[0]
                for path, each in self.having(attribute).items()
                if each.element == TEXT and each.shape in ((), (1,)) and is_readable(each)
            }
            cells = self.tree.cells(list(found.values())).to_pylist() if found else []
            self._texts[attribute] = {
                path: cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell or ""
                for path, cell in zip(found, cells, strict=True)
            }
        return self._texts[attribute]

    def text(self, path: str, attribute: str) -> str:
        return self.texts(attribute).get(path, "")

    def current(self, old: Variable) -> list[Variable]:
        return self._replaced.get((old.path, old.attribute), [old])

    def decoded(self, path: str) -> Variable | None:
        """The dataset at a path as it is now, unless it cannot be read, or was discarded or divided."""
        found = self.current(self.datasets[path]) if path in self.datasets else []
        return found[0] if len(found) == 1 and is_readable(found[0]) else None

    def declared(self, variable: Variable) -> Declared:
        return self.declarations.variables.get(variable.name, _NOTHING)

    def declare(self, variable: Variable, **facts: Any) -> None:
        """Record fields of `Declared` for a variable, under the name that it has now."""
        self.declarations.variables[variable.name] = replace(self.declared(variable), **facts)

    def label_axis(
        self, path: str, name: str, labels: Variable, along: Iterable[Variable], *, are_names: bool = False
    ) -> None:
        """Declare that `labels` label the axis `name` in the `Marks.axes` of the variables `along` it.

        Axes with the same `path` are aligned between files.
        """
        if is_readable(labels) and (found := describe_labels(self.tree, labels, are_names=are_names)):
            self.declarations.axes[path] = found
            for variable in along:
                self.declare(variable, axes=self.declared(variable).axes | {name: path})

    def is_claimed(self, variable: Variable) -> bool:
        return (variable.path, variable.attribute) in self._replaced

    def unclaimed(self, variables: Iterable[Variable]) -> Iterator[Variable]:
        return (each for each in variables if each.stored and not self.is_claimed(each))

    def replace(self, old: Variable, *new: Variable) -> None:
        self._replaced[old.path, old.attribute] = list(new)

    def remark(self, old: Variable, **marks: Any) -> None:
        """Change the marks of a variable, or of those that have replaced it."""
        self.replace(old, *(each.marked(**marks) if each.stored else each for each in self.current(old)))

    def keep_stored(self, variable: Variable, convention: str, reason: str, **marks: str) -> None:
        self.remark(
            variable, convention=convention, note=f"kept as stored, as {reason}", decoding=STORED, **marks
        )

    def discard(self, variables: Iterable[Variable], convention: str, note: str = "") -> None:
        """Exclude what is the format's own, and holds no data or has been decoded into other variables."""
        marks = Marks(convention, note or f"{convention} bookkeeping", "bookkeeping")
        for variable in self.unclaimed(variables):
            self.replace(variable, Variable.mention(variable.path, variable.attribute, marks))

    def absorb(self, parts: list[Variable], whole: Variable, convention: str, note: str) -> None:
        """Put one variable in the place of those that it is decoded from, which the plan still names."""
        self.discard((each for each in parts if each.path != whole.path), convention, note)
        self.replace(parts[0], whole, *(each for each in self.current(parts[0]) if not each.stored))

    def discard_attributes(self, names: Iterable[str], paths: Iterable[str], convention: str) -> None:
        wanted = set(names)
        found = (each for path in paths for name, each in self.attributes(path).items() if name in wanted)
        self.discard(found, convention)

    def discard_as_one(self, variables: Iterable[Variable], name: str, convention: str, note: str) -> None:
        """Exclude very many variables under a single name."""
        mention = [Variable.mention(name, marks=Marks(convention, note, "bookkeeping"))]
        for variable in self.unclaimed(variables):
            self.replace(variable, *mention)
            mention = []
