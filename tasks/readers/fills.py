"""Combine the fill values of columns whose rows come from several places."""

from collections.abc import Iterable, Mapping


def common_fills(fills: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return each column's fill value, unless two of the places give it different ones."""
    found: dict[str, set[int]] = {}
    for each in fills:
        for name, fill in each.items():
            found.setdefault(name, set()).add(fill)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
