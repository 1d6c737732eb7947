"""What the readers of SQL tables and MongoDB collections share.

A first job reads one *piece* of the table, and each append another. A piece is listed as *blocks* of
consecutive rows, each with a count and a checksum, by which a split can tell that it read the listed version.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from shardmill.storage.errors import ShardmillError, SnapshotLost, TransientError, UsageError
from shardmill.tasks.readers.listing import ListedInput

MOST_BLOCKS = 256  # In a piece. More would bloat the instructions of every split.
UNPINNED = "unpinned"  # The stamp of a peek, which reads the rows as they are, uncounted and unchecked.
_FEWEST_ROWS = 100


def rows_in_a_block(total: int) -> int:
    """Choose the size of a block for a table of `total` rows."""
    return max(_FEWEST_ROWS, -(-total // MOST_BLOCKS))


def piece_name(name: str, held: Sequence[ListedInput]) -> str:
    """The `_source` of the rows that follow those `held`: `events`, then `events#2` and so on."""
    return f"{name}#{len(held) + 1}" if held else name


class KeySummary(NamedTuple):
    """A summary of the keys in a range."""

    rows: int
    checksum: int  # The sum of their hashes.


def refuse_late_rows(ranges: Iterable[tuple[KeySummary, KeySummary]], key: str) -> None:
    """Refuse an append that may miss a row. Each pair is a held range, as it was read and as it is now."""
    changed = [(then, now) for then, now in ranges if now.rows and now != then]
    if late := sum(max(now.rows - then.rows, 0) for then, now in changed):
        raise UsageError(
            f"append takes only rows past the last {key}, and would miss {late:,} new "
            f"row{'s' * (late > 1)} with an earlier, equal or null {key}: use --mode sync"
        )
    if changed:
        raise UsageError(
            f"rows up to the last {key} have been deleted or given other keys, so append cannot tell whether "
            "it would miss a new one among them: use --mode sync, which drops the deleted rows too"
        )


def raise_changed(address: str) -> NoReturn:
    """Report that a split's rows are not those that were listed."""
    raise SnapshotLost(
        f"the rows of {address} changed while they were being read, and the version that the job began "
        "with is gone: run again to read the new one"
    )


@contextlib.contextmanager
def retrying(address: str) -> Iterator[None]:
    """Have a split read again after any error of its client. The listing has shown that it can be read."""
    try:
        yield
    except (ShardmillError, MemoryError):
        raise
    except Exception as error:
        raise TransientError(f"cannot read {address} ({type(error).__name__}: {error})") from None
