"""Shuffled batches from a disk, beside Lance and litdata: python -m benchmarks.training FOLDER [ROW...]

FOLDER must be on a disk, and keeps the data for the next run. The peers are in the dependency group `bench`.
"Cold" evicts the files from the page cache first, and stops before a quarter of them is back: that is how
every batch finds a dataset much larger than memory. Each figure is the median of fresh processes. In
brackets are the bytes that the disk delivered over the bytes of the rows. It needs Linux.
"""

import argparse
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import shardmill as sm
from benchmarks.measure import evict

BATCH = 256
WRITTEN_AT_ONCE = 1024


class Row(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "f4"
    is_ragged: bool = False  # Then its length is between a half and one and a half times `shape`.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


ROWS = {
    "8kB": Row((2048,)),
    "110kB": Row((3, 96, 96)),
    "ragged": Row((2048,), is_ragged=True),
    "complex": Row((1024,), "c8"),
    "200B": Row((50,)),
}


def pieces(row: Row, count: int) -> Iterator[dict[str, Any]]:
    """Rows that cannot be compressed, numbered in `label`."""
    random = np.random.default_rng(0)
    values = random.random((WRITTEN_AT_ONCE, row.nbytes // 4), "f4").view(row.dtype).reshape(-1, *row.shape)
    if row.is_ragged:
        lengths = random.integers(row.shape[0] // 2, row.shape[0] * 3 // 2, WRITTEN_AT_ONCE)
        values = np.fromiter((random.random(length, "f4") for length in lengths), object)
    for first in range(0, count, WRITTEN_AT_ONCE):
        yield {"x": values, "label": np.arange(first, first + WRITTEN_AT_ONCE)}


def write_shardmill(place: str, row: Row, count: int) -> None:
    sm.write(pieces(row, count), place, batched=True, mode="overwrite")


def write_lance(place: str, row: Row, count: int) -> None:
    """Lance has no complex numbers, so they are pairs of floats."""
    import lance

    def column(x: Any) -> pa.Array:
        if row.is_ragged:
            return pa.array(list(x), pa.list_(pa.float32()))
        return pa.FixedSizeListArray.from_arrays(x.view("f4").ravel(), row.nbytes // 4)

    def batches() -> Iterator[pa.RecordBatch]:
        return (pa.record_batch({"x": column(p["x"]), "label": p["label"]}) for p in pieces(row, count))

    lance.write_dataset(batches(), place, next(batches()).schema, mode="overwrite")


def write_litdata(place: str, row: Row, count: int) -> None:
    from litdata.streaming import Cache

    cache = Cache(place, chunk_bytes="64MB")
    for piece in pieces(row, count):
        for x, label in zip(piece["x"], piece["label"].tolist(), strict=True):
            cache[label] = {"x": x, "label": label}
    cache.done()
    cache.merge()


def read_shardmill(place: str, row: Row, shuffle: Any = True) -> Iterator[Any]:
    batches = sm.open(place).batches(BATCH, shuffle=shuffle, seed=1, columns=["x", "label"])
    return (batch["x"] for batch in batches)


def read_blocks(place: str, row: Row) -> Iterator[Any]:
    return read_shardmill(place, row, "blocks")


def read_lance(place: str, row: Row) -> Iterator[Any]:
    """A permutation of all rows, as `shuffle=True` is."""
    import lance

    dataset = lance.dataset(place)
    order = np.random.default_rng(1).permutation(dataset.count_rows())

    def take(first: int) -> Any:
        x = dataset.take(order[first : first + BATCH])["x"].combine_chunks()
        if row.is_ragged:
            return x.to_numpy(zero_copy_only=False)
        return x.flatten().to_numpy().view(row.dtype).reshape(-1, *row.shape)

    return map(take, range(0, len(order), BATCH))


def read_litdata(place: str, row: Row) -> Iterator[Any]:
    """It mixes rows only within a chunk."""
    from litdata import StreamingDataset

    dataset = StreamingDataset(place, shuffle=True)
    items, gather = iter(dataset), list if row.is_ragged else np.stack
    return (gather([next(items)["x"] for _ in range(BATCH)]) for _ in range(len(dataset) // BATCH))


WRITERS = {"shardmill": write_shardmill, "lance": write_lance, "litdata": write_litdata}
READERS = {  # With the files that each reads.
    "shardmill": (read_shardmill, "shardmill"),
    "blocks": (read_blocks, "shardmill"),
    "lance": (read_lance, "lance"),
    "litdata": (read_litdata, "litdata"),
}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def written(folder: Path, kind: str, name: str, gigabytes: float) -> Path:
    count = max(1, int(gigabytes * 1e9 / ROWS[kind].nbytes) // WRITTEN_AT_ONCE) * WRITTEN_AT_ONCE
    place, done = folder / f"{kind}-{count}-{name}", folder / f"{kind}-{count}-{name}.done"
    if not done.exists():
        place.mkdir(parents=True, exist_ok=True)
        in_new_process(WRITERS[name], str(place), ROWS[kind], count)
        done.touch()
    return place


def _disk_bytes() -> int:
    return int(
        dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"]
    )


def set_cache(place: Path, cache: str) -> int:
    """Evict or load the files, and return their size."""
    files = [path for path in place.rglob("*") if path.is_file()]
    if cache == "cold":
        evict(place)
    for path in files if cache == "warm" else ():
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
    return sum(path.stat().st_size for path in files)


def measure(reader: str, place: Path, row: Row, cache: str, seconds: float) -> tuple[float, float]:
    """Rows a second, and the bytes read for each one used."""
    most_bytes = set_cache(place, cache) * (1 / 4 if cache == "cold" else math.inf)
    batches = READERS[reader][0](str(place), row)
    before, started, rows = _disk_bytes(), time.perf_counter(), 0
    for x in batches:
        rows += len(x)
        if time.perf_counter() - started > seconds or _disk_bytes() - before > most_bytes:
            break
    return rows / (time.perf_counter() - started), (_disk_bytes() - before) / (rows * row.nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--readers", nargs="+", default=list(READERS), choices=READERS)
    parser.add_argument("--caches", nargs="*", default=["cold", "warm"], choices=["cold", "warm", "as-is"])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="the longest that one run reads for")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"| Rows/s | {' | '.join(options.readers)} |\n{'|---' * (len(options.readers) + 1)}|")
    for kind in options.rows:
        places = {
            name: written(options.folder, kind, READERS[name][1], options.gigabytes)
            for name in options.readers
        }
        for cache in options.caches:
            rounds = [
                [
                    in_new_process(measure, *each, ROWS[kind], cache, options.seconds)
                    for each in places.items()
                ]
                for _ in range(options.repeats)
            ]
            cells = [f"{rate:,.0f} ({read:.1f})" for rate, read in np.median(rounds, axis=0)]
            print(f"| {kind}, {cache} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
