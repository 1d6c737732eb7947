"""Time shuffled batches and single rows beside Hugging Face `datasets` and a gather from arrays in RAM."""

import argparse
import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import shardmill as sm
from benchmarks.workloads import make

BATCH = 256

Epoch = Callable[[], Iterable[Any]]


def in_memory(source: Path, names: list[str]) -> dict[str, np.ndarray]:
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for path in sorted(source.iterdir()):
        with h5py.File(path) as file:
            for name in names:
                pieces[name].append(file[name][...])
    return {name: np.concatenate(pieces.pop(name)) for name in names}


def huggingface(source: Path, cache: Path) -> Any:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    from datasets import load_dataset

    paths = sorted(map(str, source.iterdir()))
    loaded = load_dataset("hdf5", data_files=paths, cache_dir=str(cache), split="train")
    return loaded.with_format("numpy", dtype=None)


def shuffled(read: Callable[[np.ndarray], Any], rows: int) -> Iterator[Any]:
    order = np.random.default_rng().permutation(rows)
    return (read(order[start : start + BATCH]) for start in range(0, rows, BATCH))


def single(read: Callable[[int], Any], rows: int) -> Iterator[Any]:
    return map(read, np.random.default_rng().integers(rows, size=5000).tolist())


def per_second(epoch: Epoch, most_seconds: float = 1) -> float:
    started, count = time.perf_counter(), 0
    for _ in epoch():
        count += 1
        if time.perf_counter() - started > most_seconds:
            break
    return count / (time.perf_counter() - started)


def medians(epochs: dict[str, Epoch], repeats: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell falls on all of them."""
    rounds = [{name: per_second(epoch) for name, epoch in epochs.items()} for _ in range(repeats)]
    return {name: statistics.median(rates[name] for rates in rounds) for name in epochs}


def compare(source: Path, scratch: Path, repeats: int) -> list[str]:
    ours = sm.convert(source, scratch / "arrow")
    parquet = sm.merge([scratch / "arrow"], scratch / "parquet", format="parquet")
    theirs, arrays, rows = (
        huggingface(source, scratch / "hf"),
        in_memory(source, ours.columns[:-1]),
        len(ours),
    )

    def gather(index: Any) -> dict[str, Any]:
        return {name: values[index] for name, values in arrays.items()}

    sample = next(shuffled(np.asarray, rows))
    for name, values in gather(sample).items():
        np.testing.assert_array_equal(ours[sample][name], values, strict=True)
    os.sync()
    epochs: dict[str, Epoch] = {
        "ours": lambda: ours.batches(BATCH, shuffle=True),
        "first": lambda: sm.open(scratch / "arrow").batches(BATCH, shuffle=True),
        "theirs": functools.partial(shuffled, theirs.__getitem__, rows),
        "ram": functools.partial(shuffled, gather, rows),
    }
    rate = {name: batches * BATCH for name, batches in medians(epochs, repeats).items()}
    rate["parquet"] = per_second(lambda: parquet.batches(BATCH, shuffle=True), math.inf) * BATCH
    readers = {"ours": ours.__getitem__, "theirs": theirs.__getitem__}
    one = medians({name: functools.partial(single, read, rows) for name, read in readers.items()}, repeats)
    return [
        *(f"{rate[name]:,.0f}" for name in ("ours", "first", "parquet")),
        f"{rate['theirs']:,.0f}: {rate['ours'] / rate['theirs']:.1f}x slower",
        f"{rate['ram']:,.0f}: {rate['ram'] / rate['ours']:.2f}x as fast",
        *(f"{1e6 / one[name]:.0f} µs" for name in readers),
    ]


def many_parts(scratch: Path, parts: int) -> str:
    (scratch / "in").mkdir()
    for number in range(parts):
        np.save(scratch / f"in/{number}.npy", np.zeros((16, 64)))
    sm.convert(scratch / "in", scratch / "out", rows="slices", shard_size=16 * 64 * 8)
    started = time.perf_counter()
    dataset = sm.open(scratch / "out")
    opened = time.perf_counter()
    rows = sum(len(batch["_source"]) for batch in dataset.batches(BATCH))
    return (
        f"{len(os.listdir(scratch / 'out/data')):,} parts open in {opened - started:.3f} s, "
        f"and their {rows:,} rows are read in {time.perf_counter() - opened:.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["iq", "images", "small"])
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--parts", type=int, default=10_000, help="also open this many parts, unless 0")
    options = parser.parse_args()
    headings = [
        "shardmill",
        "Just opened",
        "Parquet",
        "Hugging Face",
        "RAM",
        "One row",
        "One row, Hugging Face",
    ]
    print(f"| Shuffled rows/s | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    for name in options.workloads:
        source = make(name, options.folder, options.scale)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            print(f"| {name} | {' | '.join(compare(source, Path(scratch), options.repeats))} |", flush=True)
    if options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            print(many_parts(Path(scratch), options.parts))


if __name__ == "__main__":
    main()
