"""Time exports to Lance and Delta against an h5py loop that feeds the same library.

Both sides are timed until their files are on disk. Usage: python -m benchmarks.export FOLDER
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.measure import SHARDMILL, race
from benchmarks.workloads import make

LOOP = Path(__file__).parent / "peers/export.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs and the outputs")
    parser.add_argument("--workloads", nargs="+", default=["iq", "images"])
    parser.add_argument("--sinks", nargs="+", default=["lance", "delta"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    output = arguments.folder / "exported"
    for workload in arguments.workloads:
        inputs = make(workload, arguments.folder, arguments.scale)
        for sink in arguments.sinks:
            commands = {
                "ours": ([*SHARDMILL, "export", inputs, "-o", output, "--to", sink], output),
                "loop": ([sys.executable, "-P", LOOP, sink, inputs, output], output),
            }
            found = race(commands, arguments.repeats, sync=True)
            sides = (
                f"{name} {each.seconds:.2f} s ({each.cpu_seconds:.2f} s of CPU, {each.megabytes:.0f} MB)"
                for name, each in found.items()
            )
            ratio = found["loop"].seconds / found["ours"].seconds
            print(f"{workload} to {sink}: {', '.join(sides)}: {ratio:.2f} times as fast", flush=True)
    shutil.rmtree(output)


if __name__ == "__main__":
    main()
