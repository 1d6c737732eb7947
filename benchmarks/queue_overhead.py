"""Time `submit --wait` on warm workers beside `convert`, with the same cores."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.agreement import digests
from benchmarks.measure import SHARDMILL, measure, race
from benchmarks.workloads import WORKLOADS, make
from shardmill.worker.pool import usable_cpus
from tests.support.servers import RedisServer, Worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fields", "small"], help=", ".join(WORKLOADS))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument(
        "--seconds", type=float, default=12, help="repeat the inputs until convert takes this"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | convert | submit --wait | Ratio |\n|---|---|---|---|")
    for name in options.workloads:
        source = make(name, options.folder, options.scale)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            local, queued = compare(source, Path(scratch), options.seconds, options.repeats)
        print(f"| {name} | {local:.2f} s | {queued:.2f} s | {queued / local:.2f}x |", flush=True)


def compare(source: Path, scratch: Path, seconds: float, repeats: int) -> tuple[float, float]:
    inputs, local, queued = scratch / "in", scratch / "local", scratch / "queued"
    convert = [*SHARDMILL, "convert", inputs, "-o", local]
    with RedisServer(scratch) as redis, Worker(redis.url, scratch, slots=usable_cpus()).ready():
        submit = [*SHARDMILL, "submit", inputs, "-o", queued, "--wait", "--redis", redis.url]
        link_copies(source, inputs, range(1))
        measure(submit)  # Warms the cache and the workers.
        once = measure(convert).seconds
        assert digests(local) == digests(queued)
        link_copies(source, inputs, range(1, 3))
        each = (race({"convert": (convert, local)}, 1)["convert"].seconds - once) / 2
        link_copies(source, inputs, range(3, round(seconds / max(each, once / 4)) + 1))
        times = race({"convert": (convert, local), "submit": (submit, queued)}, repeats)
    return times["convert"].seconds, times["submit"].seconds


def link_copies(source: Path, inputs: Path, numbers: range) -> None:
    for number in numbers:
        (inputs / str(number)).mkdir(parents=True)
        for file in source.iterdir():
            (inputs / str(number) / file.name).hardlink_to(file)


if __name__ == "__main__":
    main()
