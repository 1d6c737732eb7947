"""CF's contiguous ragged arrays: a row for each profile, station or trajectory, holding its observations."""

from shardmill.tasks.layout.conventions.cf import NAME
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.ragged import Index, install, ragged
from shardmill.tasks.layout.variables import is_integer, is_readable, parent_of


def apply(inventory: Inventory) -> None:
    for path, dimension in inventory.texts("sample_dimension").items():
        if path not in inventory.datasets:
            continue
        counts = inventory.current(inventory.datasets[path])[0]
        if not (is_readable(counts) and is_integer(counts.element) and counts.rank == 1):
            continue
        found = [
            (stored, flat)
            for stored in inventory.datasets_under(parent_of(path))
            if (flat := inventory.current(stored)[0]).shape and flat.marks.axis == dimension
        ]
        index, lengths = Index(counts, "counts"), {flat.length for _, flat in found}
        fits = lengths == {index.total(inventory.tree, max(lengths, default=0))}
        for stored, flat in found:
            if fits:
                column = ragged(flat, index, convention=NAME, use="rows", axes=counts.marks.axes)
                install(inventory, stored, column)
            else:
                inventory.remark(
                    stored, note=f"left flat, as the counts in {path} do not add up to its length"
                )
