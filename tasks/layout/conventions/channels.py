"""Plain HDF5's common habit of naming the channels of an array in a list of text beside it or on it."""

from shardmill.storage.columns.types import TEXT
from shardmill.tasks.layout.conventions import CHANNEL_LISTS
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Variable, number_dtype


def apply(inventory: Inventory) -> None:
    arrays: dict[str, list[str]] = {}  # By their own paths, and by their groups'.
    lists = [(each.path, each) for name in sorted(CHANNEL_LISTS) for each in inventory.having(name).values()]
    for path, dataset in inventory.datasets.items():
        group, _, name = path.rpartition("/")
        if name in CHANNEL_LISTS:
            lists.append((group, dataset))
        elif dataset.rank > 1 and number_dtype(dataset.element) is not None:
            arrays.setdefault(group, []).append(path)
            arrays[path] = [path]
    for owner, names in lists:
        if names.element == TEXT and names.rank == 1 and not inventory.is_claimed(names):
            _label(inventory, names, arrays.get(owner, []))


def _label(inventory: Inventory, names: Variable, paths: list[str]) -> None:
    """The names label the largest array that has exactly one axis as long as they are."""
    (count,), name = names.shape or (), names.attribute or names.path.rpartition("/")[2]
    found = {path: each for path in paths if (each := inventory.decoded(path)) and not each.marks.axes}
    fitting = [path for path, each in found.items() if (each.shape or ()).count(count) == 1]
    if count < 2 or not fitting:
        return
    path = max(fitting, key=lambda path: found[path].nbytes)
    axes = tuple(name if size == count else "" for size in found[path].shape or ())
    inventory.remark(inventory.datasets[path], axes=axes)
    inventory.remark(names, axes=(name,))
    inventory.label_axis(names.name, name, names, [found[path], names])
