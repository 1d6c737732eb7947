"""How time and memory grow with the number of sibling groups in one file.

Run as `python -m benchmarks.many_groups [COUNT...]`.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import SHARDMILL, race


def write_groups(path: Path, count: int, libver: str) -> None:
    """Each group has a ragged signal, a fixed-size array in a subgroup, and two attributes."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w", libver=libver) as file:
        for number in range(count):
            group = file.create_group(f"data/trace_{number}")
            group["signal"] = rng.random((rng.integers(50, 150), 3), np.float32)
            group["pose/position"] = rng.random(3)
            group.attrs.update(magnitude=rng.random(), station=f"station {number % 97}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 30_000, 100_000])
    parser.add_argument("--folder", type=Path, help="keep the inputs here, for the next run")
    parser.add_argument("--libver", default="earliest", help="HDF5's file format: earliest or latest")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'groups':>9} {'seconds':>8} {'CPU s':>8} {'CPU µs a group':>15} {'peak MB':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = arguments.folder or Path(scratch), Path(scratch, "out")
        folder.mkdir(parents=True, exist_ok=True)
        for count in arguments.counts:
            path = folder / f"groups-{count}-{arguments.libver}.h5"
            if not path.exists():
                write_groups(path.with_suffix(".part"), count, arguments.libver)
                path.with_suffix(".part").rename(path)
            command = [*SHARDMILL, "convert", path, "-o", output]
            seconds, cpu, megabytes = race({"convert": (command, output)}, arguments.repeats)["convert"]
            print(
                f"{count:9,} {seconds:8.2f} {cpu:8.2f} {cpu / count * 1e6:15.0f} {megabytes:8.0f}", flush=True
            )


if __name__ == "__main__":
    main()
