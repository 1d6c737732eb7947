"""Made the datasets in `format-1/`, which every release must open: python make_format_1.py FOLDER

Do not make them again. A new format version gets a script and a folder of its own.
"""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np

import shardmill as sm

INPUTS = Path("/tmp/format-1")  # A catalog records where its files were.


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
    INPUTS.mkdir()
    for format, tensors in (("arrow", "arrow"), ("parquet", "lists")):
        out = Path(sys.argv[1], format)
        write(INPUTS / "a.h5", 0, 2)
        write(INPUTS / "b.h5", 2, 1)
        (INPUTS / "bad.h5").touch()
        sm.convert(INPUTS, out, format=format, tensors=tensors, rows="slices", on_error="skip")
        write(INPUTS / "c.h5", 3, 1)
        sm.convert(INPUTS / "c.h5", out, mode="append")
        (INPUTS / "c.h5").unlink()
        shutil.rmtree(out / "__shardmill__/jobs")
    shutil.rmtree(INPUTS)
