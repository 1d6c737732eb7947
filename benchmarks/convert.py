"""Time `shardmill convert` beside Hugging Face `datasets`, a hand-written script and the floor.

The floor is the slower of `cp` and of decoding the chunks on all cores, with nothing written. With
`--format parquet` the script writes zstd Parquet, and the size of its files is compared with ours.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.agreement import digests
from benchmarks.measure import SHARDMILL, Command, Measurement, measure, race
from benchmarks.workloads import WORKLOADS, make

PEERS = ("huggingface", "script", "floor")
_FLOORS = ("cp", "decode")
_PATIENCE_SECONDS = 20  # A peer that takes longer is timed once.

Results = dict[str, dict[str, Measurement]]


def command_for(tool: str, source: Path, output: Path, format: str) -> Command:
    if tool == "shardmill":
        return [*SHARDMILL, "convert", source, "-o", output, "--format", format]
    if tool == "cp":
        return ["cp", "-r", source, output]
    return [sys.executable, Path(__file__).with_name("peers") / f"{tool}.py", source, output, format]


def compare(
    source: Path, scratch: Path, peers: list[str], repeats: int, sync: bool, format: str
) -> tuple[dict[str, Measurement], dict[str, int]]:
    """Time each tool, and count the bytes that it writes.

    A first round warms the cache and checks the values. A peer that fails is left out.
    """
    commands, slow, sizes, expected = {}, {}, {}, None
    for tool in ("shardmill", *(each for peer in peers for each in (_FLOORS if peer == "floor" else [peer]))):
        output = scratch / tool
        command = command_for(tool, source, output, format)
        try:
            first = measure(command, sync=sync)
        except subprocess.CalledProcessError as error:
            if tool in ("shardmill", *_FLOORS):
                sys.exit(error.stderr.decode())
            continue
        if tool not in _FLOORS:
            found = digests(output)
            if not found or found != (expected := expected or found):
                sys.exit(f"{tool} and shardmill wrote different values for {source}")
            sizes[tool] = sum(path.stat().st_size for path in output.rglob(f"*.{format}"))
        shutil.rmtree(output, ignore_errors=True)
        if first.seconds > _PATIENCE_SECONDS and tool != "shardmill":
            slow[tool] = first
        else:
            commands[tool] = command, output
    times = race(commands, repeats, sync=sync) | slow
    if "floor" in peers:
        times["floor"] = max(map(times.pop, _FLOORS))
    return times, sizes


def row(name: str, found: dict[str, Measurement], peers: list[str]) -> str:
    ours = found["shardmill"]
    cells = [name, f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB"]
    for theirs in map(found.get, peers):
        ratio = (
            theirs
            and f"{theirs.seconds:.2f} s, {theirs.megabytes:.0f} MB: {theirs.seconds / ours.seconds:.1f}x"
        )
        cells.append(ratio or "fails")
    return f"| {' | '.join(cells)} |"


def mean_ratio(results: Results, peer: str) -> str:
    ratios = [found[peer].seconds / found["shardmill"].seconds for found in results.values() if peer in found]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--format", choices=["arrow", "parquet"], default="arrow")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--sync", action="store_true", help="time the flush to disk too, as shardmill's commit does"
    )
    parser.add_argument("--save", type=Path, help="write the figures as JSON, for benchmarks.chart")
    options = parser.parse_args()
    peers = list(PEERS) if options.peers is None else options.peers
    if options.format == "parquet":  # `datasets` is timed to Arrow only.
        peers = [peer for peer in peers if peer != "huggingface"]
    has_sizes = options.format == "parquet" and "script" in peers
    headings = ["Workload", "shardmill", *peers, *["Size, ours over the script's"] * has_sizes]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    results: Results = {}
    for name in options.workloads:
        source = make(name, options.folder, options.scale)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            results[name], sizes = compare(
                source, Path(scratch), peers, options.repeats, options.sync, options.format
            )
        size = f" {sizes['shardmill'] / sizes['script']:.2f} |" if has_sizes and "script" in sizes else ""
        print(row(f"{name}: {WORKLOADS[name].description}", results[name], peers) + size, flush=True)
    print(
        f"| Geometric mean | | {' | '.join(mean_ratio(results, peer) for peer in peers)} |{' |' * has_sizes}"
    )
    if options.save:
        options.save.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
