"""Fetch small remote files many at a time, since each would otherwise cost several waits in a row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import is_url, open_store

_FILES_AT_ONCE = 32
_SMALL_BYTES = 1 << 20

T = TypeVar("T")


def fetching_ahead(items: Sequence[T], need: Callable[[T], tuple[InputFile, int] | None]) -> Iterator[T]:
    """Yield the items. `need` gives the file that each will read, and about how many bytes of it."""
    for start in range(0, len(items), _FILES_AT_ONCE):
        group = items[start : start + _FILES_AT_ONCE]
        heads: dict[str, dict[str, int]] = {}
        for file, nbytes in filter(None, map(need, group)):
            is_plain_file = not (file.marker or file.via or file.address or file.member)
            if is_url(file.root) and is_plain_file and file.size <= _SMALL_BYTES:
                is_mostly_needed = nbytes >= file.size * 5 // 6
                heads.setdefault(file.root, {})[file.path or file.name] = file.size if is_mostly_needed else 0
        with contextlib.ExitStack() as stack:
            for root, sizes in heads.items():
                stack.enter_context(open_store(root).opened_ahead(sizes))
            yield from group
