"""Time a frame against the same NumPy written by hand, and count the bytes that a selection reads (Linux)."""

import argparse
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import shardmill as sm
from benchmarks.agreement import digests
from benchmarks.measure import race
from benchmarks.workloads import make

FRAME = """
import sys, shardmill as sm
df = sm.read(sys.argv[1])
df["power"] = (abs(df["x"]) ** 2).mean()
df = df[df["snr"] > 0]
df.convert(sys.argv[2], progress=False)
"""
COLUMNS = 10


def compare_times(source: Path, scratch: Path, repeats: int) -> None:
    ours, theirs = scratch / "frame", scratch / "hand"
    by_hand = Path(__file__).with_name("peers") / "frame_by_hand.py"
    commands = {
        "frame": ([sys.executable, "-c", FRAME, source, ours], ours),
        "by hand": ([sys.executable, by_hand, source, theirs], theirs),
    }
    race(commands, 1)  # To warm the cache.
    if digests(ours) != digests(theirs):
        sys.exit("the frame and the script wrote different values")
    found = race(commands, repeats)
    for name, (seconds, cpu_seconds, megabytes) in found.items():
        print(f"{name}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {megabytes:.0f} MB")
    wall, cpu, _ = np.divide(found["frame"], found["by hand"])
    print(f"The frame takes {wall:.2f}x the time and {cpu:.2f}x the CPU.")


def bytes_read(frame: sm.Frame, output: Path) -> int:
    """By this process and the children that it has waited for, imports included."""

    def so_far() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    frame.convert(output, progress=False, mode="overwrite")
    return so_far() - before


def compare_reads(scratch: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    for name, count in (("tiny", 1), ("large", rows)):
        with h5py.File(scratch / f"{name}.h5", "w") as file:
            file.update({f"c{n}": random.random((count, 256), np.float32) for n in range(COLUMNS)})
    tiny, large = (sm.read(scratch / f"{name}.h5", rows="slices") for name in ("tiny", "large"))
    every, one = [f"c{n}" for n in range(COLUMNS)], ["c3"]
    bytes_read(tiny[one], scratch / "first")  # This process loads its own modules.
    found = [
        bytes_read(large[names], scratch / "large") - bytes_read(tiny[names], scratch / "tiny")
        for names in (every, one)
    ]
    print(f"1 of {COLUMNS} columns reads {found[1]:,} of {found[0]:,} bytes: {found[1] / found[0]:.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    source = make("iq", options.folder, options.scale)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        compare_times(source, Path(scratch), options.repeats)
        compare_reads(Path(scratch), round(40_000 * options.scale))


if __name__ == "__main__":
    main()
