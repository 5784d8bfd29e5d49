"""Draw what the test model's benchmark measured."""

from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from contenders import QUALITIES
from fidelity import Row

#: A frame's difference from `exact`'s is drawn this many times as strong.
_GAIN = 16
_COLUMNS = 4


def plot(tables: dict[int, dict[str, Row]], title: str, path: Path) -> None:
    """PSNR against attention's speed, with a panel for each number of steps."""
    figure, (panels,) = plt.subplots(
        1, len(tables), figsize=(9, 4), layout="constrained", squeeze=False, sharey=True
    )
    for axes, (steps, table) in zip(panels, tables.items(), strict=True):
        to_beat, first = next(iter(table.items()))
        points = {
            name: (first.milliseconds / row.milliseconds, mean(row.psnr))
            for name, row in table.items()
            if name != "exact"
        }
        axes.plot(*zip(*(points[name] for name in QUALITIES), strict=True), color="#0b6bcb")
        for name, point in points.items():
            axes.plot(*point, "o", color="#0b6bcb" if name in QUALITIES else "#70757a")
            axes.annotate(name, point, xytext=(5, 5), textcoords="offset points")
        axes.set(title=f"{steps} steps", xlabel=f"Attention's speed-up over {to_beat}")
        axes.margins(0.15, 0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("PSNR against exact, dB")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def sheet(table: dict[str, Row], path: Path) -> None:
    """Each row's frame, with its difference from `exact`'s below it."""
    lines = -(-len(table) // _COLUMNS)
    figure, cells = plt.subplots(
        2 * lines, _COLUMNS, figsize=(3.2 * _COLUMNS, 4.1 * lines + 0.3), layout="constrained"
    )
    for axes in cells.flat:
        axes.set_axis_off()
    for place, name in enumerate(sorted(table, key=lambda name: -mean(table[name].psnr))):
        row, (line, column) = table[name], divmod(place, _COLUMNS)
        above, below = cells[2 * line : 2 * line + 2, column]
        above.set_title(name if name == "exact" else f"{name}, {mean(row.psnr):.1f} dB")
        above.imshow(row.frame)
        below.imshow((_GAIN * row.difference).clamp(0, 1))
    figure.suptitle(f"The test model. Under each frame, {_GAIN} times its difference from exact")
    figure.savefig(path, dpi=100)
