"""Shuffled windows, patches and other samples: python -m benchmarks.training_samples FOLDER [CASE...]

FOLDER keeps 1 GB of data for the next run. Each figure is the samples read in a second, after the first
batch, from warm files. "Workers" is `to_torch` on Arrow through a `DataLoader` with two of them.
"""

import argparse
import io
import itertools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

import shardmill as sm
from benchmarks.media import photo

BATCH = 256
RANDOM = np.random.default_rng(0)


def _png() -> bytes:
    Image.fromarray(photo(RANDOM, 32, 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


COLUMNS: dict[str, Callable[[], Any]] = {
    "series": lambda: RANDOM.random((2_000_000, 12), "f4"),
    "scenes": lambda: RANDOM.integers(200, size=(64, 1024, 1024, 3), dtype="u1"),
    "tokens": lambda: [
        RANDOM.integers(50_000, size=n, dtype="i4") for n in RANDOM.integers(20, 200, 200_000)
    ],
    "pictures": lambda: [_png() for _ in range(50)] * 1000,
}
CASES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "rows": ("series", lambda ds: ds),
    "filter": ("series", lambda ds: ds.filter("label < 5")),
    "zip": ("series", lambda ds: ds.zip(ds, suffix="2")),
    "map": ("series", lambda ds: ds.map(lambda batch, rng: {"x": batch["x"] * 2})),
    "windows": ("series", lambda ds: ds.windows(256)),
    "offsets": ("series", lambda ds: ds.windows({"x": [-1, 0], "label": 50}, pad="edge")),
    "patches": ("scenes", lambda ds: ds.patches("x", (32, 32), stride=16)),
    "ragged": ("tokens", lambda ds: ds),
    "padded": ("tokens", lambda ds: ds.with_format(pad=True)),
    "decode": ("pictures", lambda ds: ds.with_format(decode="x")),
}


def opened(folder: Path, name: str, format: Any) -> Any:
    if not (place := folder / f"{name}-{format}").exists():
        x = COLUMNS[name]()
        sm.write({"x": x, "label": np.arange(len(x)) % 10}, place, format=format)
    return sm.open(place).select(["x", "label"])


def rate(batches: Iterable[Any], seconds: float) -> float:
    next(left := iter(batches))
    started = time.perf_counter()
    timely = itertools.takewhile(lambda _: time.perf_counter() - started < seconds, left)
    return sum(len(batch["label"]) for batch in timely) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=1, help="the longest that one run reads for")
    options = parser.parse_args()
    print("| Samples/s | Arrow | Parquet | Workers |\n|---|---|---|---|")
    for case in options.cases:
        name, view_of = CASES[case]
        arrow, parquet = (view_of(opened(options.folder, name, format)) for format in ("arrow", "parquet"))
        loader = DataLoader(
            arrow.to_torch(BATCH, shuffle=True),
            batch_size=None,
            num_workers=2,
            multiprocessing_context="fork",
        )
        ways = arrow.batches(BATCH, shuffle=True), parquet.batches(BATCH, shuffle=True), loader
        print(f"| {case} | {' | '.join(f'{rate(way, options.seconds):,.0f}' for way in ways)} |", flush=True)


if __name__ == "__main__":
    main()
