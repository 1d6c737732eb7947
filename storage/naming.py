"""Tell apart sources whose names clash. Datasets store these names, so the rules must not change.

A name gains the folders above it, as in `day1/scan.h5`. In `merge`, `concat` and `zip`, all the names start
from one folder. An append cannot rename stored rows, so only the newcomer's name grows. Where folders do not
help, as when a frame is combined with itself, a name gains a number.
"""

import itertools
from collections.abc import Iterator, Sequence

from shardmill.storage.stores import is_url


def common_root(folders: Sequence[str]) -> str | None:
    """Find the deepest folder that holds all of these, if they are on one file system or in one bucket."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    if any(map(is_url, folders)):
        return shared if is_url(shared) else None
    return shared or "/"


def path_between(root: str | None, folder: str) -> str:
    """Return what goes before a name in `folder` to name it from `root`, if there is such a folder above."""
    return f"{folder.rstrip('/')}/"[len(root) :].lstrip("/") if root else ""


def marks(number: int) -> Iterator[str]:
    """Yield the marks to try, in turn, on a name from the dataset or frame of this number: first none."""
    return (f"#{number}" * count for count in itertools.count())


def longer_names(root: str, name: str) -> Iterator[str]:
    """Yield the names to try for an appended file: its own, with ever more folders, and then a number."""
    yield (longer := name)
    for folder in reversed(root.rpartition("://")[2].strip("/").split("/")):
        yield (longer := f"{folder}/{longer}")
    yield from (f"{number}/{name}" for number in itertools.count(2))
