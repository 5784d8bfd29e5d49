"""What the benchmark found, and the same as a table."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    #: From the stock latent. It is not finite if either latent is not.
    difference: float
    ran: str
    #: Whether the backend in its name left calls to another.
    fell_back: bool = False


@dataclass(frozen=True)
class Results:
    stock: Row
    floor: Row
    trials: list[Row]
    #: The device and the steps.
    conditions: str
    notes: list[str]

    @property
    def rows(self) -> list[Row]:
        """In the order of the latents."""
        return [self.stock, self.floor, *self.trials]

    def figures(self, row: Row) -> tuple[str, str, str]:
        """Seconds, speed-up and difference, as text."""
        difference = f"{row.difference:.3g}" if math.isfinite(row.difference) else "not finite"
        return f"{row.seconds:.2f}", f"{self.stock.seconds / row.seconds:.2f}x", difference

    def table(self) -> str:
        """Markdown that also lines up as plain text."""
        cells: list[tuple[str, ...]] = [
            ("#", "Setting", "Seconds", "Speed-up", "Difference", "Ran")
        ]
        cells += [
            (str(number), row.name, *self.figures(row), row.ran)
            for number, row in enumerate(self.rows, 1)
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, tuple("-" * width for width in widths))
        lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
        return "\n\n".join([self.conditions, "\n".join(lines), *self.notes])


def what_ran(report: dict[str, Any]) -> str:
    if not report["calls"]:
        return "no attention call was seen"
    ran: str = report["calls"][0]["backend"]
    if report["density"] is not None and "density" not in ran:
        ran += f"; sparse calls at {report['density']:.0%} density"
    return ran


def notes_on(name: str, report: dict[str, Any]) -> list[str]:
    """What a reader must know to trust this row."""
    told = [f"{each['backend']}: {each['reason']}." for each in report["fallbacks"]]
    told += [*report["events"], *report["warnings"]]
    if report["time"] and (seconds := report["time"]["measuring_seconds"]) >= 0.01:
        told.append(f"Its time includes {seconds:.2f} s of timing backends, which happens once.")
    return [f"{name}: {' '.join(told)}"] if told else []
