"""A call's output, and what its check found once the GPU has got that far."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..kernels.reference.judging import Mark
from ..report.records import Blocks, Dense, ErrorEstimate, Event, Outcome
from .guard import BEYOND_REASON, Download, Request


@dataclass(frozen=True)
class Result:
    #: None if nothing has computed the call, which is then left to what comes next.
    out: Tensor | None
    #: As far as it is known without waiting.
    outcome: Outcome
    #: The judge's figures for each group of heads, by which they were repaired.
    checks: tuple[Download, ...] = ()
    #: Under a pattern, the same against dense attention, which shows the pattern's own error.
    pattern_errors: tuple[Download, ...] = ()
    #: Under a plan: from the share of heads that was redone, to its density and whether it paid.
    price: Callable[[float], tuple[float, bool]] | None = None

    def settle(self, request: Request) -> Outcome:
        """Wait for the figures, tell the report and the layer's state, and complete the outcome."""
        outcome, state, report = self.outcome, request.state, request.context.report
        if not (self.checks or self.pattern_errors):
            return outcome
        figures = _joined(self.checks or self.pattern_errors)
        marks = figures[:, 2]
        recomputed = float((marks != 0).mean()) if self.checks else 0.0
        state.is_suspect = figures[:, 1].mean() > BEYOND_REASON and bool(self.checks)
        if Mark.EXACT_NOT_FINITE in marks or (marks.any() and not self.checks):
            report.note(Event.BAD_INPUTS)
        elif Mark.NOT_FINITE in marks:
            report.note(Event.NOT_FINITE, outcome.kernel)
            state.is_suspect = True
        elif recomputed and self.price is None:  # a plan expects some misses
            report.note(Event.HIGHER_PRECISION)
            state.record_misses(recomputed, outcome.precision)
        if self.price is not None:
            density, paid = self.price(recomputed)
            if recomputed and request.counts_on_calibration:
                # The next plan leaves more room, so this one's misses say nothing against it.
                state.has_missed_a_plan, paid = True, self.price(0.0)[1]
            state.record_plan(request.is_early, paid)
            outcome = replace(outcome, density=density)
            if density == 1:
                outcome = replace(outcome, blocks=Blocks.ALL, why_dense=Dense.WOULD_NOT_PAY)
        if self.pattern_errors:
            figures = _joined(self.pattern_errors)
        errors = figures[:, :2] * (figures[:, 2:] == 0)  # a head that was redone has none
        error = ErrorEstimate(float(errors.mean(2).max()), float(errors.max()))
        is_known = Mark.EXACT_NOT_FINITE not in figures[:, 2]
        return replace(outcome, error=error if is_known else None, recomputed=recomputed)


def _joined(parts: tuple[Download, ...]) -> np.ndarray:
    """The GPU may be idle meanwhile, and NumPy's small operations are the quickest."""
    return np.concatenate([read().numpy() for read in parts], 2, dtype=np.float64)
