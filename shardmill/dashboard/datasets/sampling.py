"""Choose the rows that the page's statistics are taken from."""

import math

import numpy as np

from shardmill.dataset.table import Rows, Table, cut, pick

_MOST_ROWS = 2_000_000
_MOST_BLOCKS = 256  # Each may be a file to open, however few its rows.


def sample(table: Table, rows: Rows, fitting: float) -> Rows:
    """Return all of `rows` if they are cheap to read, and otherwise equal runs spread evenly among them.

    The runs are spread over rows, not blocks, so each block counts by its rows. They are the same each time.
    `fitting` is how many rows may be read.
    """
    edges, most_blocks = table.blocks.edges, _MOST_BLOCKS
    if table.rows and not table.is_mapped:  # To read any of a block is to unpack all of it.
        most_blocks = min(most_blocks, math.ceil((len(edges) - 1) * fitting / table.rows))
    wanted = min(max(int(fitting), 1), _MOST_ROWS, len(rows))
    if wanted == len(rows) and len(cut(rows, edges)) <= most_blocks:
        return rows
    count = min(most_blocks, wanted)
    length = wanted // count
    while True:
        starts = np.arange(count) * (len(rows) - length) // max(count - 1, 1)
        chosen = pick(rows, (starts[:, None] + np.arange(length)).ravel())
        if len(cut(chosen, edges)) <= 2 * most_blocks:  # A run may lie across the edge between two.
            return chosen
        length //= 2
