"""Hold a sparse call to the ceiling without waiting for the GPU.

The device itself reads the sample, marks the heads that must be redone, and redoes those exactly
and in place. When none is marked, that last kernel ends at once.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ..backend_loader.backends.bundled import Bundled, Triton
from ..core.choices import Quality
from ..core.device import download
from ..core.inputs import AttentionInputs
from ..kernels.engines import TritonEngine
from . import guard
from .allocation import HEAD_LIMIT
from .budget import FAR_OFF, MARGIN, MARGIN_AS_PLANNED
from .deferred import Check, Deferred
from .estimator import ErrorEstimate, ErrorEstimator, Look
from .loop import DispatchResult, supported
from .memory import Memory
from .report import Report


def mended(
    call: AttentionInputs,
    densities: list[float],
    serve: Callable[[AttentionInputs], DispatchResult],
    memory: Memory,
    report: Report,
) -> tuple[DispatchResult, Deferred] | None:
    """`call` has its pattern, and `serve` checks nothing. None if the call must wait after all."""
    exact, ceiling = replace(call, pattern=None, quality=Quality.EXACT), call.quality.ceiling
    mender = next(iter(supported(call, (Triton,))), None)
    engine = mender.engine if isinstance(mender, Bundled) else None
    if not isinstance(engine, TritonEngine) or guard.key_of(Triton, exact) in report.set_aside:
        return None
    from ..kernels.ops.judging import heads_to_recompute

    estimator, result = ErrorEstimator(call, memory.calls, Look.CLOSE), serve(call)
    if result.out is None or result.backend is None:
        return None
    norms, margins = estimator.norms(result.out), (MARGIN_AS_PLANNED, MARGIN)
    try:
        marks = heads_to_recompute(norms, estimator.unseen, ceiling, HEAD_LIMIT * ceiling, margins)
        out = engine.recompute(exact, marks, result.out)
    except Exception as error:
        if guard.must_pass(error, Triton.title, call.q.device):
            raise
        why = guard.blame(Triton, exact, report, error)
        report.note(f"A call was computed again, since its heads could not be mended ({why}).")
        return None
    read, read_marks = estimator.compare(out, norms), download(marks)

    def settle() -> ErrorEstimate:
        return _learn(read(), read_marks().tolist(), densities, ceiling, memory)

    kind = type(result.backend)
    check = Check(kind.title, guard.key_of(kind, call), memory, guard.BEYOND_REASON, math.inf)
    return replace(result, out=out), Deferred(check, settle)


def _learn(
    estimate: ErrorEstimate,
    redone: list[int],
    densities: list[float],
    ceiling: float,
    memory: Memory,
) -> ErrorEstimate:
    """Tell the memory what the sparse pass showed, and return the reading of what was returned."""
    if not estimate.usable or estimate.mean > guard.BEYOND_REASON:  # the guard must see this one
        return estimate
    if not (estimate.mean > FAR_OFF * ceiling and memory.orders.give_up()):
        for head, density in enumerate(densities):
            memory.learn(head, density, estimate)
    errors = [0.0 if gone else error for error, gone in zip(estimate.errors, redone, strict=True)]
    return replace(estimate, errors=errors)
