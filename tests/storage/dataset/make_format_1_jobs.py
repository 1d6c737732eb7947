"""Made `format-1-jobs/` with release 0.1.0: finished jobs beside their inputs. Do not make them again.

The tests import `JOBS` to run the same calls once more.
"""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np

import shardmill as sm

MADE_IN = "/tmp/format-1-jobs"
MODIFIED_NS = 1_700_000_000 * 10**9  # Of every input. Git keeps no times, so the tests set them again.


def write_h5(path, first, rows):
    n = np.arange(first, first + rows)
    with h5py.File(path, "w") as file:
        file["n"] = n
        file["x"] = (n[:, None] + np.arange(3)).astype("f4")
        file["hidden"] = -n
        file.attrs["first"] = first


def write_groups(path, first):
    with h5py.File(path, "w") as file:
        for n in (first, first + 1):
            file[f"run_{n}/n"] = [n]


def _with_steps(root):
    frame = sm.read(root / "h5")
    frame["twice"] = frame.n * 2
    return frame[frame.n != 1]


def _zipped(root):
    return sm.read(root / "h5").zip(sm.read(root / "labels.csv"))


def _concatenated(root):
    return sm.read(root / "h5").concat(sm.read(root / "csv", reader_options={"delimiter": ";"}))


JOBS = {
    "arrow": lambda root, **more: sm.convert(root / "h5", root / "arrow", exclude="hidden", **more),
    "parquet": lambda root, **more: sm.convert(root / "h5", root / "parquet", format="parquet", **more),
    "groups": lambda root, **more: sm.convert(root / "runs", root / "groups", groups="run_*", **more),
    "steps": lambda root, **more: _with_steps(root).convert(root / "steps", **more),
    "zip": lambda root, **more: _zipped(root).convert(root / "zip", **more),
    "concat": lambda root, **more: _concatenated(root).convert(root / "concat", **more),
    "table": lambda root, **more: sm.convert(root / "csv", root / "table", **more),
}

if __name__ == "__main__":
    import os

    root = Path(MADE_IN)
    for folder in ("h5", "runs", "csv"):
        (root / folder).mkdir(parents=True)
    write_h5(root / "h5/a.h5", 0, 2)
    write_h5(root / "h5/b.h5", 2, 2)
    write_groups(root / "runs/a.h5", 0)
    write_groups(root / "runs/b.h5", 2)
    (root / "labels.csv").write_text("label\n5\n6\n7\n8\n")
    (root / "csv/a.csv").write_text("n;day\n0;31.01.2024\n1;13.02.2024\n2;14.02.2024\n3;15.02.2024\n")
    for path in root.rglob("*.*"):
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))
    for job in JOBS.values():
        job(root, progress=False)
    sm.write({"n": np.arange(4)}, root / "written")
    shutil.move(root, sys.argv[1])
