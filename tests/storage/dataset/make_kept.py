"""Make the datasets that a release keeps, and every later one must open: python make_kept.py format-N

Run it once, with the release that brings format version N. Never make an earlier version's again.
"""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np

import shardmill as sm


def write(path, first, rows):
    n = np.arange(first, first + rows)
    with h5py.File(path, "w") as file:
        file["n"] = n
        file["cube"] = (n[:, None, None] + np.arange(6).reshape(2, 3)).astype("f4")
        file["z"] = (n + 1j).astype("c8")
        file["name"] = np.array([f"é{number}" for number in n], h5py.string_dtype())
        file["state"] = (n % 2).astype(h5py.enum_dtype({"off": 0, "on": 1}))
        file["hits"] = np.ones((rows, first + 1), "i2")
        file["patch"] = np.ones((rows, 2, first + 1), "u1")
        file.attrs["first"] = first


if __name__ == "__main__":
    inputs = Path("/tmp", Path(sys.argv[1]).name)  # A catalog records where its files were.
    inputs.mkdir()
    for format, tensors in (("arrow", "arrow"), ("parquet", "lists")):
        out = Path(sys.argv[1], format)
        write(inputs / "a.h5", 0, 2)
        write(inputs / "b.h5", 2, 1)
        (inputs / "bad.h5").touch()
        sm.convert(inputs, out, format=format, tensors=tensors, rows="slices", on_error="skip")
        write(inputs / "c.h5", 3, 1)
        sm.convert(inputs / "c.h5", out, mode="append")
        (inputs / "c.h5").unlink()
        shutil.rmtree(out / "__shardmill__/jobs")
    shutil.rmtree(inputs)
