"""Count the items of all files by their form, so that the rules for rows look at each form once."""

import functools
import operator
from collections.abc import Iterable

from shardmill.tasks.layout.blocks import (
    EMPTY_SLOT,
    ItemBlock,
    Member,
    common_sizes,
    decode_form,
    source_name,
)
from shardmill.tasks.layout.variables import is_text


class CountedForm:
    """One form, with the number, the sizes and the bytes of the items that have it."""

    def __init__(self, encoded: bytes, example: str, sizes: tuple[int, ...]) -> None:
        self.encoded, self.members = encoded, decode_form(encoded)
        self.example, self.example_sizes = example, sizes
        self.count = 0
        self.weights = [0] * len(self.members)
        self.sizes: set[tuple[int, ...]] = set()

    @functools.cached_property
    def common_sizes(self) -> tuple[int | None, ...]:
        return common_sizes(self.sizes)

    @functools.cached_property
    def nbytes(self) -> dict[str, int]:
        """The bytes of each member that is kept, summed over the items."""
        return {
            each.name: weight for each, weight in zip(self.members, self.weights, strict=True) if each.is_kept
        }

    @functools.cached_property
    def datasets(self) -> dict[str, Member]:
        """The datasets that may become columns, by name.

        Those that a convention set aside as constants count only if there are no others.
        """
        free = [
            each
            for each in self.members
            if each.attribute is None and each.is_kept and not each.selected.constant
        ]
        return {each.name: each for each in [each for each in free if each.marks.use != "aside"] or free}

    def data_bytes(self, *, with_text: bool = True) -> int:
        """Sum the bytes of the datasets that may become columns."""
        counted = (each for each in self.datasets.values() if with_text or not is_text(each.element))
        return sum(self.nbytes[each.name] for each in counted if each.marks.use != "aside")

    @functools.cached_property
    def arrays(self) -> dict[str, Member]:
        """The datasets that have an axis."""
        return {name: member for name, member in self.datasets.items() if member.slots}

    @functools.cached_property
    def main(self) -> str | None:
        """The dataset with the most bytes. Coordinates and scalars count only if there is nothing else."""
        return max(self.datasets, key=self._rank, default=None)

    @functools.cached_property
    def square_slots(self) -> set[int]:
        """The slots that some array has for both its first axis and another."""
        return {slots[0] for each in self.arrays.values() if (slots := each.slots) and slots[0] in slots[1:]}

    def _rank(self, name: str) -> tuple[bool, bool, int]:
        member = self.datasets[name]
        return bool(member.slots), member.marks.use != "coordinate", self.nbytes[name]

    def slot(self, name: str) -> int | None:
        """Return the slot of a dataset's first axis, or None for a scalar."""
        slots = self.datasets[name].slots
        return slots[0] if slots else None

    def lengths(self, name: str) -> set[int]:
        """Return the lengths that a dataset's first axis has in these items."""
        slot = self.slot(name)
        return set() if slot is None else {sizes[slot] for sizes in self.sizes}

    def is_empty_along(self, name: str) -> bool:
        return self.slot(name) == EMPTY_SLOT

    def shape(self, name: str) -> tuple[int, ...]:
        """Return a dataset's shape in the example item."""
        return tuple(self.example_sizes[slot] for slot in self.datasets[name].slots or ())

    def describe(self, name: str) -> str:
        return f"{name!r} {self.shape(name)}"


def count_forms(files: Iterable[tuple[str, list[ItemBlock]]]) -> list[CountedForm]:
    """Count the items of these files by form.

    The most common form comes first, and then the one with most bytes, so that the files' names never settle
    a tie. The example of each form is its first item.
    """
    forms: dict[bytes, CountedForm] = {}
    for file, blocks in files:
        for block in blocks:
            for item in block.items:
                encoded = block.forms[item.form]
                if (form := forms.get(encoded)) is None:
                    form = forms[encoded] = CountedForm(encoded, source_name(file, item.path), item.sizes)
                form.count += 1
                form.sizes.add(item.sizes)
            for encoded, weights in zip(block.forms, block.weights, strict=True):
                forms[encoded].weights = list(map(operator.add, forms[encoded].weights, weights))
    return sorted(forms.values(), key=lambda form: (-form.count, -sum(form.weights), form.encoded))
