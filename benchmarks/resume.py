"""What it costs to run a finished job again, and to sync one changed file: python -m benchmarks.resume"""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import SHARDMILL, measure
from benchmarks.workloads import make


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="1 is 2,000 files")
    parser.add_argument("--folder", type=Path, help="where to work (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        inputs, out = make("small", Path(scratch), arguments.scale), Path(scratch, "out")
        files = sorted(inputs.iterdir())

        def report(label: str, mode: str, repeats: int = 1) -> None:
            before = set(out.glob("data/*"))
            command = [*SHARDMILL, "convert", inputs, "-o", out, "--mode", mode]
            runs = [measure(command) for _ in range(repeats)]
            seconds, cpu_seconds, _ = map(statistics.median, zip(*runs, strict=True))
            after = set(out.glob("data/*"))
            written = f"wrote {len(after - before)} of {len(after)} parts"
            print(f"{label:28}{seconds:6.2f} s {cpu_seconds:6.2f} s of CPU   {written}", flush=True)

        report(f"convert {len(files):,} files", "create")
        report("run it again", "create", 5)
        report("sync with no change", "sync", 5)
        os.replace(shutil.copy(files[0], scratch), files[len(files) // 3])
        report("sync one changed file", "sync")
        shutil.copy(files[0], inputs / "new.h5")
        report("append one file", "append")


if __name__ == "__main__":
    main()
