"""Share a verification's work among units of about equal size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shardmill.storage.columns.sizes import least_bytes
from shardmill.storage.columns.types import Schema

T = TypeVar("T")


def packed(items: Iterable[T], weigh: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Group consecutive items up to a total weight of `size`. A heavier item is a group of its own."""
    group: list[T] = []
    filled = 0
    for item in items:
        if (filled := filled + weigh(item)) > size and group:
            yield group
            group, filled = [], weigh(item)
        group.append(item)
    if group:
        yield group


def decoded_bytes(schema: Schema, rows: int, stored_bytes: int) -> int:
    """Estimate the size of stored rows in memory, which compression may hide a thousandfold."""
    return max(stored_bytes, int(rows * least_bytes(schema)))
