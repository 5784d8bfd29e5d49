"""Keep the figures of one sampling run, and give them as the report's data."""

import threading
from collections import Counter
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from ..core.choices import Choice
from ..core.clock import Clock
from ..dispatch.context import HOST
from ..dispatch.estimator import ErrorEstimate
from ..dispatch.loop import DispatchResult
from ..dispatch.report import Report
from .sorts import Shape, Sort

_NEVER_CALLED = (
    "The patch was never called: this model bypasses ComfyUI's attention hook, "
    "or a later node took it."
)


class Ledger:
    def __init__(self, choice: Choice, quality: str, ceiling: float | None, steps: int) -> None:
        self.report = Report()
        self.sorts: dict[Shape, Sort] = {}
        self.model_clock, self.attention_clock = Clock(), Clock()
        self._choice = choice
        self._heading = {"backend": choice.value, "quality": quality, "ceiling": ceiling}
        self._steps = steps
        self._lock = threading.Lock()
        self._work: Counter[str] = Counter()
        self._kept_dense: Counter[str] = Counter()
        self._densities: list[float] = []
        self._sparse_steps: set[int] = set()
        self._cells: dict[tuple[int, int], tuple[int, float | None, float | None]] = {}
        #: Estimates for the calls that the clock did not time, and for all calls on the host.
        self._untimed: list[float | None] = []
        self._on_host: list[float | None] = []
        #: The part of Auto's measuring that fell within the attention clock's laps.
        self.measuring_while_timed = 0.0

    def why_all_dense(self) -> set[str | None]:
        """The reason of each sort of call, or nothing once a call has been sparse."""
        return set() if self._sparse_steps else {sort.why_dense for sort in self.sorts.values()}

    def add(
        self,
        served: DispatchResult,
        sort: Sort,
        cell: tuple[int, int],
        why_dense: str | None,
        timed: bool,
    ) -> None:
        reading = served.estimate
        error = reading.mean if reading is not None and reading.usable else None
        with self._lock:
            self._count_repeats(sort)
            sort.last = replace(served, out=None)
            sort.calls += 1
            self._work[served.label] += sort.work
            self._on_host.append(sort.host_seconds)
            if not timed:
                self._untimed.append(sort.host_seconds if served.out is None else sort.own_seconds)
            sort.why_dense = why_dense
            if why_dense is not None:
                self._kept_dense[why_dense] += 1
            if served.density != 1:
                self._sparse_steps.add(cell[0])
                self._densities += [] if served.density is None else [served.density]
            if timed or error is not None:
                self._fill(cell, sort, served.density, error)

    def add_reading(
        self, sort: Sort, cell: tuple[int, int], density: float | None, reading: ErrorEstimate
    ) -> None:
        """For a call that was added before its check was read."""
        with self._lock:
            self.report.errors.add(reading)
            self._fill(cell, sort, density, reading.mean)

    def _fill(
        self, cell: tuple[int, int], sort: Sort, density: float | None, error: float | None
    ) -> None:
        """A layer's largest call speaks for it, and of equal ones the worst."""
        held = self._cells.get(cell, (0, None, None))
        if (sort.work, error or 0.0) >= (held[0], held[2] or 0.0):
            self._cells[cell] = (sort.work, density, error)

    def count_repeats(self) -> None:
        """Bring in the calls that were not dispatched."""
        for sort in self.sorts.values():
            self._count_repeats(sort)

    def close(self, finished: bool, warnings: list[str]) -> dict[str, Any]:
        """The report as JSON data. docs/report.md describes it."""
        self.count_repeats()
        report = self.report
        calls = sorted(report.calls.items(), key=lambda item: -self._work[item[0]])
        fallbacks = report.fallbacks.most_common()
        data: dict[str, Any] = {
            **self._heading,
            "finished": finished,
            "calls": [{"backend": label, "count": count} for label, count in calls],
            "fallbacks": [{**asdict(why), "count": count} for why, count in fallbacks],
            "fell_back": self._choice is not Choice.AUTO
            and any(why.backend.startswith(self._choice.value) for why, _ in fallbacks),
            "events": list(report.events),
            "warnings": [*warnings, *([_NEVER_CALLED] if finished and not calls else [])],
            "kept_dense": [
                {"reason": why, "count": n} for why, n in self._kept_dense.most_common()
            ],
            "steps": self._steps,
            "sparse_steps": sorted(self._sparse_steps),
            "density": fmean(self._densities) if self._densities else None,
            "error": asdict(report.errors) if report.errors.checked_calls else None,
            "cells": [
                {"step": step, "layer": layer, "density": density, "error": error}
                for (step, layer), (_, density, error) in sorted(self._cells.items())
            ],
            # After an error the GPU may no longer answer.
            "time": self._time() if finished and calls else None,
        }
        return data

    def _count_repeats(self, sort: Sort) -> None:
        count, sort.repeats, last = sort.repeats, 0, sort.last
        if not count:
            return
        sort.calls += count
        self.report.count(last.label, last.fallbacks, calls=count)
        self._work[last.label] += count * sort.work
        if sort.why_dense is not None:
            self._kept_dense[sort.why_dense] += count
        own = sort.host_seconds if last.label == HOST else sort.own_seconds
        self._untimed.append(own and count * own)
        self._on_host.append(sort.host_seconds and count * sort.host_seconds)

    def _time(self) -> dict[str, Any] | None:
        measuring = self.report.measuring_seconds
        model = self.model_clock.seconds() - measuring
        attention = self.attention_clock.seconds() - self.measuring_while_timed
        attention += sum(seconds or 0.0 for seconds in self._untimed)
        if model <= 0 or attention <= 0:
            return None
        attention = min(attention, model)  # estimates, and several GPUs at once, can overshoot
        host = None if None in self._on_host else sum(each or 0.0 for each in self._on_host)
        if set(self.report.calls) == {HOST}:
            host = attention
        return {
            "model_seconds": model,
            "measuring_seconds": measuring,
            "attention_seconds": attention,
            "attention_share": attention / model,
            "attention_estimated": bool(self._untimed),
            "host_attention_seconds": host,
            "saved_seconds": host and host - attention,
            "attention_speedup": host and host / attention,
            "step_speedup": host and (model + host - attention) / model,
        }
