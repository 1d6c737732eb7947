"""Time each format, as many small files and as a few large ones, beside a plain two-process loop."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import SHARDMILL, Command, measure, race

_LARGE_FILES = 4
_DISTINCT_FILES = 4  # The rest are links to these, which saves time and room.


class Case(NamedTuple):
    suffix: str
    write: Callable[[Path, int, np.random.Generator], object]  # A file of about this many decoded bytes.
    reader: str  # The loop's "module:function", which takes a path and returns a table.
    megabytes: float = 400  # In all.
    small_kilobytes: float = 100
    options: tuple[str, ...] = ()
    is_one_row: bool = False  # Then a larger job is more files, as a row must fit in memory.


def _table(nbytes: int, random: np.random.Generator) -> pa.Table:
    rows = max(1, nbytes // 80)
    words = np.array([f"{word:x} street" for word in random.integers(1 << 20, 1 << 40, 5000)])
    return pa.table(
        {
            "id": np.arange(rows),
            "count": random.integers(-1000, 1000, rows),
            "x": random.normal(size=rows),
            "price": random.integers(1, 100_000, rows) / 100,
            "place": random.choice(words, rows),
            "valid": random.random(rows) < 0.5,
        }
    )


def _arrays(nbytes: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    rows = max(2, nbytes // 1024)
    return {"x": random.integers(0, 64, (rows, 16, 16)).astype("f4"), "y": np.arange(rows)}


def _write_zarr(path: Path, nbytes: int, random: np.random.Generator) -> None:
    import zarr

    group = zarr.open_group(path, mode="w")
    for name, values in _arrays(nbytes, random).items():
        group.create_array(
            name, data=values, chunks=(min(len(values), (1 << 20) // values[0].nbytes), *values.shape[1:])
        )


def _write_netcdf3(path: Path, nbytes: int, random: np.random.Generator) -> None:
    import netCDF4

    arrays = _arrays(nbytes, random)
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        for name, size in {"step": None, "row": 16, "column": 16}.items():
            file.createDimension(name, size)
        file.createVariable("x", "f4", ("step", "row", "column"))
        file.createVariable("y", "i4", ("step",))
        for name, values in arrays.items():
            file[name][:] = values


def _write_arrow(path: Path, nbytes: int, random: np.random.Generator) -> None:
    table = _table(nbytes, random)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, 1 << 16)


def _write_csv(path: Path, nbytes: int, random: np.random.Generator) -> None:
    with pa.output_stream(str(path)) as stream:
        pyarrow.csv.write_csv(_table(nbytes, random), stream)


def _write_json(path: Path, nbytes: int, random: np.random.Generator) -> None:
    rows = map(json.dumps, _table(nbytes * 2 // 3, random).to_pylist())
    path.write_text("\n".join(rows) + "\n" if path.suffix == ".jsonl" else "[" + ",\n".join(rows) + "]")


def _write_text(path: Path, nbytes: int, random: np.random.Generator) -> None:
    path.write_bytes(random.choice(np.frombuffer(b"etaoin shrdlu " * 6 + b"\n", np.uint8), nbytes).tobytes())


def _loop(name: str) -> str:
    return f"benchmarks.peers.loop:read_{name}"


CASES = {
    "npy": Case(".npy", lambda path, *size: np.save(path, _arrays(*size)["x"]), _loop("npy"), 800),
    "npz": Case(".npz", lambda path, *size: np.savez_compressed(path, **_arrays(*size)), _loop("npz")),
    "zarr": Case(".zarr", _write_zarr, _loop("zarr"), small_kilobytes=1000),
    "netcdf3": Case(".nc", _write_netcdf3, _loop("netcdf"), 800),
    "parquet": Case(
        ".parquet",
        lambda path, *size: pyarrow.parquet.write_table(_table(*size), path),
        _loop("parquet"),
        800,
    ),
    "arrow": Case(".arrow", _write_arrow, _loop("arrow"), 800),
    "csv": Case(".csv", _write_csv, _loop("csv")),
    "csv.gz": Case(".csv.gz", _write_csv, _loop("csv"), 200),
    "jsonl": Case(".jsonl", _write_json, _loop("json_lines")),
    "json": Case(".json", _write_json, _loop("json"), 100),
    "text": Case(".txt", _write_text, _loop("text")),
    "binary": Case(
        ".bin",
        lambda path, nbytes, random: path.write_bytes(random.bytes(nbytes)),
        _loop("binary"),
        options=("--reader", "binary"),
        is_one_row=True,
    ),
}


def make(case: Case, folder: Path, files: int, nbytes: float) -> Path:
    folder.mkdir()
    paths = [folder / f"{number:06}{case.suffix}" for number in range(files)]
    for number, path in enumerate(paths):
        if number < _DISTINCT_FILES:
            case.write(path, int(nbytes / files), np.random.default_rng(number))
        elif (original := paths[number % _DISTINCT_FILES]).is_dir():
            shutil.copytree(original, path, copy_function=os.link)
        else:
            os.link(original, path)
    return folder


def _rows_in(folder: Path) -> int:
    return sum(pa.ipc.open_file(pa.memory_map(str(path))).read_all().num_rows for path in folder.iterdir())


def _convert(case: Case, source: Path, output: Path) -> Command:
    return [*SHARDMILL, "convert", source, "-o", output, "--workers", "2", *case.options]


def compare(case: Case, files: int, nbytes: float, scratch: Path, repeats: int) -> list[str]:
    source, ours, theirs = make(case, scratch / "in", files, nbytes), scratch / "ours", scratch / "loop"
    loop = [sys.executable, "-m", "benchmarks.peers.loop", case.reader, source, theirs]
    found = race({"ours": (_convert(case, source, ours), ours), "loop": (loop, theirs)}, repeats)
    if _rows_in(ours / "data") != _rows_in(theirs):
        sys.exit(f"shardmill and the loop wrote different numbers of rows for {case.suffix} files")
    cells = [
        f"{one.seconds:.2f} s, {one.cpu_seconds:.2f} s of CPU, {one.megabytes:.0f} MB"
        for one in found.values()
    ]
    return [*cells, f"{found['ours'].seconds / found['loop'].seconds:.2f}x"]


def peak_megabytes(case: Case, nbytes: float, folder: Path | None) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        files = max(1, int(nbytes / case.small_kilobytes / 1e3)) if case.is_one_row else 1
        source = make(case, Path(scratch, "in"), files, nbytes)
        return measure(_convert(case, source, Path(scratch, "ours"))).megabytes


def main(cases: Mapping[str, Case]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--folder", type=Path, help="where to write the files")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--memory", action="store_true", help="instead, compare a job with one ten times its size"
    )
    options = parser.parse_args()
    headings = ["A job", "Ten times the size"] if options.memory else ["Files", "shardmill", "Loop", "Ratio"]
    print(f"| Format | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    for name in options.cases:
        case = cases[name]
        nbytes = case.megabytes * options.scale * 1e6
        if options.memory:
            peaks = (peak_megabytes(case, size, options.folder) for size in (nbytes / 10, nbytes))
            print(f"| {name} | {' | '.join(f'{peak:.0f} MB' for peak in peaks)} |", flush=True)
            continue
        for files in (max(2, int(nbytes / case.small_kilobytes / 1e3)), _LARGE_FILES):
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                cells = compare(case, files, nbytes, Path(scratch), options.repeats)
            print(f"| {name} | {files:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(CASES)
