"""Count the items of all files by their form, so that the rules for rows look at each form once."""

import functools
import operator
from collections.abc import Iterable

from shardmill.tasks.layout.blocks import EMPTY_SLOT, Block, Member, common_sizes, decode_form, source_name
from shardmill.tasks.layout.variables import is_text


class Cohort:
    """All the items that have one form."""

    def __init__(self, form: bytes, example: str, sizes: tuple[int, ...]) -> None:
        self.form, self.members = form, decode_form(form)
        self.example, self.example_sizes = example, sizes
        self.count = 0
        self.weights = [0] * len(self.members)
        self.sizes: set[tuple[int, ...]] = set()

    @functools.cached_property
    def common_sizes(self) -> tuple[int | None, ...]:
        return common_sizes(self.sizes)

    @functools.cached_property
    def nbytes(self) -> dict[str, int]:
        return {
            each.name: weight for each, weight in zip(self.members, self.weights, strict=True) if each.is_kept
        }

    @functools.cached_property
    def datasets(self) -> dict[str, Member]:
        """Those that are kept and are not known to be constants. What is aside counts if it is all."""
        free = [
            each
            for each in self.members
            if each.attribute is None and each.is_kept and not each.selected.constant
        ]
        return {each.name: each for each in [each for each in free if each.marks.use != "aside"] or free}

    def data_bytes(self, *, with_text: bool = True) -> int:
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
        """The lengths that some array has along its first axis and another."""
        return {slots[0] for each in self.arrays.values() if (slots := each.slots) and slots[0] in slots[1:]}

    def _rank(self, name: str) -> tuple[bool, bool, int]:
        member = self.datasets[name]
        return bool(member.slots), member.marks.use != "coordinate", self.nbytes[name]

    def slot(self, name: str) -> int | None:
        """Datasets with the same slot have the same length."""
        slots = self.datasets[name].slots
        return slots[0] if slots else None

    def lengths(self, name: str) -> set[int]:
        slot = self.slot(name)
        return set() if slot is None else {sizes[slot] for sizes in self.sizes}

    def is_empty_along(self, name: str) -> bool:
        return self.slot(name) == EMPTY_SLOT

    def shape(self, name: str) -> tuple[int, ...]:
        """In the example."""
        return tuple(self.example_sizes[slot] for slot in self.datasets[name].slots or ())

    def describe(self, name: str) -> str:
        return f"{name!r} {self.shape(name)}"


def count_forms(files: Iterable[tuple[str, list[Block]]]) -> list[Cohort]:
    """The most common first, and then the heaviest: a tie must never be settled by the files' names.

    Give the files in a fixed order, and the examples are always the same.
    """
    cohorts: dict[bytes, Cohort] = {}
    for file, blocks in files:
        for block in blocks:
            for item in block.items:
                form = block.forms[item.form]
                if (cohort := cohorts.get(form)) is None:
                    cohort = cohorts[form] = Cohort(form, source_name(file, item.path), item.sizes)
                cohort.count += 1
                cohort.sizes.add(item.sizes)
            for form, weights in zip(block.forms, block.weights, strict=True):
                cohorts[form].weights = list(map(operator.add, cohorts[form].weights, weights))
    return sorted(cohorts.values(), key=lambda cohort: (-cohort.count, -sum(cohort.weights), cohort.form))
