"""Draw what `benchmarks.convert --save` wrote: python -m benchmarks.chart FIGURES.json CHART.svg"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

SERIES = {"script": ("h5py script", "#2a7ab0"), "huggingface": ("Hugging Face datasets", "#d9822b")}
LEFT, TOP, ROW, WIDTH, DOUBLING = 40, 64, 30, 700, 140


def place(ratio: float) -> float:
    return LEFT + DOUBLING * (math.log2(ratio) + 1)


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def shapes(results: dict[str, dict[str, list[float]]]) -> Iterator[str]:
    bottom = TOP + ROW * len(results)
    yield text(LEFT, 22, "How many times as fast shardmill is (log scale)")
    for number, (label, colour) in enumerate(SERIES.values()):
        yield text(LEFT + 110 * number, 44, f"■ {label}", colour=colour)
    for ratio in (2**power for power in range(4)):
        yield f'<path d="M{place(ratio):.0f} {TOP - 6}V{bottom}" stroke="{"#ddd" if ratio > 1 else "#333"}"/>'
        yield text(place(ratio), bottom + 16, f"{ratio}x", "middle")
    for row, (workload, found) in enumerate(results.items()):
        yield text(LEFT + DOUBLING / 2, TOP + ROW * row + 15, workload, "end")
        for number, (peer, (_, colour)) in enumerate(SERIES.items()):
            y = TOP + ROW * row + 12 * number
            ratio = found[peer][0] / found["shardmill"][0] if peer in found else None
            start, end = sorted([place(1), place(ratio or 1)])
            yield f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="10" fill="{colour}"/>'
            yield text(end + 4, y + 10, f"{ratio:.1f}" if ratio else "fails", colour=colour)


def main(figures: Path, chart: Path) -> None:
    results = json.loads(figures.read_text())
    size = f'width="{WIDTH}" height="{TOP + ROW * len(results) + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    chart.write_text("\n".join([opening, f'<rect {size} fill="white"/>', *shapes(results), "</svg>\n"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
