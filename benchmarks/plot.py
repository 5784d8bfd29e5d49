"""Draw what `bench --json` wrote. Needs matplotlib.

python benchmarks/plot.py results.json speed.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def colour(name: str) -> str:
    if name.startswith("Triton-sparse"):
        return "#0b6bcb"
    return "#8fbfee" if name.startswith("Triton kernel") else "#a0a4a8"


def draw_times(axes: Any, table: dict[str, Any]) -> None:
    times = {name: result["milliseconds"] for name, result in table["results"].items()}
    names = sorted(times, key=times.__getitem__, reverse=True)
    bars = axes.barh(names, [times[name] for name in names], color=list(map(colour, names)))
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.set(title=table["title"], xlabel="ms a call (shorter is better)")
    axes.margins(x=0.15)


def draw_errors(axes: Any, table: dict[str, Any]) -> None:
    """Error against time: a line for each method, whose results are named "method, density"."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for name, result in table["results"].items():
        point = (result["milliseconds"], result["error"])
        lines.setdefault(name.partition(",")[0], []).append(point)
    for name, points in lines.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name if points[1:] else f"{name}, dense")
    axes.set(title=table["title"], xlabel="ms a call", ylabel="error", xscale="log", ylim=0)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([1, 2, 5, 10, 20, 50])
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw what bench --json wrote.")
    parser.add_argument("results")
    parser.add_argument("picture")
    parser.add_argument("--only", default="", help="draw the tables whose title holds this text")
    options = parser.parse_args()
    results = json.loads(Path(options.results).read_text("utf-8"))
    tables = [table for table in results["tables"] if options.only in table["title"]]
    if not tables:
        raise SystemExit(f"No table's title holds {options.only!r}.")
    figure, row = plt.subplots(
        1,
        len(tables),
        figsize=(max(7.5, 4.4 * len(tables)), 4),
        layout="constrained",
        squeeze=False,
    )
    for axes, table in zip(row[0], tables, strict=True):
        (draw_errors if table["title"].startswith("sparse methods") else draw_times)(axes, table)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results["setting"])
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
