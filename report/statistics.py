"""The figures of one sampling run, as the report's data."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from ..core.choices import Choice
from ..core.clock import Clock
from .records import Dense, Fallback, Outcome, WhyDense, phrase
from .report import Report
from .wording import NEUTRAL, WARN, Data, explained, worded

#: Those above 0 are expected to keep some calls dense, so they count only if nothing else does.
_RANKS: dict[WhyDense, int] = {
    Dense.SPARSE_PATH_FAILED: -1,
    Dense.WOULD_NOT_PAY_YET: 1,
    Dense.IN_DENSE_LAYERS: 2,
    Dense.OUTSIDE_THE_WINDOW: 3,
}


@dataclass(frozen=True)
class CallSize:
    work: int
    #: Its queries or its keys, whichever are fewer.
    tokens: int
    host_title: str
    #: What the host would take for it, if that was timed.
    host_seconds: float | None = None


@dataclass
class _Longest:
    """The calls with the most tokens, which are the self-attention of the video or image."""

    tokens: int = 0
    on_host: bool = True
    #: By the kernel's name and the call's label.
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    kept_dense: Counter[WhyDense] = field(default_factory=Counter)
    fallbacks: Counter[Fallback] = field(default_factory=Counter)


class Statistics(Report):
    def __init__(self) -> None:
        super().__init__()
        self.model_clock, self.attention_clock = Clock(), Clock()
        #: Compiling, probing and timing, which both clocks have seen.
        self.measuring_seconds = 0.0
        self._sparse_steps: set[int] = set()
        #: Those of them that had the early ceiling.
        self._early_steps: set[int] = set()
        self._kept_dense: Counter[WhyDense] = Counter()
        self._longest = _Longest()
        #: The dropdown's values whose backends ran, and None if the host's function did.
        self._choices: set[Choice | None] = set()
        self._work: Counter[str] = Counter()
        self._work_by_host: Counter[str] = Counter()
        self._densities: list[float] = []
        self._recomputed_calls = 0
        self._cells: dict[tuple[int, int], tuple[int, float | None, float | None]] = {}
        #: By the timings of the host: all calls, and those that it did compute. NaN if unknown.
        self._all_on_host, self._on_host = 0.0, 0.0

    def add(self, outcome: Outcome, size: CallSize, calls: int = 1) -> None:
        seconds, on_host = size.host_seconds, outcome.choice is None
        kept_dense = {} if outcome.why_dense is None else {outcome.why_dense: calls}
        with self._lock:
            self.count(outcome, calls)
            self._choices.add(outcome.choice)
            self._work[outcome.label] += calls * size.work
            self._work_by_host[size.host_title] += calls * size.work
            self._kept_dense.update(kept_dense)
            self._all_on_host += calls * (math.nan if seconds is None else seconds)
            self._on_host += calls * on_host * (seconds or 0.0)
            if size.tokens > self._longest.tokens:
                self._longest = _Longest(size.tokens)
            if size.tokens == (longest := self._longest).tokens:
                longest.on_host &= on_host
                longest.calls[outcome.kernel, outcome.label] += calls
                longest.fallbacks.update(outcome.fallbacks)
                longest.kept_dense.update(kept_dense)

    def add_cell(self, outcome: Outcome, work: int, step: int, layer: int, is_early: bool) -> None:
        """A layer's largest call speaks for it, and of equal ones the worst."""
        error = None if outcome.error is None else outcome.error.mean
        density = None if outcome.density is None else outcome.density + outcome.recomputed
        with self._lock:
            self._recomputed_calls += outcome.recomputed > 0
            if outcome.density != 1:
                self._sparse_steps.add(step)
                self._early_steps.update([step] * is_early)
                self._densities += [] if density is None else [density]
            held = self._cells.get((step, layer), (0, None, None))
            if (work, error or 0.0) >= (held[0], held[2] or 0.0):
                self._cells[step, layer] = (work, density, error)

    def data(self, run: Data, bypasses: list[str], ignored: list[str], warnings: list[str]) -> Data:
        """The report as JSON data, which docs/report.md describes. `run` has the fields that do not
        depend on the calls. `bypasses` are the warnings that calls went past the session, and
        `ignored` those that a setting had no effect."""
        chosen, longest, data = Choice(run["backend"]), self._longest, run | self._counts()
        data["calls"].sort(key=lambda row: -self._work[row["backend"]])
        kernel, label = max(longest.calls, key=longest.calls.__getitem__, default=(None, None))
        why_dense = None if self._sparse_steps else self._why_dense(run)
        fallbacks = [why for why, _ in longest.fallbacks.most_common()]
        data |= {
            "choices": [choice.value for choice in Choice if choice in self._choices],
            "fell_back": chosen is not Choice.AUTO
            and any(why.choice is chosen for why in self.fallbacks),
            "kept_dense": _reasons(self._kept_dense),
            "longest_calls": {
                "tokens": longest.tokens,
                "backend": label,
                "kernel": kernel,
                "on_host": longest.on_host,
                "kept_dense": _reasons(longest.kept_dense),
                "why_dense": why_dense,
                "fallbacks": [str(why) for why in fallbacks],
            },
            "sparse_steps": sorted(self._sparse_steps),
            "early_steps": sorted(self._early_steps),
            "density": fmean(self._densities) if self._densities else None,
            "recomputed_calls": self._recomputed_calls,
            "cells": [
                {"step": step, "layer": layer, "density": density, "error": error}
                for (step, layer), (_, density, error) in sorted(self._cells.items())
            ],
            # After an error the GPU may no longer answer.
            "time": self._time() if run["finished"] and self.calls else None,
        }
        is_unused = run["sparsity"] and run["finished"] and self.calls and not self._sparse_steps
        if is_unused and not (bypasses or run["tuning_outcome"]):
            of_pattern = next((why for why in fallbacks if why.choice is None), None)
            fallbacks = [why for why in fallbacks if why is not of_pattern]
            reason = of_pattern.reason if of_pattern else why_dense or "it left nothing out"
            bypasses = [f"Nothing gained from {run['sparsity']}: {reason}."]
        data["unapplied"] = [*bypasses, *ignored]
        data["warnings"] = [*data["unapplied"], *warnings]
        data["notices"] = [{"tone": WARN, "text": f"{str(why).rstrip('.')}."} for why in fallbacks]
        data["notices"] += [{"tone": NEUTRAL, "text": text} for text in self._notable]
        return worded(data)

    def _why_dense(self, run: Data) -> str | None:
        """Why the settings allowed sparsity and none of the longest calls had any."""
        longest = self._longest
        reasons = [why for why, _ in longest.kept_dense.most_common()]
        if longest.kept_dense.total() < longest.calls.total():  # others were free to be sparse
            reasons = [why for why in reasons if _RANKS.get(why, 0) <= 0]
        why = min(reasons, key=lambda each: _RANKS.get(each, 0), default=None)
        return None if why is None else explained(why, longest.tokens, run)

    def _time(self) -> Data | None:
        model = self.model_clock.seconds() - self.measuring_seconds
        attention = max(0.0, self.attention_clock.seconds() - self.measuring_seconds)
        # Estimates, and several GPUs at once, can overshoot.
        if (attention := min(attention + self._on_host, model)) <= 0:
            return None
        host = self._all_on_host if self._all_on_host >= 0 else None
        if self._choices <= {None}:
            host = attention
        return {
            "model_seconds": model,
            "measuring_seconds": self.measuring_seconds,
            "attention_seconds": attention,
            "attention_share": attention / model,
            "attention_estimated": None in self._choices,
            "baseline": " and ".join(title for title, _ in self._work_by_host.most_common()),
            "host_attention_seconds": host,
            "saved_seconds": host and host - attention,
            "attention_speedup": host and host / attention,
            "step_speedup": host and (model + host - attention) / model,
        }


def _reasons(counts: Counter[WhyDense]) -> list[Data]:
    return [{"reason": phrase(why), "count": count} for why, count in counts.most_common()]
