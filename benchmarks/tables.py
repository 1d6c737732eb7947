"""Time CSV, JSON Lines and Parquet to zstd Parquet, and a selective filter, beside DuckDB and Polars."""

import statistics
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.agreement import digests
from benchmarks.joins import parse_options
from benchmarks.measure import Measurement, race
from benchmarks.reordering import show, write_narrow

# For each case, the suffix of its files and the rows that it keeps, in words that all three tools know.
CASES = {
    "csv": ("csv", ""),
    "jsonl": ("jsonl", ""),
    "parquet": ("parquet", ""),
    "filter": ("parquet", "id < 1000"),
}
PROGRAMS = {
    "shardmill": "import shardmill as sm; rows = sm.read(files); "
    "(rows.filter(where) if where else rows).convert(out, format='parquet', progress=False)",
    "duckdb": "import duckdb; os.mkdir(out); duckdb.sql(f\"copy (from '{files}' where {where or True}) "
    "to '{out}/0.parquet' (format parquet, compression zstd)\")",
    "polars": "import polars as pl; os.mkdir(out); "
    "rows = getattr(pl, 'scan_' + files.split('.')[-1].replace('jsonl', 'ndjson'))(files); "
    "(rows.filter(pl.sql_expr(where)) if where else rows)"
    ".sink_parquet(f'{out}/0.parquet', compression='zstd')",
}


def write_inputs(folder: Path, suffix: str, scale: float) -> Path:
    write_narrow(folder, max(1, round(4 * scale)))
    for path in folder.glob("*.parquet"):
        if suffix == "csv":
            pl.scan_parquet(path).sink_csv(path.with_suffix(".csv"))
        elif suffix == "jsonl":
            pl.scan_parquet(path).head(1_000_000).sink_ndjson(path.with_suffix(".jsonl"))
    return folder / f"*.{suffix}"


def compare(case: str, scratch: Path, scale: float, tools: list[str], repeats: int) -> dict[str, Measurement]:
    """Time each tool, and check that all wrote the same values in the same order."""
    suffix, where = CASES[case]
    files, commands = write_inputs(scratch, suffix, scale), {}
    for tool in tools:
        program = f"import os, sys; files, where, out = sys.argv[1:]; {PROGRAMS[tool]}"
        commands[tool] = [sys.executable, "-c", program, files, where, scratch / tool], scratch / tool
    found = race(commands, repeats)
    first, *others = (digests(scratch / tool) for tool in tools)
    if not first or any(other != first for other in others):
        sys.exit(f"the tools wrote different values for {case}")
    return found


def main() -> None:
    options, ratios = parse_options(__doc__, list(CASES)), []
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            found = compare(case, Path(scratch), options.scale, options.tools, options.repeats)
        for tool, measured in found.items():
            show(f"{case}, {tool}", measured)
        if (ours := found.pop("shardmill", None)) and found:
            ratios.append(min(found.values()).seconds / ours.seconds)
            print(f"{case}: {ratios[-1]:.2f}x the speed of the faster peer", flush=True)
    if ratios:
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
