"""Print, as JSON, what each library finds in some data folders. This process never imports shardmill."""

import json
import sys
from pathlib import Path

import datasets
import duckdb
import pandas
import polars
import pyarrow.dataset


def read(data, format):
    files = f"{data}/*.{format}"
    table = pyarrow.dataset.dataset(data, format=format)
    is_parquet = format == "parquet"
    if is_parquet:
        frame = pandas.read_parquet(data)
    else:
        frame = pandas.concat(map(pandas.read_feather, sorted(data.iterdir())))
    query = duckdb.read_parquet(files) if is_parquet else duckdb.from_arrow(table)
    found = {
        "pyarrow": table.to_table().to_pydict(),
        "pandas": frame.to_dict("list"),
        "polars": (polars.read_parquet if is_parquet else polars.read_ipc)(files).to_dict(as_series=False),
        "duckdb": dict(zip(query.columns, zip(*query.fetchall(), strict=True), strict=True)),
    }
    if "lists" in data.parent.name:
        loaded = datasets.load_dataset(format, data_files=files, split="train", cache_dir=f"{data}-cache")
        found["datasets"] = loaded.to_dict()
    return found


if __name__ == "__main__":
    everything = {Path(out).name: read(Path(out, "data"), Path(out).suffix[1:]) for out in sys.argv[1:]}
    assert "shardmill" not in sys.modules
    json.dump(everything, sys.stdout, default=lambda array: array.tolist())
