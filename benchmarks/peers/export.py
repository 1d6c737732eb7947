"""The loop that people write by hand: read HDF5 files with h5py, and feed Lance or Delta.

Usage: python export.py lance|delta FOLDER OUT
"""

import itertools
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

BATCH_BYTES = 16 << 20


def column(values, to):
    if values.dtype.kind == "c":
        return pa.StructArray.from_arrays(
            [column(values.real, to), column(values.imag, to)], ["real", "imag"]
        )
    if to == "delta" and values.dtype == np.uint8:
        values = values.astype(np.int16)
    if to == "lance" and values.ndim > 2:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    cells = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        cells = pa.FixedSizeListArray.from_arrays(cells, size)
    return cells


def batches(folder, to):
    for path in sorted(Path(folder).glob("*.h5")):
        with h5py.File(path) as file:
            rows = len(next(iter(file.values())))
            step = max(1, rows * BATCH_BYTES // sum(dataset.nbytes for dataset in file.values()))
            for start in range(0, rows, step):
                yield pa.record_batch({name: column(file[name][start : start + step], to) for name in file})


def main(to, folder, output):
    first = next(rest := batches(folder, to))
    reader = pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], rest))
    if to == "lance":
        import lance

        lance.write_dataset(reader, output)
    else:
        import deltalake

        deltalake.write_deltalake(output, reader)


if __name__ == "__main__":
    main(*sys.argv[1:])
