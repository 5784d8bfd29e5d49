"""What the benchmark found, and the same as a table."""

import math
from dataclasses import dataclass, field

#: Times that differ by no more than this share are never ranked.
LEAST_NOISE = 0.03
_TABLE_HEAD = (
    "|  # | Seconds | Speed-up | Difference | Setting\n"
    "| -: | ------: | -------: | ---------: | -------"
)


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    #: From the stock latent. It is not finite if either latent is not.
    difference: float
    ran: str
    #: Whether the backend in its name left calls to another.
    fell_back: bool = False
    #: Why the run was not what its name says, if it was not.
    not_applied: str | None = None

    @property
    def remark(self) -> str | None:
        if self.not_applied:
            return f"Not applied: {self.not_applied}"
        return "Some calls fell back" if self.fell_back else None


@dataclass(frozen=True)
class Results:
    stock: Row
    floor: Row
    trials: list[Row]
    #: The device and the steps.
    conditions: str
    notes: list[str]
    #: By what share two times of the same work may differ.
    noise: float = LEAST_NOISE
    #: A sentence for each setting that stopped with an error, and so has no row.
    failures: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        """In the order of the latents."""
        return [self.stock, self.floor, *self.trials]

    def figures(self, row: Row) -> tuple[str, str, str]:
        """Seconds, speed-up and difference, as text."""
        if row.not_applied or row is self.stock:
            speed_up = "-"
        elif self._are_alike(row, self.stock):
            speed_up = "same"
        else:
            speed_up = self._speed_up(row)
        difference = f"{row.difference:.3g}" if math.isfinite(row.difference) else "not finite"
        return f"{row.seconds:.2f}", speed_up, difference

    def verdict(self) -> str:
        """The fastest of the rows that ran as written and gave a picture."""
        ranked = {
            number: row
            for number, row in enumerate(self.trials, 3)
            if not row.not_applied and math.isfinite(row.difference)
        }
        if not ranked:
            return "No setting can be ranked."
        gains = {
            number: row
            for number, row in ranked.items()
            if row.seconds < self.stock.seconds and not self._are_alike(row, self.stock)
        }
        if not gains:
            return "Nothing that applied is faster than stock."
        best = min(gains.values(), key=lambda row: row.seconds)
        *others, last = (str(n) for n, row in ranked.items() if self._are_alike(row, best))
        if others:
            return f"Rows {', '.join(others)} and {last} tie for fastest."
        return f"Row {last} is fastest, at {self._speed_up(best)}."

    def small_print(self) -> str:
        return f"{self.conditions}. Times within {self.noise:.0%} count as the same."

    def table(self) -> str:
        """Markdown that also lines up as plain text. Only its last column can be long, so that a
        narrow node wraps no figure."""
        lines = [_TABLE_HEAD]
        for number, row in enumerate(self.rows, 1):
            seconds, speed_up, moved = self.figures(row)
            name = row.name + " (not applied)" * bool(row.not_applied)
            lines.append(f"| {number:2} | {seconds:>7} | {speed_up:>8} | {moved:>10} | {name}")
        accounts = [
            f"{number}. {'. '.join(filter(None, (row.remark, f'Ran: {row.ran}')))}."
            for number, row in enumerate(self.rows, 1)
        ]
        parts = [self.verdict(), "\n".join(lines), *self.failures, "\n".join(accounts)]
        return "\n\n".join([*parts, self.small_print(), *self.notes])

    def _speed_up(self, row: Row) -> str:
        return f"{self.stock.seconds / row.seconds:.2f}x"

    def _are_alike(self, one: Row, other: Row) -> bool:
        return gap(one.seconds, other.seconds) <= self.noise


def gap(one: float, other: float) -> float:
    """By what share the longer time exceeds the shorter."""
    return max(one, other) / min(one, other) - 1
