"""Time `shardmill convert` beside Hugging Face `datasets`, a hand-written script and `cp`."""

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

PEERS = ("huggingface", "script", "cp")
_PATIENCE_SECONDS = 20  # A peer that takes longer is timed once.

Results = dict[str, dict[str, Measurement]]


def command_for(tool: str, source: Path, output: Path) -> Command:
    if tool == "shardmill":
        return [*SHARDMILL, "convert", source, "-o", output]
    if tool == "cp":
        return ["cp", "-r", source, output]
    return [sys.executable, Path(__file__).with_name("peers") / f"{tool}.py", source, output]


def compare(
    source: Path, scratch: Path, peers: list[str], repeats: int, sync: bool
) -> dict[str, Measurement]:
    """A first round warms the cache and checks the values. A peer that fails is left out."""
    commands, slow, expected = {}, {}, None
    for tool in ("shardmill", *peers):
        output = scratch / tool
        try:
            first = measure(command_for(tool, source, output), sync=sync)
        except subprocess.CalledProcessError as error:
            if tool == "shardmill":
                sys.exit(error.stderr.decode())
            continue
        if tool != "cp":
            found = digests(output)
            if not found or found != (expected := expected or found):
                sys.exit(f"{tool} and shardmill wrote different values for {source}")
        shutil.rmtree(output)
        if first.seconds > _PATIENCE_SECONDS and tool != "shardmill":
            slow[tool] = first
        else:
            commands[tool] = command_for(tool, source, output), output
    return race(commands, repeats, sync=sync) | slow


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
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "shardmill-benchmarks"))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--sync", action="store_true", help="time the flush to disk too, as shardmill's commit does"
    )
    parser.add_argument("--save", type=Path, help="write the figures as JSON, for benchmarks.chart")
    options = parser.parse_args()
    print(f"| Workload | shardmill | {' | '.join(options.peers)} |\n{'|---' * (len(options.peers) + 2)}|")
    results: Results = {}
    for name in options.workloads:
        source = make(name, options.folder, options.scale)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            results[name] = compare(source, Path(scratch), options.peers, options.repeats, options.sync)
        print(row(f"{name}: {WORKLOADS[name].description}", results[name], options.peers), flush=True)
    print(f"| Geometric mean | | {' | '.join(mean_ratio(results, peer) for peer in options.peers)} |")
    if options.save:
        options.save.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
