"""Plain HDF5's common habit of naming the channels of an array in a list of text beside it or on it."""

from collections import Counter
from collections.abc import Iterable

from shardmill.storage.columns.types import TEXT
from shardmill.tasks.layout.conventions import CHANNEL_LISTS
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.patterns import words
from shardmill.tasks.layout.siblings import SHORT_AXIS
from shardmill.tasks.layout.variables import Variable, is_readable, last_name_of, number_dtype


def apply(inventory: Inventory) -> None:
    members: dict[str, list[Variable]] = {}  # The datasets in each group.
    lists = [(each.path, each) for name in sorted(CHANNEL_LISTS) for each in inventory.having(name).values()]
    for path, dataset in inventory.datasets.items():
        group, _, name = path.rpartition("/")
        if name in CHANNEL_LISTS:
            lists.append((group, dataset))
        else:
            members.setdefault(group, []).append(dataset)
    lists = [(owner, names) for owner, names in lists if names.element == TEXT and names.rank == 1]
    counts = Counter((owner, names.length) for owner, names in lists)
    for owner, names in lists:
        datasets = [inventory.datasets[owner]] if owner in inventory.datasets else members.get(owner, [])
        if not inventory.is_claimed(names):
            _label(inventory, names, owner, datasets, is_only_list=counts[owner, names.length] == 1)


def _label(
    inventory: Inventory, names: Variable, owner: str, datasets: list[Variable], *, is_only_list: bool
) -> None:
    """Label the largest array that has an axis as long as the names, and what else runs along that axis."""
    count, axis = names.length, _own_name(names)
    arrays = _as_long(inventory, datasets, count)
    wide = [each for each, now in arrays.items() if now.rank > 1 and number_dtype(now.element) is not None]
    if not wide:
        return
    main = max(wide, key=lambda each: arrays[each].nbytes)
    shape, along = arrays[main].shape or (), {main: arrays[main]}
    if shape.count(count) > 1:
        # The axis stays unnamed, so the file is refused if its cells would have to move.
        inventory.label_axis(names.name, axis, names, map(arrays.__getitem__, wide))
        return
    if is_only_list:
        attributes = (each for path in {owner, main.path} for each in inventory.attributes(path).values())
        for stored, now in (arrays | _as_long(inventory, attributes, count)).items():
            if count > SHORT_AXIS or now.shape == shape or _subject(now) == _subject(names):
                along[stored] = now
    along[names] = names
    for stored, now in along.items():
        inventory.remark(stored, axes=tuple(axis if size == count else "" for size in now.shape or ()))
    inventory.label_axis(names.name, axis, names, along.values())


def _as_long(inventory: Inventory, stored: Iterable[Variable], count: int) -> dict[Variable, Variable]:
    """Find the variables that have an axis of this length and no named one, each with what it is now."""
    found = {}
    for each in stored:
        match inventory.current(each):
            case [now] if is_readable(now) and count in (now.shape or ()) and not now.marks.axes:
                found[each] = now
    return found


def _own_name(variable: Variable) -> str:
    return variable.attribute or last_name_of(variable.path)


def _subject(variable: Variable) -> list[str]:
    """Return the first word of a name, which `channel_names` and `channel_gains` share."""
    return [word.removesuffix("s") for word in words(_own_name(variable))[:1]]
