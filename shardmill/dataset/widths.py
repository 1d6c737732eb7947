"""Find the width of a column of sparse rows among a dataset's constants."""

import numpy as np

from shardmill.dataset.sidecars import ZippedTable
from shardmill.dataset.table import Table
from shardmill.storage.columns.decode import to_numpy


def sparse_width(table: Table, name: str) -> int | None:
    """Return the width that the first source to state one has, or None if none does."""
    if isinstance(table, ZippedTable):
        return sparse_width(*((table.side, table.names[name]) if name in table.names else (table.main, name)))
    # AnnData and SciPy state (rows, columns). 10x Genomics states the matrix that has our rows as columns.
    axes = {f"{name}@shape": 1, f"{name}/shape": 0 if f"{name}/barcodes" in table.kinds else 1}
    axes |= {"shape": 1} if name == "matrix" else {}
    for snapshot, source in table.sources.origins.values():
        for key, value in snapshot.constants(source):
            if key in axes and np.shape(shape := np.asarray(to_numpy(value))) == (1, 2):
                return int(shape[0, axes[key]])
    return None
