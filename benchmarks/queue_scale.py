"""A unit's cost, Redis's memory, and a small job's wait, under a job of many one-row shards."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow.dataset

import shardmill as sm
from benchmarks.measure import SHARDMILL, measure
from shardmill.worker.pool import usable_cpus
from tests.support.servers import RedisServer, Worker, until

_PATIENCE_SECONDS = 3600


def submit_shards(folder: Path, shards: int, url: str) -> sm.Job:
    source = folder / f"{shards}.h5"
    with h5py.File(source, "w") as file:
        file["n"] = np.arange(shards)
    return sm.submit(source, folder / f"{shards}", shard_size=8, redis=url)


def cpu_seconds(processes: list[psutil.Process]) -> np.ndarray:
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def run(folder: Path, shards: int) -> dict[str, str]:
    with RedisServer(folder) as redis, Worker(redis.url, folder, slots=usable_cpus()).ready() as worker:
        submit_shards(folder, 2, redis.url).wait(progress=False)  # Warms the workers and Redis.
        idle_memory = redis.client.info()["used_memory"]
        job = submit_shards(folder, shards, redis.url)
        until(lambda: job.status().stage == "convert", _PATIENCE_SECONDS)
        planned, memory = time.time(), redis.client.info()["used_memory"] - idle_memory
        slots = psutil.Process(worker.process.pid).children()
        processes = [psutil.Process(redis.process.pid), *slots]
        cpu_before = cpu_seconds(processes)

        small = submit_shards(folder, 10, redis.url)
        until(small.outcome)
        while job.status().stage == "convert":
            time.sleep(0.1)
        converted, cpu = time.time(), (cpu_seconds(processes) - cpu_before) / shards * 1000
        job.wait(progress=False)
        assert np.array_equal(
            pyarrow.dataset.dataset(f"{job.output}/data", format="arrow").to_table()["n"], np.arange(shards)
        )
        little = small.status()
        assert job.status().units == shards
        return {
            "Units a second": f"{shards / (converted - planned):,.0f}",
            "Redis's CPU for a unit": f"{cpu[0]:.2f} ms",
            "A slot's CPU for a unit, with Celery": f"{cpu[1:].sum():.2f} ms",
            "Redis's memory": f"{memory / 1e6:.1f} MB",
            "A 10-shard job behind it starts in": f"{little.started - little.submitted:.2f} s",
            "and ends in": f"{little.ended - little.submitted:.2f} s",
        }


def time_submit(folder: Path, files: int) -> float:
    (folder / "many").mkdir()
    for number in range(files):
        (folder / f"many/{number}.h5").touch()
    with RedisServer(folder) as redis:
        command = [*SHARDMILL, "submit", folder / "many/*.h5", "-o", folder / "out", "--redis", redis.url]
        return statistics.median(measure(command).seconds for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--folder", type=Path, help="on a disk, its flushes set the pace: try /dev/shm")
    options = parser.parse_args()
    columns = []
    for shards in options.shards:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            column = run(Path(folder), shards)
            column["`submit` of a glob of as many files"] = f"{time_submit(Path(folder), shards):.2f} s"
            columns.append(column)
    print(f"| Shards | {' | '.join(f'{shards:,}' for shards in options.shards)} |")
    print(f"{'|---' * (len(columns) + 1)}|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
