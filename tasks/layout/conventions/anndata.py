"""AnnData: a row for each observation, with categoricals, nullable columns and sparse rows."""

from shardmill.storage.columns.types import Enum
from shardmill.tasks.layout.conventions import sparse
from shardmill.tasks.layout.conventions.columns import TableColumn, category_type
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Marks, Variable, is_integer, is_readable, join_path

NAME = "AnnData"

_BY_OBSERVATION = ("X", "layers", "obs", "obsm", "obsp", "raw/X", "raw.X")
_MARKS = ("encoding-type", "encoding-version", "h5sparse_format")


def apply(inventory: Inventory) -> None:
    encodings = inventory.texts("encoding-type") | inventory.texts("h5sparse_format")
    roots = [path for path, kind in encodings.items() if kind in ("anndata", "MuData")]
    if not roots and _is_unmarked_root(inventory):
        roots = [""]
    if not roots:
        return
    for path, kind in encodings.items():
        if not _decode(inventory, path, kind):
            for dataset in inventory.datasets_under(path):
                inventory.keep_stored(dataset, NAME, f"this {kind} is not decoded", use="whole")
    for path, categories in inventory.texts("categories").items():  # As before AnnData 0.8.
        _categorical(inventory, path, path, categories.lstrip("/"))
    inventory.discard_attributes(_MARKS, encodings, NAME)
    for root in roots:
        along = {each.path for name in _BY_OBSERVATION for each in inventory.under(join_path(root, name))}
        for dataset in inventory.datasets_under(root):
            is_row = dataset.path in along and not inventory.current(dataset)[0].marks.use
            use, axes = ("rows", ("observation",)) if is_row else ("aside", ())
            inventory.remark(dataset, convention=NAME, use=use, axes=axes)


def _is_unmarked_root(inventory: Inventory) -> bool:
    """Whether the file is of an early version, with no mark on its root and maybe compounds as tables."""
    return all(
        inventory.text(name, "encoding-type") == "dataframe"
        or (name in inventory.datasets and "index" in getattr(inventory.datasets[name].element, "names", ()))
        for name in ("obs", "var")
    )


def _decode(inventory: Inventory, path: str, kind: str) -> bool:
    """Decode the element at `path`, and return whether that worked. Plain arrays need no decoding."""
    if kind.startswith(("csr", "csc")):
        shape = inventory.values(path, "shape") or inventory.values(path, "h5sparse_shape")
        marks = Marks(NAME, sparse.NOTE)
        return sparse.decode(inventory, path, shape, is_by_column=kind.startswith("csc"), marks=marks)
    if kind == "categorical":
        categories = join_path(path, "categories")
        if categories not in inventory.datasets:
            categories = join_path(categories, "values")
        return _categorical(inventory, path, join_path(path, "codes"), categories)
    if kind.startswith("nullable-"):
        return path.endswith("/categories") or _nullable(inventory, path)
    return kind != "awkward-array"


def _pair(inventory: Inventory, *paths: str) -> list[Variable]:
    found = [
        each for path in paths if (each := inventory.datasets.get(path)) and is_readable(each) and each.shape
    ]
    return found if len(found) == len(paths) else []


def _categorical(inventory: Inventory, path: str, codes_path: str, categories_path: str) -> bool:
    """Replace codes and their categories with one column, and return whether they allow that."""
    if not (pair := _pair(inventory, codes_path, categories_path)) or not is_integer(pair[0].element):
        return False
    codes, categories = pair
    element = category_type(inventory.tree, categories.stored[0], None, categories.element)
    stored, decoder = (*codes.stored, *categories.stored), TableColumn(is_coded=True)
    column = codes.but(path=path, element=element, stored=stored, decoder=decoder)
    inventory.absorb([codes], column, NAME, "decoded into categories")
    # Categories that an enum does not name may be unused, and so stay as a constant.
    if isinstance(element, Enum):
        inventory.discard([categories], NAME, "decoded into categories")
    else:
        inventory.remark(categories, use="aside")
    inventory.discard(inventory.datasets_under(join_path(path, "categories/mask")), NAME)
    return True


def _nullable(inventory: Inventory, path: str) -> bool:
    """Replace values and their mask with one column, and return whether they allow that."""
    pair = _pair(inventory, join_path(path, "values"), join_path(path, "mask"))
    if not pair or pair[0].shape != pair[1].shape or str(pair[1].element) != "bool":
        return False
    values, mask = pair
    stored = (*values.stored, *mask.stored)
    column = values.but(path=path, stored=stored, decoder=TableColumn(is_masked=True))
    inventory.absorb(pair, column, NAME, "decoded into one column with nulls")
    return True
