"""Seconds and memory from opening to the first shuffled batch: python -m benchmarks.first_batch FOLDER

Each row is one byte. The files are evicted from the page cache first. It needs Linux.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardmill as sm
from benchmarks.training import BATCH, in_new_process, set_cache

MILLION = 10**6


def first_batch(place: str, shuffle: Any) -> tuple[float, float]:
    """Memory is what the process has of its own: mapped pages are the page cache's."""
    started = time.perf_counter()
    batches = sm.open(place).batches(BATCH, shuffle=shuffle)
    next(batches)
    memory = psutil.Process().memory_info()
    return time.perf_counter() - started, (memory.rss - memory.shared) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[20, 200])
    options = parser.parse_args()
    print("| Rows | shuffle | Seconds | MB |\n|---|---|---|---|")
    for millions in options.millions:
        with tempfile.TemporaryDirectory(dir=options.folder) as place:
            sm.write(({"x": np.zeros(MILLION, "u1")} for _ in range(millions)), place, batched=True)
            for shuffle in (True, "blocks"):
                set_cache(Path(place), "cold")
                seconds, megabytes = in_new_process(first_batch, place, shuffle)
                print(f"| {millions * MILLION:,} | {shuffle} | {seconds:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
