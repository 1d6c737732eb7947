"""Formats built on HDF5, each of which says what some of a file's arrays mean."""

import importlib

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Decoder, Variable
from shardmill.tasks.readers.tree import Tree

# A module is loaded and applied only if some attribute or dataset has one of these names. The more
# particular come first, and the others leave alone what those have claimed.
_SIGNS = {
    "matlab": {"MATLAB_class"},
    "anndata": {"encoding-type", "h5sparse_format", "obs"},
    "sparse": {"shape"},
    "biom": {"nnz"},
    "cooler": {"nnz"},
    "pandas": {"pandas_type"},
    "pytables": {"CLASS"},
    "cf": {
        "CLASS",
        "DIMENSION_LIST",
        "_ARRAY_DIMENSIONS",
        "_NCProperties",
        "_Unsigned",
        "add_offset",
        "scale_factor",
        "units",
    },
    "fast5": {"read_number"},
    "keras": {"weight_names", "0"},
}
_ALL_SIGNS = frozenset().union(*_SIGNS.values())


def apply(tree: Tree, variables: list[Variable]) -> list[Variable]:
    found = _ALL_SIGNS.intersection([each.attribute or each.path.rpartition("/")[2] for each in variables])
    if not found:
        return variables
    inventory = Inventory(tree, variables)
    for name, signs in _SIGNS.items():
        if found & signs:
            importlib.import_module(f"{__name__}.{name}").apply(inventory)
    return inventory.variables()


def may_divide(tree: Tree, group: str) -> bool:
    """Whether the members of a group, and all that follows it, can be understood apart from the rest."""
    marks = {attribute.attribute for path in {"", group} for attribute in tree.attributes(path)}
    return marks.isdisjoint({"encoding-type", "MATLAB_class"}) and "#refs#" not in tree.members("")


def load_decoder(stored: bytes) -> Decoder:
    from shardmill.tasks.layout.conventions import decoders

    return decoders.load(stored)
