"""A plain two-process loop: read each file with its own library, and write the rows as Arrow.

    python -m benchmarks.peers.loop MODULE:FUNCTION FOLDER OUTPUT

The function takes a path and returns a table. Each process writes one file, and checks nothing.
"""

import json
import multiprocessing
import pkgutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


def column(values: Any) -> pa.Array:
    """As `pa.array`, which would first import pandas."""
    flat = np.ascontiguousarray(values).reshape(-1)
    cells = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])
    return cells if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(cells, values[0].size)


def _table(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_batches([pa.RecordBatch.from_arrays(list(columns.values()), list(columns))])


def read_npy(path: Path) -> pa.Table:
    return _table({"data": column(np.load(path))})


def read_npz(path: Path) -> pa.Table:
    with np.load(path) as arrays:
        return _table({name: column(values) for name, values in arrays.items()})


def read_zarr(path: Path) -> pa.Table:
    import zarr

    return _table(
        {name: column(array[:]) for name, array in sorted(zarr.open_group(path, mode="r").arrays())}
    )


def read_netcdf(path: Path) -> pa.Table:
    import netCDF4

    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        return _table({name: column(variable[:]) for name, variable in file.variables.items()})


def read_parquet(path: Path) -> pa.Table:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path).read()


def read_arrow(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.OSFile(str(path))).read_all()


def read_csv(path: Path) -> pa.Table:
    import pyarrow.csv

    return pyarrow.csv.read_csv(str(path))


def read_json_lines(path: Path) -> pa.Table:
    import pyarrow.json

    return pyarrow.json.read_json(str(path))


def read_json(path: Path) -> pa.Table:
    return pa.Table.from_pylist(json.loads(path.read_bytes()))


def read_text(path: Path) -> pa.Table:
    return _table({"text": pa.array(path.read_text().splitlines(), pa.large_string())})


def read_binary(path: Path) -> pa.Table:
    return _table({"bytes": pa.array([path.read_bytes()], pa.large_binary())})


def _convert(reader: str, paths: list[Path], output: Path) -> None:
    tables = map(pkgutil.resolve_name(reader), paths)
    first = next(tables)
    with pa.ipc.new_file(str(output), first.schema) as writer:
        writer.write_table(first)
        del first
        for table in tables:
            writer.write_table(table)


def main(reader: str, folder: str, output: str) -> None:
    paths = sorted(Path(folder).iterdir())
    halves = filter(None, (paths[: len(paths) // 2], paths[len(paths) // 2 :]))
    Path(output).mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(_convert, [(reader, half, Path(output, f"{n}.arrow")) for n, half in enumerate(halves)])


if __name__ == "__main__":
    main(*sys.argv[1:])
