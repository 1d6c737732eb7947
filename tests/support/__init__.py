"""Helpers for all tests. `convert`, `merge`, `inspect` and `verify` run in this process, which is quick."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from shardmill.plugin.contracts.in_process import convert, export, inspect, merge, run, verify  # noqa: F401


def cli(*arguments, **keywords):
    command = [sys.executable, "-m", "shardmill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def write_h5(path, datasets, attributes=None, **keywords):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **keywords)
        file.attrs.update(attributes or {})
    return path


def write_numbered(folder, counts, width=8, first=0):
    """Files `f0.h5`, `f1.h5`… whose column `n` numbers the rows of all, and whose `x` repeats it."""
    for index, count in enumerate(counts):
        numbers = np.arange(first, first := first + count)
        wide = np.repeat(numbers.astype("f4")[:, None], width, axis=1)
        write_h5(Path(folder, f"f{index}.h5"), {"n": numbers, "x": wide}, {"index": index})
    return Path(folder)
