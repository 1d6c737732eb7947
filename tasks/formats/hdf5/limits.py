"""Refuse what a small file can declare but no machine could read in reasonable time or memory."""

from collections.abc import Hashable

from shardmill.storage.errors import InputError

DEEPEST_TYPE = 32
DEEPEST_VIRTUAL = 4

_DEEPEST_GROUP = 100
_LARGEST_CHUNK = 2 << 30
_LARGEST_OVERSIZED_CHUNK = 128 << 20  # For one that lies mostly outside its dataset.
_FREE_REPEATS, _REPEATS_PER_LINK = 20_000, 100


def check_group_depth(path: str) -> None:
    if path.count("/") >= _DEEPEST_GROUP:
        raise InputError(f"its groups are nested more than {_DEEPEST_GROUP} deep, which is the limit")


def chunk_problem(chunk_bytes: int, dataset_bytes: int) -> str:
    """Say why chunks that must be decoded whole are too large, or return nothing if they are not."""
    is_oversized = chunk_bytes > 8 * dataset_bytes
    limit = _LARGEST_OVERSIZED_CHUNK if is_oversized else _LARGEST_CHUNK
    if not dataset_bytes or chunk_bytes <= limit:
        return ""
    return (
        f"its compressed chunks hold {chunk_bytes >> 20:,} MiB each, over the limit of {limit >> 20:,} MiB"
        f"{' for so small a dataset' if is_oversized else ''}; choose smaller ones with h5repack -l CHUNK=…"
    )


class RepeatGuard:
    """Refuses a file whose groups are linked from too many places: n groups can make 2**n paths."""

    def __init__(self) -> None:
        self._first_places: dict[Hashable, int] = {}
        self._allowance = _FREE_REPEATS

    def count(self, path: str, identity: Hashable, members: int) -> None:
        if identity not in self._first_places:
            self._first_places[identity] = hash(path)
            self._allowance += _REPEATS_PER_LINK * members
        elif self._first_places[identity] != hash(path):
            self._allowance -= members
        if self._allowance < 0:
            raise InputError(
                f"its links repeat the same groups more than {_REPEATS_PER_LINK} times over, the limit"
            )
