"""Time a shuffle and a sort beside DuckDB and Polars. Run it at two scales to see how time and memory grow.

`wide` shuffles rows of 8 kB and `narrow` sorts rows of six scalars, both into zstd Parquet. `sources` writes,
opens, batches and reads again a shuffled dataset that has many sources.
"""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.joins import parse_options, write_wide
from benchmarks.measure import Measurement, race

PROGRAMS = {
    "shardmill": "import shardmill as sm; sm.read(files).{}.convert(out, format='parquet', progress=False)",
    "duckdb": "import duckdb, os; os.mkdir(out); duckdb.sql(f\"copy (from '{{files}}' order by {}) "
    "to '{{out}}/0.parquet' (format parquet, compression zstd)\")",
    "polars": "import os, polars as pl; os.mkdir(out); "
    "pl.scan_parquet(files).sort({}).sink_parquet(f'{{out}}/0.parquet', compression='zstd')",
}
ORDERS = {
    "wide": {"shardmill": "shuffle(seed=0)", "duckdb": "hash(id)", "polars": "pl.col('id').hash()"},
    "narrow": {"shardmill": "sort('key')", "duckdb": "key", "polars": "'key'"},
}
USES = {
    "convert without a shuffle": "sm.read(files, groups='/*').convert(out, progress=False)",
    "shuffle": "sm.read(files, groups='/*').shuffle(0).convert(out, progress=False)",
    "open": "ds = sm.open(shuffled); ds.constants(ds[0]['_source']); ds.sources",
    "batches": "for batch in sm.open(shuffled).batches(4096): batch['_source']",
    "filter into a new dataset": "sm.read(shuffled).filter('n % 2 == 0').convert(out, progress=False)",
}


def write_narrow(folder: Path, files: int) -> Path:
    random, rows = np.random.default_rng(0), 2_000_000
    stations = pa.array([f"station-{number}" for number in range(500)])
    for number in range(files):
        columns = {
            "id": np.arange(rows) + number * rows,
            "key": random.integers(10**12, size=rows),
            "a": random.random(rows).round(4),
            "b": random.normal(size=rows).round(3),
            "ok": random.random(rows) < 0.5,
            "name": stations.take(random.integers(500, size=rows)),
        }
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=250_000)
    return folder / "*.parquet"


def show(name: str, measured: Measurement) -> None:
    print(
        f"{name}: {measured.seconds:.2f} s, {measured.cpu_seconds:.2f} s of CPU, {measured.megabytes:.0f} MB"
    )


def compare_orders(case: str, scratch: Path, scale: float, tools: list[str], repeats: int) -> None:
    count, out = max(1, round(4 * scale)), scratch / "out"
    files = write_wide(scratch, count)[0] if case == "wide" else write_narrow(scratch, count)
    programs = {tool: PROGRAMS[tool].format(ORDERS[case][tool]) for tool in tools}
    commands = {
        tool: ([sys.executable, "-c", f"import sys; files, out = sys.argv[1:]; {program}", files, out], out)
        for tool, program in programs.items()
    }
    for tool, measured in race(commands, repeats).items():
        show(f"{case}, {tool}", measured)


def use_many_sources(scratch: Path, scale: float, repeats: int) -> None:
    """There are 20,000 groups at any scale, of 400 rows each at scale 1."""
    rows, shuffled = max(1, round(400 * scale)), scratch / "shuffled"
    for number in range(4):
        with h5py.File(scratch / f"{number}.h5", "w") as file:
            for group in range(5000):
                file[f"g{group}/n"] = np.arange(rows) + group
                file[f"g{group}"].attrs["gain"] = group
    for name, program in USES.items():
        out = shuffled if name == "shuffle" else scratch / "out"
        program = f"import sys, shardmill as sm; files, shuffled, out = sys.argv[1:]\n{program}"
        command = [sys.executable, "-c", program, scratch / "*.h5", shuffled, out]
        show(f"sources, {name}", race({name: (command, out)}, repeats)[name])


def main() -> None:
    options = parse_options(__doc__, ["wide", "narrow", "sources"])
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            if case == "sources":
                use_many_sources(Path(scratch), options.scale, options.repeats)
            else:
                compare_orders(case, Path(scratch), options.scale, options.tools, options.repeats)


if __name__ == "__main__":
    main()
