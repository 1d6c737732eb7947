"""Versioned tables, beside a plain loop on each one's client: python -m benchmarks.lakes FOLDER [KIND...]

Each table has eight files of mixed columns. The loop writes one Arrow file, and both sides flush to disk.
With --memory, only shardmill runs, on that table and on one with ten times the rows in each file.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measure import SHARDMILL, measure, race

FILES = 8
ROW_BYTES = 300
OPENERS = {
    "delta": "import deltalake as d; batches = pa.RecordBatchReader.from_stream(d.DeltaTable(table).scan())",
    "iceberg": """import glob; from pyiceberg.table import StaticTable
newest = max(glob.glob(table + "/metadata/*.json"))
batches = StaticTable.from_metadata(newest).scan().to_arrow_batch_reader()""",
    "lance": "import lance; batches = lance.dataset(table).to_batches()",
    "hudi": "import hudi; batches = hudi.HudiTable(table).read_stream()",
}
LOOP = """import os, sys, pyarrow as pa
table, output = sys.argv[1:]
os.mkdir(os.path.dirname(output))
{}
batches = iter(batches)
first = next(batches)
with pa.ipc.new_file(output, first.schema) as writer:
    writer.write_batch(first)
    for batch in batches:
        writer.write_batch(batch)
"""


def files(megabytes: int) -> Iterator[pa.Table]:
    random, rows = np.random.default_rng(0), megabytes * 10**6 // FILES // ROW_BYTES
    for number in range(FILES):
        trace = pa.ListArray.from_arrays(np.arange(rows + 1) * 64, random.random(rows * 64, "f4"))
        labels = pa.array([f"station {n:05}" for n in range(1000)]).take(random.integers(1000, size=rows))
        yield pa.table(
            {"n": np.arange(rows) + number * rows, "x": random.random(rows), "label": labels, "trace": trace}
        )


def write_delta(folder: Path, megabytes: int) -> None:
    import deltalake

    for rows in files(megabytes):
        deltalake.write_deltalake(folder, rows, mode="append")


def write_iceberg(folder: Path, megabytes: int) -> None:
    from pyiceberg.catalog.memory import InMemoryCatalog

    catalog = InMemoryCatalog("bench", warehouse=folder.as_uri())
    catalog.create_namespace("bench")
    table = catalog.create_table("bench.t", next(files(1)).schema, folder.as_uri())
    for rows in files(megabytes):
        table.append(rows)


def write_lance(folder: Path, megabytes: int) -> None:
    import lance

    for rows in files(megabytes):
        lance.write_dataset(rows, folder, mode="append" if folder.exists() else "create")


def write_hudi(folder: Path, megabytes: int) -> None:
    """No Python library writes Hudi, so this lays out one copy-on-write commit."""
    import pyarrow.parquet as pq

    (folder / ".hoodie").mkdir(parents=True)
    properties = {"name": "t", "type": "COPY_ON_WRITE", "version": 6, "recordkey.fields": "n"}
    lines = [f"hoodie.table.{name}={value}" for name, value in properties.items()]
    (folder / ".hoodie/hoodie.properties").write_text("\n".join([*lines, "hoodie.timeline.layout.version=1"]))
    instant, written = "20240101000000000", []
    for number, rows in enumerate(files(megabytes)):
        for column in ("file_name", "partition_path", "record_key", "commit_seqno", "commit_time"):
            rows = rows.add_column(0, f"_hoodie_{column}", pa.repeat(instant, len(rows)))
        written.append({"fileId": f"f{number}-0", "path": f"f{number}-0_0-0-0_{instant}.parquet"})
        pq.write_table(rows, folder / written[-1]["path"])
    types = {
        "n": "long",
        "x": "double",
        "label": "string",
        "trace": {"type": "array", "items": ["null", "float"]},
    }
    schema = {
        "type": "record",
        "name": "t",
        "fields": [{"name": n, "type": ["null", t]} for n, t in types.items()],
    }
    commit = {"partitionToWriteStats": {"": written}, "extraMetadata": {"schema": json.dumps(schema)}}
    (folder / f".hoodie/{instant}.commit").write_text(json.dumps(commit))


WRITERS = {"delta": write_delta, "iceberg": write_iceberg, "lance": write_lance, "hudi": write_hudi}


def table_of(folder: Path, kind: str, megabytes: int) -> Path:
    """Make a table, unless an earlier run has."""
    if not (table := folder / f"{kind}-{megabytes}").exists():
        WRITERS[kind](table, megabytes)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(WRITERS))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    given = parser.parse_args()
    folder = given.folder.resolve()
    output = folder / "out"
    for kind in given.kinds:
        table = table_of(folder, kind, given.megabytes)
        if given.memory:
            for each in (table, table_of(folder, kind, 10 * given.megabytes)):
                shutil.rmtree(output, ignore_errors=True)
                print(f"{each.name}: {measure([*SHARDMILL, 'convert', each, '-o', output]).megabytes:.0f} MB")
            continue
        loop = [sys.executable, "-c", LOOP.format(OPENERS[kind]), table, output / "rows.arrow"]
        commands = {"ours": ([*SHARDMILL, "convert", table, "-o", output], output), "loop": (loop, output)}
        ours, theirs = race(commands, given.repeats, sync=True).values()
        print(
            f"{kind}: {ours.seconds:.2f} s and {ours.megabytes:.0f} MB, against the loop's "
            f"{theirs.seconds:.2f} s and {theirs.megabytes:.0f} MB: {theirs.seconds / ours.seconds:.2f}x"
        )
    shutil.rmtree(output, ignore_errors=True)


if __name__ == "__main__":
    main()
