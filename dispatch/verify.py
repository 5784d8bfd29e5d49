"""Run one backend on one call, and compare sampled rows of its result with exact attention.

Where the bundled kernels can, the GPU judges the sample itself and recomputes the heads that fail,
dense and in 16 bits. Otherwise the call waits for the comparison, and a failure raises a `Fault`.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..backend_loader.backends.bundled import Bundled, Triton
from ..backend_loader.backends.pytorch import Chunked, Fused
from ..backend_loader.base import Backend
from ..core.choices import Choice, Quality
from ..core.device import download
from ..core.inputs import AttentionInputs
from ..kernels.engines import TritonEngine
from ..patterns.planner import Planner
from ..patterns.ranked import Ranked
from .context import DispatchContext, DispatchResult, Verdict, Verify
from .estimator import MARGINS, ErrorEstimate, ErrorEstimator
from .health import Fault, must_propagate
from .priority import supported
from .report import Report

#: No head of an exact result is this far from PyTorch's: rounding to bfloat16 gives a fifth of it.
_BEYOND_ROUNDING = 0.02
#: Nor does quantising, or a planned density, explain this much.
_BEYOND_REASON = 0.5
#: A pattern's error is put down to the pattern up to here, without a second opinion.
_USUAL_FOR_A_PATTERN = 0.3
_BAD_INPUTS = "NaN or infinity arrived in q, k or v. Its cause is before attention."
HIGHER_PRECISION = "Heads that missed the ceiling were recomputed in higher precision."


def run_verified(
    backend: Backend, call: AttentionInputs, context: DispatchContext
) -> DispatchResult:
    """An estimate is unusable only if the inputs are."""
    planner = planner_of(call)
    density = 1.0 if call.pattern is None else call.pattern.density
    out, label = context.health.run(backend, call, context.report), backend.label(call)
    if not _is_verified(backend, call, context.verify):
        return DispatchResult(out, label, [], density=density)
    estimator = ErrorEstimator(call, context.seed, planner)
    read_densities = planner and download(planner.densities)

    def reached() -> float | None:
        return float(read_densities().numpy().mean()) if read_densities else density

    if context.on_device and (repairer := _repairer(backend, call, context)):
        try:
            out, verdict = _repair(repairer, backend, call, out, estimator, context, reached)
            return DispatchResult(
                out, label, [], None, None if planner else density, None, (verdict,)
            )
        except Exception as error:
            if must_propagate(error, repairer.title, call.q.device):
                raise
            why = context.health.record_failure(repairer, _dense_exact(call), error, context.report)
            context.report.note(f"Calls wait for their checks, since none can be repaired ({why}).")

    estimate = estimator.read(out)
    if not estimate.usable and _has_bad_inputs(call):
        context.report.note(_BAD_INPUTS)
    elif not estimate.finite:
        raise Fault("returned NaN or infinity")
    elif estimate.usable and _has_drifted(backend, call, estimate, context):
        raise Fault("drifted from exact attention on the sampled rows")
    return DispatchResult(out, label, [], estimate, reached())


def planner_of(call: AttentionInputs) -> Planner | None:
    """A call has one if its pattern is the error budget's, so that the ceiling applies."""
    return call.pattern.planner if isinstance(call.pattern, Ranked) else None


def _is_verified(backend: Backend, call: AttentionInputs, verify: Verify) -> bool:
    if verify is Verify.OPTIONAL_PACKAGES:
        return backend.choice not in (Choice.TRITON, Choice.PYTORCH)
    is_the_reference = type(backend) in (Fused, Chunked) and call.pattern is None
    return verify is Verify.ALL and not is_the_reference


def _dense_exact(call: AttentionInputs) -> AttentionInputs:
    return replace(call, pattern=None, quality=Quality.EXACT)


def _repairer(backend: Backend, call: AttentionInputs, context: DispatchContext) -> Bundled | None:
    """The Triton kernel's backend, if that can put right whatever this one may get wrong."""
    if call.pattern is not None and not planner_of(call):
        # The GPU cannot tell a pattern's own error from drift, and repairs only NaN and infinity.
        has_passed = (type(backend), type(call.pattern)) in context.health.explained_error
        if not (has_passed and isinstance(backend, Bundled)):
            return None
    triton = next(supported(call, (Triton,)), None)
    if not isinstance(triton, Bundled):
        return None
    if triton is backend and not triton.engine.uses_int8(call) and call.pattern is None:
        return None  # it would repair itself
    return None if context.health.why_disabled(triton, _dense_exact(call)) else triton


def _repair(
    repairer: Bundled,
    backend: Backend,
    call: AttentionInputs,
    out: Tensor,
    estimator: ErrorEstimator,
    context: DispatchContext,
    density: Callable[[], float | None],
) -> tuple[Tensor, Callable[[], Verdict]]:
    """Nothing here waits, and the verdict holds no GPU memory meanwhile."""
    from ..kernels.ops.judging import EXACT_NOT_FINITE, NOT_FINITE, judge

    is_planned = planner_of(call) is not None
    limits, suspect_from = (call.quality.ceiling, call.quality.head_ceiling), _BEYOND_REASON
    if call.pattern is not None and not is_planned:
        limits = (math.inf, math.inf)
        suspect_from = context.health.explained_error[type(backend), type(call.pattern)]
    elif call.quality is Quality.EXACT:
        limits = (math.inf, _BEYOND_ROUNDING)
    assert isinstance(repairer.engine, TritonEngine)
    squares = estimator.measure(out, repairer.engine)
    figures = judge(squares, estimator.visual, estimator.unseen, *limits, MARGINS)
    out = repairer.engine.recompute(call, figures[:, 2], out)
    read_figures, title, report = download(figures), backend.title, context.report

    def verdict() -> Verdict:
        *errors, marks = read_figures().double().numpy().swapaxes(0, 1)
        finite, exact_is_finite = NOT_FINITE.value not in marks, EXACT_NOT_FINITE.value not in marks
        found = ErrorEstimate(
            np.concatenate(errors), np.zeros(2 * len(marks)), finite, exact_is_finite
        )
        is_a_miss = bool(marks.any()) and not is_planned  # a plan expects some
        _tell(report, title, found, is_a_miss)
        is_suspect = is_a_miss or not found.usable or found.worst > suspect_from
        left = replace(found, errors=found.errors * np.tile(marks == 0, (2, 1)), finite=True)
        return Verdict(left, density(), float((marks != 0).mean()), is_suspect)

    return out, verdict


def _tell(report: Report, title: str, estimate: ErrorEstimate, is_a_miss: bool) -> None:
    if not estimate.exact_is_finite:
        report.note(_BAD_INPUTS)
    elif not estimate.finite:
        report.note(f"Heads of {title}'s result held NaN or infinity, and were recomputed.")
    elif is_a_miss:
        report.note(HIGHER_PRECISION)


def _has_bad_inputs(call: AttentionInputs) -> bool:
    if call.mask is not None and call.mask.is_floating_point() and not call.mask.max() < torch.inf:
        return True
    return not all(x.amax().isfinite() & x.amin().isfinite() for x in (call.q, call.k, call.v))


def _has_drifted(
    backend: Backend, call: AttentionInputs, estimate: ErrorEstimate, context: DispatchContext
) -> bool:
    if planner_of(call):  # no plan is this far off, and the budget redoes a smaller miss
        return float(np.median(estimate.errors)) > _BEYOND_REASON
    worst = estimate.worst
    first = int(estimate.errors.max(0).argmax()) // call.gqa_ratio * call.gqa_ratio
    suspect = call.part(slice(first, first + call.gqa_ratio))
    if call.pattern is not None:
        return type(backend) is not Chunked and not _pattern_explains(
            backend, suspect, worst, context
        )
    if call.quality is Quality.EXACT:
        return worst > _BEYOND_ROUNDING
    if estimate.mean > _BEYOND_REASON:
        return True
    return worst > 2 * call.quality.ceiling and _fails_on_noise(backend, suspect, context.seed)


def _pattern_explains(
    backend: Backend, call: AttentionInputs, error: float, context: DispatchContext
) -> bool:
    """Whether the pattern's PyTorch reference is about as far from dense. The call waits for
    it, so it is asked only when the error is well above any that it has explained."""
    explained, key = context.health.explained_error, (type(backend), type(call.pattern))
    known = explained.get(key, _USUAL_FOR_A_PATTERN)
    if error > known:
        own = ErrorEstimator(call, context.seed).read_reference()
        if error > 1.5 * own.worst + 0.1:
            return False
        known = 1.5 * error
    explained[key] = known
    return True


def _fails_on_noise(backend: Backend, call: AttentionInputs, seed: int) -> bool:
    """Tell a faulty kernel from tensors that are hard to quantise: noise never is."""
    generator = torch.Generator(call.q.device).manual_seed(0)
    q, k, v = (x.new_empty(x.shape).normal_(generator=generator) for x in (call.q, call.k, call.v))
    noise = replace(call, q=q, k=k, v=v, scale=call.head_dim**-0.5)
    error = ErrorEstimator(noise, seed).read(backend.run(noise)).mean
    return not error <= (backend.probe_tolerance or _BEYOND_ROUNDING)
