"""What one job of a comparison came to, as a row of its table."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...report.wording import WARN, Data
from ..benchmark.outcome import what_ran
from ..benchmark.results import LEAST_NOISE, gap
from .frames import Frames
from .stopwatch import Lap

#: The `quality` of the job without the node.
STOCK = "stock"


@dataclass
class Take:
    """One job of a comparison."""

    comparison: str
    quality: str
    laps: list[Lap] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(lap.seconds for lap in self.laps)

    @property
    def seeds(self) -> set[int | None]:
        return {lap.seed for lap in self.laps}


class Takes:
    """ComfyUI runs one job at a time, so only the running one and the last stock one are kept."""

    def __init__(self) -> None:
        self._running, self._stock = Take("", ""), Take("", STOCK)

    def running(self, comparison: str, quality: str) -> Take:
        if (self._running.comparison, self._running.quality) != (comparison, quality):
            self._running = Take(comparison, quality)
        return self._running

    def row(self, take: Take, frames: Frames, reports: list[Data]) -> dict[str, Any]:
        if not take.laps:
            raise ValueError(
                "Compare timed nothing: no sampler that leads to this result has run through "
                "ComfyUI's own sampling code."
            )
        speed_up = psnr = "-"
        warnings = [] if (is_finite := frames.are_finite()) else ["The result holds NaN."]
        if take.quality == STOCK:
            if is_finite:
                frames.keep_as_reference()
                self._stock = take
        elif self._stock.comparison != take.comparison:
            warnings.append("There is no result without the node to compare with.")
        else:
            speed_up = _speed_up(take, self._stock)
            if take.seeds != self._stock.seeds:
                warnings.append("A node changed the seed between the jobs, so there is no PSNR.")
            elif is_finite:
                psnr = _decibels(frames.psnr())
        if take.quality != STOCK and not reports:
            warnings.append("No attention call reached the node.")
        warnings += [text for report in reports for text in _warnings(report)]
        return {
            "figures": [f"{take.seconds:.{2 if take.seconds < 100 else 0}f} s", speed_up, psnr],
            "ran": list(dict.fromkeys(map(_account, reports))),
            "warnings": list(dict.fromkeys(warnings)),
            "size": frames.size,
            **frames.save(),
        }


def _speed_up(take: Take, stock: Take) -> str:
    is_alike = gap(take.seconds, stock.seconds) <= LEAST_NOISE
    return "same" if is_alike else f"{stock.seconds / take.seconds:.2f}x"


def _decibels(psnr: float | None) -> str:
    if psnr is None:
        return "other size"
    return "identical" if math.isinf(psnr) else f"{psnr:.1f} dB"


def _account(report: Data) -> str:
    longest, steps = report["longest_calls"], len(report["sampled_steps"])
    size = f"{steps} step{'s' * (steps != 1)} of {longest['tokens']:,} tokens"
    told = [f"{report['subject']['model']}, {size}: {what_ran(report)}."]
    if report["sparsity"]:
        told.append(f"Sparsity is set by {report['sparsity']}, not by quality.")
    if longest["why_dense"] and not report["sparse_steps"]:
        told.append(f"Not sparse: {longest['why_dense']}.")
    if report["error"]:
        told.append(f"Estimated attention error {report['error']['mean']:.1%}.")
    return " ".join(told)


def _warnings(report: Data) -> list[str]:
    """Not the verdict's headline, whose time is an estimate."""
    lines = [line["text"] for line in report["verdict"]["lines"] if line["tone"] == WARN]
    return [*report["unapplied"], *lines]
