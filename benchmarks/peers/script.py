"""What a skilled user writes with h5py and pyarrow, a file to a process: script.py INPUT OUTPUT [FORMAT]"""

import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import without_pandas  # noqa: F401

BLOCK_BYTES = 64 << 20


def to_arrow(values: np.ndarray) -> pa.Array:
    fields = {"real": values.real, "imag": values.imag} if np.iscomplexobj(values) else {}
    if fields := fields or {name: values[name] for name in values.dtype.names or ()}:
        return pa.StructArray.from_arrays(list(map(to_arrow, fields.values())), list(fields))
    if values.ndim > 1:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
    if values.dtype.kind == "S":
        return pa.array(values).cast(pa.large_string())
    if isinstance(values[0], bytes):
        return pa.array(values, pa.large_string())
    return pa.array(np.ascontiguousarray(values))


def open_writer(target: Path, schema: pa.Schema) -> Any:
    if target.suffix == ".arrow":
        return pa.ipc.new_file(target, schema)
    import pyarrow.parquet as pq

    return pq.ParquetWriter(target, schema, compression="zstd")


def convert(source: Path, target: Path) -> None:
    with h5py.File(source) as file:
        found: list[tuple[str, h5py.HLObject]] = []
        file.visititems(lambda *item: found.append(item))
        datasets = {name: node for name, node in found if isinstance(node, h5py.Dataset)}
        rows = min(map(len, datasets.values()))
        step = max(1, rows * BLOCK_BYTES // sum(dataset.nbytes for dataset in datasets.values()))
        writer = None
        for start in range(0, rows, step):
            columns = {name: to_arrow(dataset[start : start + step]) for name, dataset in datasets.items()}
            batch = pa.record_batch(columns)
            if writer is None:
                writer = open_writer(target, batch.schema)
            writer.write_batch(batch)
        writer.close()


def run(convert_file: Callable[[Path, Path], None]) -> None:
    sources, output = sorted(Path(sys.argv[1]).iterdir()), Path(sys.argv[2])
    suffix = (sys.argv[3:] or ["arrow"])[0]
    output.mkdir()
    with multiprocessing.Pool() as pool:
        pool.starmap(convert_file, [(source, output / f"{source.stem}.{suffix}") for source in sources])


if __name__ == "__main__":
    run(convert)
