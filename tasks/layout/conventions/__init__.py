"""Formats built on HDF5, each of which says what some of a file's arrays mean."""

from typing import TypeAlias

from shardmill.tasks.layout.conventions import anndata, cf, keras, matlab, pandas, pytables, sparse
from shardmill.tasks.layout.conventions.cf_times import Times
from shardmill.tasks.layout.conventions.cf_values import Characters, Packed, Reinterpreted
from shardmill.tasks.layout.conventions.columns import Column
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.matlab_arrays import Cells, Matrix, Text
from shardmill.tasks.layout.variables import Decoder, Variable
from shardmill.tasks.sources.tree import Tree

AnyDecoder: TypeAlias = (
    Decoder
    | Cells
    | Characters
    | Column
    | Matrix
    | Packed
    | Reinterpreted
    | Text
    | Times
    | pytables.Bools
    | pytables.Strings
    | sparse.SparseRows
)

# The more particular come first, and the others leave alone what those have claimed.
_CONVENTIONS = (matlab, anndata, sparse, pandas, pytables, cf, keras)
_SIGNS = frozenset().union(*(convention.SIGNS for convention in _CONVENTIONS))


def apply(tree: Tree, variables: list[Variable]) -> list[Variable]:
    """A convention is tried if the name of some attribute or dataset is one of its `SIGNS`."""
    signs = _SIGNS.intersection([each.attribute or each.path.rpartition("/")[2] for each in variables])
    if not signs:
        return variables
    inventory = Inventory(tree, variables)
    for convention in _CONVENTIONS:
        if signs & convention.SIGNS:
            convention.apply(inventory)
    return inventory.variables()


def may_divide(tree: Tree, group: str) -> bool:
    """Whether the members of a group, and all that follows it, can be understood apart from the rest."""
    marks = {attribute.attribute for path in {"", group} for attribute in tree.attributes(path)}
    if marks & {"encoding-type", "MATLAB_class"}:
        return False
    return matlab.REFERENCES not in tree.members("")
