"""Seconds and peak memory of saving windows, patches, slices and a permutation.

    python -m benchmarks.samples FOLDER --megabytes 100 1000

Memory is the peak of the largest process, and counts mapped pages. The page cache is warm. It needs Linux.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

JOBS = {
    "copy": "sm.read('fields.h5')",
    "explode": "sm.read('fields.h5').explode('u')",
    "patches": "sm.read('fields.h5').patches('u', (16, 16))",
    "windows": "sm.read('fields.h5').windows(4, 4)",
    "windows of samples": "sm.read('signal.h5').windows(1024, 1024)",
    "saved windows": "sm.read(sm.open('fields').windows(4, 4))",
    "saved permutation": "sm.read((ds := sm.open('fields')).subset(np.random.permutation(len(ds))))",
}


def write_inputs(megabytes: int) -> None:
    """Each input is about this large, and so is each job's output."""
    block = np.random.default_rng(0).random((64, 64, 64), np.float32)
    with h5py.File("fields.h5", "w") as fields, h5py.File("signal.h5", "w") as signal:
        u = fields.create_dataset("u", (64 * megabytes, 64, 64), "f4")
        iq = signal.create_dataset("iq", (megabytes << 17,), "c8")
        for number in range(megabytes):
            u[64 * number : 64 * number + 64] = block
            iq[number << 17 : number + 1 << 17] = block.view("c8").ravel()


def measure(frame: str, output: str) -> tuple[float, float]:
    code = f"import numpy as np, shardmill as sm; {frame}.convert({output!r}, progress=False)"
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ), 0)
    assert not status, frame
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder, contextlib.chdir(folder):
            write_inputs(megabytes)
            measure(JOBS["copy"], "fields")
            for name, frame in JOBS.items():
                seconds, peak = measure(frame, "out")
                print(f"{megabytes:>6} MiB  {name:<20}{seconds:6.2f} s{peak:6.0f} MiB", flush=True)
                shutil.rmtree("out")


if __name__ == "__main__":
    main()
