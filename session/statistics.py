"""The figures of one sampling run, as the report's data and as a line for the console."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ..core.choices import Choice
from ..core.clock import Clock
from ..dispatch.context import DispatchResult
from ..dispatch.report import Fallback, Report
from .settings import Place, Policy
from .verdict import SMALL_SHARE, Subject, step_numbers, verdict, why_dense


@dataclass
class _Longest:
    """The calls with the most tokens, which are the picture's self-attention."""

    tokens: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    kept_dense: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[Fallback] = field(default_factory=Counter)


class Statistics(Report):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model_clock, self.attention_clock = Clock(), Clock()
        #: The part of `measuring_seconds` that the attention clock saw.
        self.measuring_while_timed = 0.0
        self.sparse_steps: set[int] = set()
        self.kept_dense: Counter[str] = Counter()
        self._policy = policy
        self._longest = _Longest()
        self._work: Counter[str] = Counter()
        self._densities: list[float] = []
        self._recomputed_calls = 0
        self._cells: dict[tuple[int, int], tuple[int, float | None, float | None]] = {}
        #: By the timings of the host: all calls, and those that it did compute. NaN if unknown.
        self._all_on_host, self._on_host = 0.0, 0.0
        #: The labels of the calls that the host computed, and its work under each of its titles.
        self._host_labels: set[str] = set()
        self._work_by_host: Counter[str] = Counter()

    def add(
        self,
        result: DispatchResult,
        work: int,
        tokens: int,
        host_title: str,
        host_seconds: float | None,
        calls: int = 1,
    ) -> None:
        with self._lock:
            self.count(result.label, result.fallbacks, calls=calls)
            self._work[result.label] += calls * work
            self._work_by_host[host_title] += calls * work
            if result.why_dense is not None:
                self.kept_dense[result.why_dense] += calls
            self._all_on_host += calls * (float("nan") if host_seconds is None else host_seconds)
            if result.out is None:
                self._on_host += calls * (host_seconds or 0.0)
                self._host_labels.add(result.label)
            if tokens > self._longest.tokens:
                self._longest = _Longest(tokens)
            if tokens == (longest := self._longest).tokens:
                longest.labels[result.label] += calls
                longest.fallbacks.update(result.fallbacks)
                if result.why_dense is not None:
                    longest.kept_dense[result.why_dense] += calls

    @property
    def ran_a_backend(self) -> bool:
        return bool(self._work.keys() - self._host_labels)

    def relabel(self, counted_as: str, label: str, work: int, tokens: int, why: str) -> None:
        """For a call that turns out to have been dense."""
        with self._lock:
            for counter, amount in ((self.calls, 1), (self._work, work)):
                counter += Counter({label: amount, counted_as: -amount})
            self.kept_dense[why] += 1
            if tokens == self._longest.tokens:
                self._longest.labels += Counter({label: 1, counted_as: -1})
                self._longest.kept_dense[why] += 1

    def add_cell(self, place: Place, work: int, result: DispatchResult) -> None:
        """A layer's largest call speaks for it, and of equal ones the worst."""
        estimate = result.estimate
        error = estimate.mean if estimate is not None and estimate.usable else None
        density = None if result.density is None else result.density + result.recomputed
        with self._lock:
            if estimate is not None and error is not None:
                self.errors.add(estimate)
            self._recomputed_calls += result.recomputed > 0
            if result.density != 1:
                self.sparse_steps.add(place.step)
                self._densities += [] if density is None else [density]
            held = self._cells.get((place.step, place.layer), (0, None, None))
            if (work, error or 0.0) >= (held[0], held[2] or 0.0):
                self._cells[place.step, place.layer] = (work, density, error)

    def data(
        self, steps: int, sampled: range, finished: bool, bypasses: list[str], warnings: list[str]
    ) -> dict[str, Any]:
        """The report as JSON data, which docs/report.md describes. `bypasses` are the warnings
        that calls went past the session."""
        policy, fallbacks = self._policy, self.fallbacks.most_common()
        calls = sorted(self.calls.items(), key=lambda item: -self._work[item[0]])
        data: dict[str, Any] = {
            "subject": asdict(Subject()),
            "backend": policy.choice.value,
            "quality": policy.quality.value,
            "ceiling": None if policy.sets_sparsity else policy.quality.ceiling,
            "sparsity": policy.sparsity,
            "min_tokens": policy.min_tokens,
            "finished": finished,
            "calls": [{"backend": label, "count": count} for label, count in calls],
            "fallbacks": [
                {"backend": why.backend, "reason": why.reason, "remedy": why.remedy, "count": count}
                for why, count in fallbacks
            ],
            "fell_back": policy.choice is not Choice.AUTO
            and any(why.choice is policy.choice for why, _ in fallbacks),
            "events": list(self.events),
            "kept_dense": _reasons(self.kept_dense),
            "longest_calls": self._longest_calls(),
            "steps": steps,
            "sampled_steps": list(sampled),
            "sparse_steps": sorted(self.sparse_steps),
            "density": fmean(self._densities) if self._densities else None,
            "recomputed_calls": self._recomputed_calls,
            "error": asdict(self.errors) if self.errors.checked_calls else None,
            "cells": [
                {"step": step, "layer": layer, "density": density, "error": error}
                for (step, layer), (_, density, error) in sorted(self._cells.items())
            ],
            # After an error the GPU may no longer answer.
            "time": self._time() if finished and calls else None,
        }
        data["unapplied"] = [*(bypasses or self._never_sparse(data)), *policy.ignored]
        data["warnings"] = [*data["unapplied"], *warnings]
        return data | {"verdict": verdict(data), "summary": summary(data, self.summary())}

    def _longest_calls(self) -> dict[str, Any]:
        longest = self._longest
        label = max(longest.labels, key=longest.labels.__getitem__, default=None)
        return {
            "tokens": longest.tokens,
            "backend": label,
            "on_host": longest.labels.keys() <= self._host_labels,
            "kept_dense": _reasons(longest.kept_dense),
            "fallbacks": [str(why) for why, _ in longest.fallbacks.most_common()],
        }

    def _never_sparse(self, data: dict[str, Any]) -> list[str]:
        """A warning, if a whole run had no use for the density or the pattern that was set."""
        if not (data["sparsity"] and data["finished"] and self.calls) or self.sparse_steps:
            return []
        gave_way = (why.reason for why in self._longest.fallbacks if why.choice is None)
        reason = next(gave_way, None) or why_dense(data) or "it left nothing out"
        return [f"Nothing gained from {data['sparsity']}: {reason}."]

    def _time(self) -> dict[str, Any] | None:
        model = self.model_clock.seconds() - self.measuring_seconds
        attention = self.attention_clock.seconds() - self.measuring_while_timed + self._on_host
        if model <= 0 or attention <= 0:
            return None
        attention = min(attention, model)  # estimates, and several GPUs at once, can overshoot
        host = self._all_on_host if self._all_on_host >= 0 else None
        if not self.ran_a_backend:
            host = attention
        return {
            "model_seconds": model,
            "measuring_seconds": self.measuring_seconds,
            "attention_seconds": attention,
            "attention_share": attention / model,
            "attention_estimated": bool(self._host_labels),
            "baseline": " and ".join(title for title, _ in self._work_by_host.most_common()),
            "host_attention_seconds": host,
            "saved_seconds": host and host - attention,
            "attention_speedup": host and host / attention,
            "step_speedup": host and (model + host - attention) / model,
        }


def _reasons(counts: Counter[str]) -> list[dict[str, Any]]:
    return [{"reason": why, "count": count} for why, count in counts.most_common()]


def summary(data: dict[str, Any], what_ran: str) -> str:
    sentences = [f"Attention Pilot ({data['backend']}, {data['quality']}): {what_ran}"]
    if steps := data["sparse_steps"]:
        density = "" if data["density"] is None else f", at {data['density']:.0%} density"
        sentences.append(f"Sparse in {step_numbers(steps, data['steps'])}{density}.")
    if data["recomputed_calls"]:
        sentences.append(f"Calls with heads recomputed: {data['recomputed_calls']}.")
    if data["kept_dense"]:
        reasons = ", ".join(f"{each['reason']} x{each['count']}" for each in data["kept_dense"])
        sentences.append(f"Kept dense: {reasons}.")
    if data["time"] is not None:
        sentences += _time_sentences(data["time"], may_credit=not data["unapplied"])
    return " ".join(sentences + data["warnings"])


def _time_sentences(time: dict[str, Any], may_credit: bool) -> list[str]:
    share, about = time["attention_share"], "about " if time["attention_estimated"] else ""
    text = f"Attention took {about}{share:.0%} of the model's {time['model_seconds']:.1f} s"
    if share < SMALL_SHARE:
        text += f", so no backend could gain more than another {1 / (1 - share):.2f}x"
    sentences = [f"{text}."]
    if may_credit and (saved := time["saved_seconds"]):
        sentences.append(
            f"Estimated against {time['baseline']}: {abs(saved):.1f} s "
            f"{'saved' if saved > 0 else 'lost'} (attention {time['attention_speedup']:.2f}x, "
            f"step {time['step_speedup']:.2f}x)."
        )
    return sentences
