"""Requests and bytes that a conversion from S3 costs: python -m benchmarks.s3 [NAME...] [--megabytes 1000]

The server is moto, on loopback, with a delay added to each request. It answers one request at a time,
so the seconds say more about moto than about shardmill.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import SHARDMILL
from shardmill.storage.stores import open_store
from tests.support.s3 import serve

ROW = 4096  # Bytes.
CASES = {
    "contiguous": (None, ["x"], None),
    "chunks-1MB": (256, ["x"], None),
    "chunks-64kB": (16, ["x"], None),
    "chunks-4kB": (1, ["x"], None),
    "alternating": (16, ["x", "y"], None),
    "one-of-two": (256, ["x", "y"], "x"),
}


def write(path: Path, megabytes: int, chunk_rows: int | None, names: list[str]) -> None:
    """The arrays grow in step, as they do while an instrument records, so their chunks alternate."""
    step = chunk_rows if chunk_rows and len(names) > 1 else 256
    rows = megabytes * 10**6 // ROW // len(names)
    block = np.random.default_rng(0).random((step, ROW // 4), np.float32)
    with h5py.File(path, "w", rdcc_nbytes=0) as file:
        chunks = (chunk_rows, ROW // 4) if chunk_rows else None
        arrays = [file.create_dataset(name, (rows, ROW // 4), "f4", chunks=chunks) for name in names]
        for start in range(0, rows, step):
            for array in arrays:
                array[start : start + step] = block[: rows - start]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    arguments = parser.parse_args()
    print(f"{'file':14}{'MB needed':>10}{'fetched/needed':>16}{'requests':>10}{'seconds':>9}")
    for name in arguments.names or CASES:
        chunk_rows, arrays, wanted = CASES[name]
        with serve() as server, server.in_environment(), tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "in.h5"), arguments.megabytes, chunk_rows, arrays)
            bucket = server.new_bucket()
            with open_store(scratch).open("in.h5") as blob, open_store(bucket).create("in.h5") as sink:
                for block in blob.blocks():
                    sink.write(block)
            Path(scratch, "in.h5").unlink()
            options = ["--rows", "slices", *(["--include", wanted] if wanted else [])]
            server.control(delay=arguments.delay)
            started = time.perf_counter()
            command = [*SHARDMILL, "convert", f"{bucket}/in.h5", "-o", f"{scratch}/out", *options]
            subprocess.run(command, check=True, capture_output=True)
            seconds, counts = time.perf_counter() - started, server.control()
        needed = arguments.megabytes * 1e6 / (len(arrays) if wanted else 1)
        ratio = counts["bytes"] / needed
        print(f"{name:14}{needed / 1e6:10.0f}{ratio:16.3f}{counts['requests']:10}{seconds:9.1f}", flush=True)


if __name__ == "__main__":
    main()
