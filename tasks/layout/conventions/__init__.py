"""Formats built on HDF5 or Zarr, each of which says what some of a file's arrays mean.

To add one, write a module with `apply(inventory)`, and list the names that are its signs below.
"""

import importlib
import string

from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.conventions.index_names import has_index_name
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.declarations import Declarations
from shardmill.tasks.layout.variables import Variable, join_path, last_name_of
from shardmill.tasks.readers.tree import Array, Tree

# A module is loaded and applied only if some attribute or dataset has one of these names. The more
# particular come first, and the others leave alone what those have claimed.
_SIGNS = {
    "exported": {"shardmill_export"},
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
# These come last, and only since revision 2: a dataset that release 0.1 began is read without them.
_DIMENSIONS = {"DIMENSION_LIST", "_ARRAY_DIMENSIONS", "CLASS"}
CHANNEL_LISTS = {
    *("channels", "ch_names", "columns"),
    *(
        f"{kind}_{word}"
        for kind in ("band", "channel", "column", "feature", "gene")
        for word in ("names", "labels")
    ),
}
_INDEX = "/index"  # The sign of any dataset that is named like an index. No name has a slash.
_LATER_SIGNS = {
    "odim": {"gain", "quantity"},
    "missing": {"_FillValue", "missing_value", "_NCProperties", *_DIMENSIONS},
    "units": {"units", "Units", "unit", "Unit"},
    "coordinates": _DIMENSIONS,
    "loom": {"matrix"},
    "features": {"encoding-type", "obs", "barcodes", "nnz", "Gene", "Accession", "ensembl_id", "var_names"},
    "channels": CHANNEL_LISTS,
    "nwb": {"colnames"},
    "cf_ragged": {"sample_dimension"},
    "buckets": {"bucket", "bucket_"},
    "images": {
        "DIMENSION_LABELS",
        "DimensionNames",
        "StructMetadata.",
        "grid_mapping",
        "interpretation",
        *_DIMENSIONS,
    },
    "indexes": {_INDEX, "properties"},
}
# The attributes of conventions that relate one array to others, so that one probe must see them all.
_RELATING = {
    *("_NCProperties", "_ARRAY_DIMENSIONS", "DIMENSION_LIST", "REFERENCE_LIST"),
    *("colnames", "pandas_type", "shardmill_export"),
}


def apply(
    tree: Tree, variables: list[Variable], options: ReadOptions
) -> tuple[list[Variable], Declarations | None]:
    """Apply every convention whose signs a file shows. Return its variables, and what it declares of them."""
    names = {each.attribute or last_name_of(each.path) for each in variables}
    known = _SIGNS
    if options.revision > 1:
        known = _SIGNS | _LATER_SIGNS
        names |= {name.rstrip(string.digits) for name in names}
        if any(has_index_name(each) for each in variables if each.attribute is None):
            names.add(_INDEX)
    if options.raw or not (found := [module for module, signs in known.items() if names & signs]):
        return variables, None
    inventory = Inventory(tree, variables, options.revision)
    for module in found:
        importlib.import_module(f"{__name__}.{module}").apply(inventory)
    return inventory.variables(), inventory.declarations


def may_divide(tree: Tree, group: str, options: ReadOptions) -> bool:
    """Whether the members of a group, and all that follows it, can be understood apart from the rest."""
    paths, signs = {"", group}, {"encoding-type", "MATLAB_class"}
    if options.revision > 1:
        first = join_path(group, min(tree.members(group)))
        paths |= {first} if isinstance(tree.node(first), Array) else set()
        signs |= _RELATING
    marks = {attribute.attribute for path in paths for attribute in tree.attributes(path)}
    return options.raw or not (tree.is_netcdf or marks & signs or "#refs#" in tree.members(""))
