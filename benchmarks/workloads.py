"""Seeded folders of HDF5 files, shaped like the data of several fields."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.random import Generator


class Stored(NamedTuple):
    values: Any
    options: dict[str, Any]


Contents = Iterator[tuple[str, Any]]
GZIP = {"compression": "gzip", "compression_opts": 4}


def radio(random: Generator, rows: int) -> Contents:
    yield "x", random.standard_normal((rows, 1024, 2), np.float32).view(np.complex64)[..., 0]
    yield "label", random.integers(24, size=rows)
    yield "snr", random.integers(-20, 30, rows, np.int16)


def patches(random: Generator, rows: int) -> Contents:
    blocks = random.integers(200, size=(rows, 12, 1, 12, 1, 3), dtype=np.uint8)
    grain = random.integers(8, size=(rows, 12, 8, 12, 8, 3), dtype=np.uint8)
    yield "image", Stored((blocks + grain).reshape(rows, 96, 96, 3), {"chunks": (16, 96, 96, 3), **GZIP})
    yield "label", random.integers(10, size=rows)


def simulation(random: Generator, rows: int) -> Contents:
    walk = np.cumsum(random.standard_normal((rows, 128, 128), np.float32), axis=-1)
    yield "u", Stored(walk.round(2), {"chunks": True, "shuffle": True, **GZIP})
    yield "t", np.linspace(0, 1, rows)


def collisions(random: Generator, rows: int) -> Contents:
    event = np.empty(rows, [("id", "i8"), ("e", "f4"), ("p", "f4", 3), ("z", "c8"), ("ok", "?")])
    event["id"], event["ok"] = range(rows), random.integers(2, size=rows)
    for name in ("e", "p", "z"):
        event[name] = random.random(event[name].shape)
    yield "event", event
    names = [f"run0-event{number}" for number in random.integers(10**9, size=rows)]
    yield "name", Stored(names, {"dtype": h5py.string_dtype()})
    hits = (random.random(count, np.float32) for count in random.integers(1, 24, rows))
    yield "hits", Stored(np.fromiter(hits, object), {"dtype": h5py.vlen_dtype(np.float32)})


def episode(random: Generator, rows: int) -> Contents:
    rows = random.integers(rows * 4 // 7, rows * 10 // 7)
    for name in ("action", "obs/qpos", "obs/qvel"):
        yield name, random.random((rows, 14), np.float32)
    yield "obs/depth", random.integers(4000, size=(rows, 16, 16), dtype=np.uint16)
    yield "reward", random.random(rows)
    yield "done", random.integers(10, size=rows) == 0


def seismograms(random: Generator, rows: int) -> Contents:
    yield "wave", random.standard_normal((rows, 3, 6000), np.float32)
    yield "mag", random.random(rows)


def scans(random: Generator, rows: int) -> Contents:
    kspace = random.standard_normal((rows, 8, 320, 368), np.float32).view(np.complex64)
    yield "kspace", Stored(kspace, {"chunks": (1, 1, 320, 184), "fletcher32": True})
    yield "image", random.random((rows, 160, 160), np.float32)


def channels(random: Generator, rows: int) -> Contents:
    for number in range(400):
        values = np.cumsum(random.integers(-3, 4, rows)).astype("f4" if number % 2 else "i4")
        yield (
            f"channel_{number}_{'abcdefg'[number % 7]}",
            Stored(values, {"chunks": True, "shuffle": True, **GZIP}),
        )


def appended(random: Generator, rows: int) -> Contents:
    yield "spectrum", Stored(random.poisson(20, (rows, 256)).astype("u2"), {"chunks": (4, 256), **GZIP})
    yield "position", Stored(random.random((rows, 3)), {"chunks": (32, 3), "maxshape": (None, 3)})


def catalogue(random: Generator, rows: int) -> Contents:
    stars = np.empty(rows, [("id", "i8"), ("ra", "f8"), ("dec", "f8"), ("flux", "f4", 5), ("band", "S4")])
    stars["id"], stars["band"] = range(rows), random.choice([b"u", b"g", b"Ks", b"W1"], rows)
    for name in ("ra", "dec", "flux"):
        stars[name] = random.random(stars[name].shape).round(4)
    yield "stars", Stored(stars, {"chunks": (4096,), "shuffle": True, **GZIP})


def messages(random: Generator, rows: int) -> Contents:
    lines = [f"sensor {number} {'ok ' * (number % 23)}" for number in random.integers(10**6, size=rows)]
    yield "line", Stored(lines, {"dtype": h5py.string_dtype(), "chunks": (2048,), **GZIP})
    yield "time", Stored(np.arange(rows) * 1000, {"chunks": (2048,), **GZIP})


def masks(random: Generator, rows: int) -> Contents:
    regions = random.integers(20, size=(rows, 16, 16), dtype=np.int32).repeat(8, 1).repeat(8, 2)
    yield "mask", Stored(regions, {"chunks": (4, 128, 128), "compression": "lzf"})


class Workload(NamedTuple):
    description: str
    contents: Callable[[Generator, int], Contents]
    files: int
    rows: int  # Of each file.


WORKLOADS = {
    "iq": Workload("contiguous complex", radio, 4, 32_000),
    "images": Workload("gzip", patches, 4, 6_000),
    "fields": Workload("shuffle, gzip, small chunks", simulation, 4, 2_400),
    "events": Workload("compound, strings, ragged", collisions, 4, 500_000),
    "small": Workload("2,000 files", episode, 2_000, 140),
    "onebig": Workload("one file", seismograms, 1, 16_000),
    "kspace": Workload("complex, Fletcher-32", scans, 6, 40),
    "wide": Workload("400 columns", channels, 4, 100_000),
    "appended": Workload("2 kB chunks", appended, 4, 100_000),
    "table": Workload("compound, shuffle, gzip", catalogue, 4, 2_000_000),
    "text": Workload("chunked strings", messages, 4, 1_000_000),
    "masks": Workload("LZF", masks, 4, 3_000),
}


def make(name: str, folder: Path, scale: float = 1) -> Path:
    """Write a workload under `folder`, unless it is there. `scale` multiplies its size."""
    path = folder / f"{name}-{scale:g}"
    if not path.exists():
        draft = folder / f".{path.name}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _, contents, files, rows = WORKLOADS[name]
        files, rows = (round(files * scale), rows) if files > 100 else (files, round(rows * scale))
        random = np.random.default_rng(0)
        for number in range(max(1, files)):
            with h5py.File(draft / f"{number:05}.h5", "w") as file:
                for key, entry in contents(random, max(rows, 1)):
                    values, options = entry if isinstance(entry, Stored) else (entry, {})
                    file.create_dataset(key, data=values, **options)
        draft.rename(path)
    return path
