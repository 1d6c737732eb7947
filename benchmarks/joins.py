"""Time joins beside DuckDB and Polars, and count the bytes that `sm.load` reads (Linux).

`wide` joins rows of 8 kB with a CSV of labels. `large` joins two tables of scalars of one length, whose
right side is too large to hold. Run it at two scales to see how time and memory grow.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import shardmill as sm
from benchmarks.frames import bytes_read
from benchmarks.measure import race

PROGRAMS = {
    "shardmill": "import shardmill as sm; "
    "sm.read(left).join(sm.read(right), on='id').convert(out, format='parquet', progress=False)",
    "duckdb": "import duckdb, os; os.mkdir(out); "
    "duckdb.sql(f\"copy (from '{left}' join '{right}' using (id)) "
    "to '{out}/0.parquet' (format parquet, compression zstd)\")",
    "polars": "import os, polars as pl; os.mkdir(out); "
    "scan = pl.scan_csv if 'csv' in right else pl.scan_parquet; "
    "pl.scan_parquet(left).join(scan(right), on='id').sink_parquet(f'{out}/0.parquet', compression='zstd')",
}
ARGUMENTS = "import sys; left, right, out = sys.argv[1:]; "


def write_wide(folder: Path, files: int) -> tuple[Path, Path]:
    random, rows = np.random.default_rng(0), 32_000
    for number in range(files):
        values = pa.FixedSizeListArray.from_arrays(random.random(rows * 2048, np.float32), 2048)
        table = pa.table({"id": np.arange(rows) + number * rows, "x": values})
        options = {"row_group_size": 2000, "use_dictionary": False, "compression": "none"}
        pq.write_table(table, folder / f"{number}.parquet", **options)
    labels = {"id": random.permutation(files * rows), "label": random.integers(9, size=files * rows)}
    pa.csv.write_csv(pa.table(labels), folder / "labels.csv")
    return folder / "*.parquet", folder / "labels.csv"


def write_large(folder: Path, files: int) -> tuple[Path, Path]:
    random, rows = np.random.default_rng(0), 1_000_000
    for side, names in (("left", "ab"), ("right", "cdef")):
        for number, ids in enumerate(np.split(random.permutation(files * rows), files)):
            table = pa.table({"id": ids, **{name: random.random(rows).round(3) for name in names}})
            pq.write_table(table, folder / f"{side}-{number}.parquet", row_group_size=250_000)
    return folder / "left-*.parquet", folder / "right-*.parquet"


def compare_joins(case: str, scratch: Path, scale: float, tools: list[str], repeats: int) -> None:
    left, right = (write_wide if case == "wide" else write_large)(scratch, max(1, round(4 * scale)))
    out = scratch / "out"
    commands = {
        tool: ([sys.executable, "-c", ARGUMENTS + PROGRAMS[tool], left, right, out], out) for tool in tools
    }
    for tool, (seconds, cpu_seconds, megabytes) in race(commands, repeats).items():
        print(f"{case}, {tool}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {megabytes:.0f} MB")


def count_loaded_bytes(scratch: Path, scale: float) -> None:
    """Load 1% of the rows of 20 HDF5 files, 2 GB in all, by a catalogue in random order."""
    random, rows = np.random.default_rng(0), round(400 * scale)
    values = random.integers(256, size=(rows, 500, 500), dtype=np.uint8)
    for number in range(20):
        with h5py.File(scratch / f"{number}.h5", "w") as file:
            file.create_dataset("vil", data=values, chunks=(1, 500, 500) if number % 2 else None)
    order = random.permutation(20 * rows)
    names = [f"{number}.h5" for number in order // rows]
    table = {"file": names, "at": order % rows, "draw": np.arange(len(order)) % 100}
    pa.csv.write_csv(pa.table(table), scratch / "catalogue.csv")
    frame = sm.read(scratch / "catalogue.csv")
    frame["vil"] = sm.load(frame["file"], path="vil", index=frame["at"])
    read, stored = bytes_read(frame[frame["draw"] == 0], scratch / "out"), 20 * values.nbytes
    print(f"Loading 1% of {stored:,} bytes reads {read:,}, imports included: {read / stored:.2%}.")


def parse_options(description: str, cases: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=cases)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tools", nargs="+", choices=list(PROGRAMS), default=list(PROGRAMS))
    return parser.parse_args()


def main() -> None:
    options = parse_options(__doc__, ["wide", "large", "load"])
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            if case == "load":
                count_loaded_bytes(Path(scratch), options.scale)
            else:
                compare_joins(case, Path(scratch), options.scale, options.tools, options.repeats)


if __name__ == "__main__":
    main()
