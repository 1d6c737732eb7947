"""`OUT/data` opens without shardmill."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import convert

OUTPUTS = ["tensors.arrow", "tensors.parquet", "lists.arrow", "lists.parquet"]
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "n": np.arange(6),
    "cube": RANDOM.random((6, 2, 3), "f4"),
    "image": RANDOM.integers(256, size=(6, 2, 3), dtype="u1"),
    "wave": np.resize(np.int16([-32768, 32767, 5, 0, -1]), (6, 200)),
    "depth": np.resize(np.uint16([0, 65535, 40000]), (6, 200)),
    "z": RANDOM.random((6, 4)).view("c16"),
    "name": np.array(["a", "é", "", "d", "e", "f"], h5py.string_dtype()),
    "state": np.array([1, 0, 1, 1, 0, 0], h5py.enum_dtype({"off": 0, "on": 1})),
    "hits": np.array([np.arange(count, dtype="i4") for count in range(6)], h5py.vlen_dtype("i4")),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    (folder / "in").mkdir()
    for name, rows in (("a", slice(3)), ("b", slice(3, 6))):
        with h5py.File(folder / f"in/{name}.h5", "w") as file:
            file.update({column: values[rows] for column, values in COLUMNS.items()})
    for name in OUTPUTS:
        tensors, format = name.replace("tensors", "arrow").split(".")
        convert(
            folder / "in", folder / name, tensors=tensors, format=format, shard_size=40_000, rows="slices"
        )
    command = [sys.executable, "-P", Path(__file__).with_name("read_elsewhere.py"), *OUTPUTS]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    result = subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("output", OUTPUTS)
def test_other_libraries_find_the_same_values(found, output):
    has_lists = output.startswith("lists")
    expected = {name: values.tolist() for name, values in COLUMNS.items()} | {
        "z": [{"real": row.real.tolist(), "imag": row.imag.tolist()} for row in COLUMNS["z"]],
        "state": ["on", "off", "on", "on", "off", "off"],
        "hits": [list(range(count)) for count in range(6)],
        "_source": ["a.h5"] * 3 + ["b.h5"] * 3,
    }
    if not has_lists:
        expected |= {name: COLUMNS[name].reshape(6, -1).tolist() for name in ("cube", "image")}
    assert list(found[output]) == ["pyarrow", "pandas", "polars", "duckdb", *["datasets"] * has_lists]
    for library, columns in found[output].items():
        assert columns == expected, library
