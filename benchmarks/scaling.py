"""CPU time and peak memory of each step of a job, as its files or its shards grow in number.

The inputs hold next to no data, so what is left is the cost that more workers cannot share or hide.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from shardmill.arguments import make_spec
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due, Outcome
from shardmill.tasks.schedule import advance, perform

STEPS = ("list", "probe", "plan", "convert", "commit")
_SINGLE_STEPS = ("list", "plan", "commit")
_ROW_BYTES = 64


def write_rows(path: Path, rows: int) -> None:
    with h5py.File(path, "w") as file:
        for number in range(4):
            file[f"column{number}"] = np.zeros((rows, 4), "f4")
        file.attrs["instrument"] = "bench"


def many_files(folder: Path, count: int) -> JobSpec:
    write_rows(folder / "model", 10)
    content = (folder / "model").read_bytes()
    (folder / "in").mkdir()
    for number in range(count):
        (folder / f"in/scan-{number}.h5").write_bytes(content)
    return make_spec("convert", folder / "in", folder / "out")


def many_shards(folder: Path, count: int) -> JobSpec:
    write_rows(folder / "in.h5", count)
    return make_spec("convert", folder / "in.h5", folder / "out", shard_size=_ROW_BYTES)


def run_round(output: str) -> tuple[str, float, int, Outcome | None]:
    """The step that was due, its CPU seconds, this process's peak bytes, and how the job ended."""
    started, job = time.process_time(), RunState.load(output)
    due = advance(job)
    assert isinstance(due, Due), due
    outcomes = [perform(job, unit, Watcher()) for unit in due.units]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return due.units[0].kind, time.process_time() - started, peak, outcomes[-1]


def run(spec: JobSpec) -> tuple[Outcome, list[str]]:
    RunState(spec).save()
    seconds, peaks, outcome = Counter(), Counter(), None
    # A new process for each round, so that each peak is its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        while outcome is None:
            step, spent, peak, outcome = pool.submit(run_round, spec.output).result()
            seconds[step] += spent
            peaks[step] = max(peaks[step], peak)
    assert outcome.state == "committed", outcome
    memory = {step: f", {peaks[step] / 1e6:,.0f} MB" for step in _SINGLE_STEPS}
    return outcome, [f"{seconds[step]:.2f} s{memory.get(step, '')}" for step in STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="*", type=int, default=[1_000, 10_000, 50_000])
    parser.add_argument("--shards", nargs="*", type=int, default=[1_000, 10_000, 50_000])
    parser.add_argument("--folder", type=Path, help="on a disk, its flushes set the pace: try /dev/shm")
    options = parser.parse_args()
    print(f"| Files | Shards | {' | '.join(STEPS)} |\n{'|---' * (len(STEPS) + 2)}|")
    for make_job, counts in ((many_files, options.files), (many_shards, options.shards)):
        for count in counts:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                outcome, cells = run(make_job(Path(folder), count))
            print(f"| {outcome.plan.files:,} | {outcome.parts:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
