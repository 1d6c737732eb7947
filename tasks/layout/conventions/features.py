"""The genes or other features that label the matrices of AnnData, 10x Genomics, Loom and BIOM."""

import re

from shardmill.storage.columns.types import TEXT, Record
from shardmill.tasks.layout.conventions.columns import TableColumn
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.sparse import SparseRows
from shardmill.tasks.layout.variables import Variable, join_path, path_within
from shardmill.tasks.readers.tree import Array, Group, Link

_AXIS = "feature"
_LOOM_NAMES = ("Accession", "ensembl_id", "var_names", "Gene")  # Identifiers first, as symbols may repeat.

# For the paths that match each pattern, the axes that run along the features.
_Patterns = dict[str, tuple[int, ...]]
_ANNDATA: dict[str, _Patterns] = {
    "var": {"X|layers/.*": (1,), "varm?(/.*)?": (0,), "varp/.*": (0, 1)},
    "raw/var": {"raw/X": (1,), "raw/varm?(/.*)?": (0,)},
    "raw.var": {r"raw\.X": (1,), r"raw\.varm?(/.*)?": (0,)},
}
_TEN_X: _Patterns = {"": (1,), "features/(?!_all_tag_keys|target_sets).*|genes|gene_names": (0,)}
_BIOM: _Patterns = {"sample/matrix": (1,), "observation/(ids|metadata/.*)": (0,)}


def apply(inventory: Inventory) -> None:
    now = [each for each in inventory.variables() if each.stored and each.attribute is None]
    conventions = {each.marks.convention for each in now}
    if "AnnData" in conventions:
        roots = [path for path, kind in inventory.texts("encoding-type").items() if kind == "anndata"]
        for root in roots or [""]:
            _anndata(inventory, root)
    if "BIOM" in conventions and (names := _find(inventory, "observation/ids")):
        _label(inventory, "", "observation", names, _BIOM)
        _declare_shape(inventory, inventory.attributes("").get("shape"), "observation", (_AXIS, ""))
    for matrix in now:
        if matrix.marks.axis == "barcode" and isinstance(matrix.decoder, SparseRows):
            _ten_x(inventory, matrix.path)
    if "Loom" in conventions:
        found = (_find(inventory, f"row_attrs/{name}") for name in _LOOM_NAMES)
        if names := next(filter(None, found), None):
            inventory.label_axis(
                "row_attrs", "gene", names, (each for each in now if "gene" in each.marks.axes)
            )


def _anndata(inventory: Inventory, root: str) -> None:
    """Label the axes that run along each of an AnnData's tables of variables."""
    for table, patterns in _ANNDATA.items():
        axis = join_path(root, table)
        if names := _index(inventory, axis):
            for each in _label(inventory, root, axis, names, patterns):
                for name in ("shape", "h5sparse_shape") if isinstance(each.decoder, SparseRows) else ():
                    _declare_shape(
                        inventory, inventory.attributes(each.path).get(name), axis, each.marks.axes
                    )


def _index(inventory: Inventory, table: str) -> Variable | None:
    """Find the names in AnnData's table of variables: a column of a group or, in early versions, a field."""
    node = _node(inventory, table)
    if isinstance(node, Array) and isinstance(node.element, Record) and "index" in node.element.names:
        return Variable.of(node).but(path=f"{table}.index", element=TEXT, decoder=TableColumn("index"))
    for mark in inventory.tree.attributes(table) if isinstance(node, Group) else ():
        if mark.attribute == "_index":
            path = join_path(table, "".join(map(str, inventory.read(Variable.of(mark)))))
            return _find(inventory, path) or _find(inventory, f"{path}/values")
    return None


def _ten_x(inventory: Inventory, group: str) -> None:
    axis = join_path(group, "features")
    if names := _find(inventory, f"{axis}/id") or _find(inventory, join_path(group, "genes")):
        _label(inventory, group, axis, names, _TEN_X)
        _declare_shape(inventory, inventory.datasets.get(join_path(group, "shape")), axis, (_AXIS, ""))


def _find(inventory: Inventory, path: str) -> Variable | None:
    """The variable at a path. Labels count even where the user excluded their group, which was not listed."""
    decoded = (new for old in inventory.datasets_under(path) for new in inventory.current(old) if new.stored)
    if found := next((each for each in decoded if each.path == path), None):
        return found
    return Variable.of(node) if isinstance(node := _node(inventory, path), Array) else None


def _node(inventory: Inventory, path: str) -> Group | Array | Link | None:
    group, _, name = path.rpartition("/")
    if group and not isinstance(_node(inventory, group), Group):
        return None
    return inventory.tree.node(path) if name in inventory.tree.members(group) else None


def _label(
    inventory: Inventory, root: str, axis: str, names: Variable, patterns: _Patterns
) -> list[Variable]:
    """Name the features' axes of the variables under `root`, declare their labels, and return them."""
    along = []
    for dataset in inventory.datasets_under(root):
        variable, *others = inventory.current(dataset) or [Variable.mention("")]
        path = path_within(root, variable.path)
        places = next((places for pattern, places in patterns.items() if re.fullmatch(pattern, path)), ())
        rank = variable.rank + isinstance(variable.decoder, SparseRows)
        if places and max(places) < rank and "/categories" not in path and "__categories" not in path:
            axes = tuple(
                _AXIS if place in places else variable.marks.axis for place in range(max(places) + 1)
            )
            along.append(variable.marked(axes=axes))
            inventory.replace(dataset, along[-1], *others)
    inventory.label_axis(axis, _AXIS, names, along)
    return along


def _declare_shape(inventory: Inventory, shape: Variable | None, axis: str, names: tuple[str, ...]) -> None:
    """Have the stored shape of a sparse matrix follow its width, if aligning changes that."""
    sizes = inventory.read(shape)
    if shape and len(sizes) == len(names) and all(isinstance(size, int) for size in sizes):
        inventory.declare(shape, axes={_AXIS: axis}, shape_of=tuple(zip(names, sizes, strict=True)))
