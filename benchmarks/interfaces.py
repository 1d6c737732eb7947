"""Time each feature from the command line and from Python, and check that time and memory grow in step."""

import argparse
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import SHARDMILL, Command, Measurement, evict, measure
from benchmarks.workloads import make

MOST_GROWTH = 12
MOST_MEGABYTES = 300

_EPOCH = "sum(1 for _ in {}.batches(256, shuffle={}))"
# The arguments of the command, and the same in Python. `arrow` and `parquet` hold `source`, converted.
# `column` and `key` are columns of it, and `labels` is a CSV file with a row for each key.
FEATURES = {
    "start": ("--help", "pass"),
    "inspect": ("inspect {source}", "sm.inspect({source})"),
    "convert": ("convert {source} -o {out}", "sm.convert({source}, {out})"),
    "convert, lz4": (
        "convert {source} -o {out} --compression lz4",
        "sm.convert({source}, {out}, compression='lz4')",
    ),
    "convert, Parquet": (
        "convert {source} -o {out} --format parquet",
        "sm.convert({source}, {out}, format='parquet')",
    ),
    "convert again": ("convert {source} -o {arrow}", "sm.convert({source}, {arrow})"),
    "frame": (
        "convert {source} -o {out} --set 'twice={column} * 2'",
        "df = sm.read({source}); df['twice'] = df[{column}] * 2; df.convert({out})",
    ),
    "filter": (
        "convert {source} -o {out} --where '{key} == 1'",
        "df = sm.read({source}); df[df[{key}] == 1].convert({out})",
    ),
    "join": (
        "convert {source} -o {out} --join {labels} --on {key}",
        "sm.read({source}).join(sm.read({labels}), on={key}).convert({out})",
    ),
    "shuffle": ("convert {source} -o {out} --shuffle 0", "sm.read({source}).shuffle(seed=0).convert({out})"),
    "sort": ("convert {source} -o {out} --sort {key}", "sm.read({source}).sort({key}).convert({out})"),
    "store windows": ("", "sm.read({source}).windows(4, stride=4).convert({out})"),
    "export, HDF5": ("export {arrow} -o {out} --to hdf5", "sm.export({arrow}, {out}, to='hdf5')"),
    "export, Lance": ("export {arrow} -o {out} --to lance", "sm.export({arrow}, {out}, to='lance')"),
    "verify": ("verify {arrow}", "sm.verify({arrow})"),
    "verify with sources": ("verify {arrow} --sources", "sm.verify({arrow}, sources=True)"),
    "merge": ("merge {arrow} -o {out}", "sm.merge([{arrow}], {out})"),
    "show": ("show {arrow}", "print(sm.open({arrow}))"),
    "summary": ("show {arrow} --summary", "sm.open({arrow}).summary()"),
    "read in order": ("", _EPOCH.format("sm.open({arrow})", False)),
    "read shuffled": ("", _EPOCH.format("sm.open({arrow})", True)),
    "read shuffled, Parquet": ("", _EPOCH.format("sm.open({parquet})", True)),
    "read windows": ("", _EPOCH.format("sm.open({arrow}).windows(4, stride=4)", True)),
}
GROWING = ("convert", "verify with sources", "merge", "summary", "read in order")


class Bench:
    """One input, and the datasets made from it. If `is_cold`, each run reads them from the disk."""

    def __init__(self, source: Path, scratch: Path, repeats: int, *, is_cold: bool = False) -> None:
        self._out, self._repeats = scratch / "out", repeats
        self._evicted = (source, scratch) if is_cold else ()
        self._words = {"source": str(source), "labels": str(scratch / "labels.csv")}
        self._words |= {name: str(scratch / name) for name in ("out", "arrow", "parquet")}
        with h5py.File(next(source.iterdir())) as file:
            numbers = {name: node for name, node in file.items() if _holds_numbers(node)}
            self._words["column"] = max(numbers, key=lambda name: numbers[name].nbytes)
            self._words["key"] = key = min(numbers, key=lambda name: numbers[name].nbytes)
            keys = np.unique(numbers[key])
        scratch.mkdir()
        Path(self._words["labels"]).write_text(
            f"{key},name\n" + "".join(f"{each},n{each}\n" for each in keys)
        )

    def _made(self, template: str) -> str:
        for format in ("arrow", "parquet"):
            source, output = self._words["source"], self._words[format]
            if f"{{{format}}}" in template and not Path(output).exists():
                measure([*SHARDMILL, "convert", source, "-o", output, "--format", format])
        return template

    def command(self, feature: str) -> Measurement | None:
        words = [word.format_map(self._words) for word in shlex.split(self._made(FEATURES[feature][0]))]
        return self._quickest([*SHARDMILL, *words]) if words else None

    def python(self, feature: str) -> Measurement:
        code = self._made(FEATURES[feature][1]).format_map({k: repr(v) for k, v in self._words.items()})
        return self._quickest([sys.executable, "-c", f"import shardmill as sm; {code}"])

    def _quickest(self, command: Command) -> Measurement:
        runs = []
        for _ in range(self._repeats):
            for folder in self._evicted:
                evict(folder)
            runs.append(measure(command))
            shutil.rmtree(self._out, ignore_errors=True)
        return min(runs)


def _holds_numbers(node: h5py.HLObject) -> bool:
    return (
        isinstance(node, h5py.Dataset)
        and np.dtype(h5py.check_vlen_dtype(node.dtype) or node.dtype).kind in "iufc"
    )


def _columns(folder: Path, count: int) -> Path:
    path = folder / f"columns-{count}"
    path.mkdir()
    for number in range(4):
        with h5py.File(path / f"{number}.h5", "w") as file:
            for column in range(count):
                file[f"channel_{column}"] = np.arange(5000.0) + column
    return path


# Each makes an input of 1 or 10 times the size.
GROWTHS: dict[str, Callable[[Path, int], Path]] = {
    "bytes": lambda folder, times: make("iq", folder, times / 10),
    "files": lambda folder, times: make("small", folder, times / 4),
    "columns": lambda folder, times: _columns(folder, times * 300),
}


def _cell(found: Measurement | None) -> str:
    return f"{found.seconds:.2f} s ({found.cpu_seconds:.2f}), {found.megabytes:.0f} MB" if found else ""


def time_features(
    sources: dict[str, Path], features: list[str], folder: Path, repeats: int, is_cold: bool
) -> None:
    headings = [f"{name}, {way}" for name in sources for way in ("command", "Python")]
    print(f"| Wall (CPU), memory | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        benches = [
            Bench(source, Path(scratch, name), repeats, is_cold=is_cold) for name, source in sources.items()
        ]
        for feature in features:
            found = (way(feature) for bench in benches for way in (bench.command, bench.python))
            print(f"| {feature} | {' | '.join(map(_cell, found))} |", flush=True)


def check_growth(kinds: list[str], folder: Path, repeats: int) -> bool:
    print("| Ten times the | Feature | Before | After | Growth |\n|---|---|---|---|---|")
    holds = True
    for kind in kinds:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            benches = [Bench(GROWTHS[kind](scratch, n), scratch / str(n), repeats) for n in (1, 10)]
            for feature in GROWING:
                before, after = (bench.command(feature) or bench.python(feature) for bench in benches)
                growth = after.seconds / before.seconds
                is_within = growth <= MOST_GROWTH and after.megabytes <= MOST_MEGABYTES
                holds &= is_within
                cells = [kind, feature, _cell(before), _cell(after), f"{growth:.1f}x"]
                print(f"| {' | '.join(cells)}{'' if is_within else ': past a limit'} |", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["iq"], help="each needs a column of scalar numbers")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=0.5)
    parser.add_argument("--repeats", type=int, default=1, help="the quickest run counts")
    parser.add_argument("--cold", action="store_true", help="evict the inputs first; use a folder on a disk")
    parser.add_argument("--features", nargs="*", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--growth", nargs="*", choices=GROWTHS, default=list(GROWTHS))
    options = parser.parse_args()
    sources = {"tiny": make("iq", options.folder, 0.001)}
    sources |= {name: make(name, options.folder, options.scale) for name in options.workloads}
    if options.features:
        time_features(sources, options.features, options.folder, options.repeats, options.cold)
    if options.growth and not check_growth(options.growth, options.folder, options.repeats):
        sys.exit(f"time grew more than {MOST_GROWTH}x, or a process took more than {MOST_MEGABYTES} MB")


if __name__ == "__main__":
    main()
