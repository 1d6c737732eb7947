"""Time whole commands, with the peak memory of their largest process."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]
SHARDMILL = [sys.executable, "-m", "shardmill"]


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(command: Command, *, sync: bool = False) -> Measurement:
    """Raises `CalledProcessError` if the command fails. With `sync`, flushing to disk is timed too."""
    # A child inherits the peak memory of whoever starts it, so a small process does that.
    launcher = [sys.executable, "-S", __file__, "sync" if sync else "", *map(str, command)]
    return Measurement(*json.loads(subprocess.run(launcher, capture_output=True, check=True).stdout))


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache, so that the next read comes from the disk. Linux only."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)  # Pages that are not yet written cannot be evicted.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(
    commands: Mapping[str, tuple[Command, Path]], repeats: int, *, sync: bool = False
) -> dict[str, Measurement]:
    """The median of each command, whose output folder is cleared first. The order rotates, for fairness."""
    runs: dict[str, list[Measurement]] = {name: [] for name in commands}
    names = list(commands)
    for repeat in range(repeats):
        for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
            command, output = commands[name]
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
            runs[name].append(measure(command, sync=sync))
    return {
        name: Measurement(*map(statistics.median, zip(*found, strict=True))) for name, found in runs.items()
    }


def _launch(sync: str, *command: str) -> None:
    started = time.perf_counter()
    status = subprocess.call(command, stdout=subprocess.DEVNULL)
    if sync:
        os.sync()
    seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([seconds, usage.ru_utime + usage.ru_stime, peak / 1e6]))
    sys.exit(status)


if __name__ == "__main__":
    _launch(*sys.argv[1:])
