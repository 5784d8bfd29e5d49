"""One report from those of the ranks that sampled together."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from .wording import Data, worded


def merged(reports: list[Data]) -> Data:
    """Counts add up. Each rank has some of the heads, so errors and densities are means over the
    ranks. The times are those of the rank whose attention took longest, since all wait for it."""
    slowest = max(reports, key=lambda each: (each["time"] or {}).get("attention_seconds", 0))
    data = slowest | {
        "ranks": len(reports),
        "finished": all(each["finished"] for each in reports),
        "fell_back": any(each["fell_back"] for each in reports),
        "recomputed_calls": sum(each["recomputed_calls"] for each in reports),
        "density": _mean(each["density"] for each in reports),
        "error": _error([each["error"] for each in reports if each["error"]]),
        "cells": _cells([cell for each in reports for cell in each["cells"]]),
    }
    for key in ("sparse_steps", "early_steps"):
        data[key] = sorted({step for each in reports for step in each[key]})
    for key in ("calls", "fallbacks", "kept_dense"):
        data[key] = _added([row for each in reports for row in each[key]])
    for key in ("events", "unapplied", "warnings", "notices", "choices"):
        rows = [row for each in reports for row in each[key]]
        data[key] = [row for number, row in enumerate(rows) if row not in rows[:number]]
    return worded(data)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _added(rows: list[Data]) -> list[Data]:
    counts: Counter[tuple[Any, ...]] = Counter()
    for row in rows:
        counts[tuple(item for item in row.items() if item[0] != "count")] += row["count"]
    return [dict(fields, count=count) for fields, count in counts.items()]


def _error(errors: list[Data]) -> Data | None:
    if not errors:
        return None
    checked = sum(each["checked_calls"] for each in errors)
    mean = sum(each["mean"] * each["checked_calls"] for each in errors) / checked
    worst = {key: max(each[key] for each in errors) for key in ("worst_call", "worst_head")}
    return {"checked_calls": checked, "mean": mean, **worst}


def _cells(cells: list[Data]) -> list[Data]:
    by_place = defaultdict(list)
    for cell in cells:
        by_place[cell["step"], cell["layer"]].append(cell)
    return [
        own[0] | {key: _mean(cell[key] for cell in own) for key in ("density", "error")}
        for _, own in sorted(by_place.items())
    ]
