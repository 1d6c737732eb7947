"""Formats built on HDF5 or Zarr, each of which says what some of a file's arrays mean.

To add one, write a module with `apply(inventory)`, and list the names that are its signs below.
"""

import functools
import importlib
import string
from types import ModuleType

from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.conventions.index_names import has_index_name
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.declarations import Declarations
from shardmill.tasks.layout.variables import Variable, join_path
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
_UNDIVIDED = frozenset({"encoding-type", "MATLAB_class"})
_LATER_UNDIVIDED = {
    *("_NCProperties", "_ARRAY_DIMENSIONS", "DIMENSION_LIST", "REFERENCE_LIST"),
    *("colnames", "pandas_type", "shardmill_export"),
}


def apply(
    tree: Tree, variables: list[Variable], options: ReadOptions
) -> tuple[list[Variable], Declarations | None]:
    """Apply every convention whose signs a file shows. Return its variables, and what it declares of them."""
    if options.raw:
        return variables, None
    names = frozenset([each.attribute or each.path.rpartition("/")[2] for each in variables])
    has_index = any(has_index_name(each) for each in variables if each.attribute is None)
    if not (found := _conventions_for(names, has_index, options.revision)):
        return variables, None
    inventory = Inventory(tree, variables, options.revision)
    for convention in found:
        convention.apply(inventory)
    return inventory.variables(), inventory.declarations


@functools.lru_cache(maxsize=16)  # Most files of a job have the same names.
def _conventions_for(names: frozenset[str], has_index: bool, revision: int) -> list[ModuleType]:
    known = _SIGNS
    if revision > 1:
        known = _SIGNS | _LATER_SIGNS
        names |= {name.rstrip(string.digits) for name in names} | ({_INDEX} if has_index else set())
    return [importlib.import_module(f"{__name__}.{name}") for name, signs in known.items() if names & signs]


def may_divide(tree: Tree, group: str, options: ReadOptions) -> bool:
    """Whether the members of a group, and all that follows it, can be understood apart from the rest."""
    if options.raw:
        return True
    paths, signs = {"", group}, _UNDIVIDED
    if options.revision > 1:
        first = join_path(group, min(tree.members(group)))
        paths |= {first} if isinstance(tree.node(first), Array) else set()
        signs |= _LATER_UNDIVIDED
    marks = {attribute.attribute for path in paths for attribute in tree.attributes(path)}
    is_netcdf = options.revision > 1 and tree.is_netcdf
    return not is_netcdf and marks.isdisjoint(signs) and "#refs#" not in tree.members("")
