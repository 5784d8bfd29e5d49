"""Run one backend on one call, and judge what comes back."""

import logging
import math
import re
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ..backend_loader.backends.pytorch import Chunked, Fused
from ..backend_loader.base import Backend
from ..core.blocks import cdiv
from ..core.choices import Choice, Quality
from ..core.inputs import AttentionInputs
from ..core.problem import one_line
from ..core.scratch import head_slices
from ..kernels import reference
from .allocation import HEAD_LIMIT
from .context import DispatchContext, Watch
from .deferred import Check, Deferred, Glance
from .estimator import ErrorEstimate, ErrorEstimator, Look, checksum
from .memory import Memory
from .report import Fallback, Report

#: No head of an exact result is this far from PyTorch's: rounding to bfloat16 gives a fifth of it.
_BEYOND_ROUNDING = 0.02
#: Nor does quantising, or a density that held in the last step, explain this much.
BEYOND_REASON = 0.5
#: A pattern's error is put down to the pattern up to here, without a second opinion.
_USUAL_FOR_A_PATTERN = 0.3
NOT_FINITE = "returned NaN or infinity"
BAD_INPUTS = "NaN or infinity arrived in q, k or v. Its cause is before attention."
_FATAL = re.compile(
    "illegal (memory access|instruction)|device-side assert|launch failure|misaligned address"
)
_log = logging.getLogger("attention_pilot")


class Fault(Exception):
    """The backend returned something wrong. The text is a phrase: "returned NaN or infinity"."""


def run(
    backend: Backend,
    call: AttentionInputs,
    context: DispatchContext,
    memory: Memory,
    budgeted: bool,
) -> tuple[Tensor, ErrorEstimate | None]:
    """The result, and its reading if one was taken. A reading is unusable only if the inputs are.

    `budgeted` says that the pattern is the error budget's, which answers any error with density.
    """
    report, turn = context.report, memory.calls
    if not _is_watched(backend, call, context.watch):
        return run_unchecked(backend, call, report), None
    if not budgeted and context.later is not None:
        check = _check(backend, call, report, memory)
        if memory.was_at_ease(check.key):
            estimator, out = (
                ErrorEstimator(call, turn, Look.BRIEF),
                run_unchecked(backend, call, report),
            )
            context.later.append(Deferred(check, estimator.compare(out)))
            return out, None
    estimator = ErrorEstimator(call, turn, Look.CLOSE if budgeted else Look.USUAL)
    out = run_unchecked(backend, call, report)
    estimate = estimator.read(out)
    if not estimate.usable and _has_bad_inputs(call):
        report.note(BAD_INPUTS)
    elif not estimate.finite:
        raise Fault(NOT_FINITE)
    elif not budgeted and _has_drifted(backend, call, estimate, report, turn):
        raise Fault("drifted from exact attention on the sampled rows")
    if not budgeted:
        _check(backend, call, report, memory).passes(estimate)
    return out, estimate


def run_with_a_glance(
    backend: Backend, call: AttentionInputs, report: Report, glance: Glance
) -> Tensor | None:
    """The result of a short dense call. None if its layer needs more than a glance."""
    if not _is_watched(backend, call, Watch.ALL):
        return run_unchecked(backend, call, report)
    memory = glance.memory
    memory.begin(call)
    check = _check(backend, call, report, memory)
    if not memory.was_at_ease(check.key, if_unknown=glance.trusts_a_new_layer):
        return None
    estimator, out = (
        ErrorEstimator(call, memory.calls, Look.BRIEF),
        run_unchecked(backend, call, report),
    )
    glance.later.append(Deferred(check, estimator.glance(out)))
    return out


def run_unchecked(backend: Backend, call: AttentionInputs, report: Report) -> Tensor:
    out = in_head_groups(backend, call, report)
    if out.shape != call.q.shape or out.dtype != call.q.dtype:
        raise Fault(f"returned {out.dtype} of shape {list(out.shape)}")
    return out


def key_of(kind: type[Backend], call: AttentionInputs) -> tuple[object, ...]:
    """A backend that fails is set aside for the calls that share this."""
    tensors = (call.q.device, call.q.dtype, call.head_dim)
    exact = call.quality is Quality.EXACT
    return kind, tensors, call.mask is None, call.causal, type(call.pattern), exact


def blame(kind: type[Backend], call: AttentionInputs, report: Report, error: Exception) -> Fallback:
    """Set aside a backend that raised, unless it only lacked memory: the next call may well fit."""
    _log.debug("%s failed", kind.title, exc_info=error)
    why = fallback_for(kind.title, error)
    if not is_out_of_memory(error):
        report.put_aside(key_of(kind, call), why)
    return why


def fallback_for(title: str, error: Exception) -> Fallback:
    if is_out_of_memory(error):
        return Fallback(title, "ran out of memory")
    return Fallback(title, str(error) if isinstance(error, Fault) else f"raised {one_line(error)}")


def demand_finite(call: AttentionInputs, out: Tensor) -> None:
    """For a result that no sample can judge. This waits for the GPU."""
    if not checksum(out).isfinite() and not _has_bad_inputs(call):
        raise Fault(NOT_FINITE)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)


def must_pass(error: Exception, title: str, device: torch.device) -> bool:
    """Whether this is a user's cancel, or a fault after which no kernel can run."""
    if type(error).__name__ == "InterruptProcessingException":  # an Exception in older ComfyUIs
        return True
    fatal = _FATAL.search(str(error)) is not None
    if device.type == "cuda" and not fatal and not torch.cuda.is_current_stream_capturing():
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            fatal = True
    if fatal:
        _log.error("Attention Pilot: the GPU failed during or before a call to %s.", title)
    return fatal


def _is_watched(backend: Backend, call: AttentionInputs, watch: Watch) -> bool:
    if watch is Watch.OPTIONAL_PACKAGES:
        return backend.choice not in (Choice.TRITON, Choice.PYTORCH)
    is_the_yardstick = type(backend) in (Fused, Chunked) and call.pattern is None
    return watch is Watch.ALL and not is_the_yardstick


def _check(backend: Backend, call: AttentionInputs, report: Report, memory: Memory) -> Check:
    """The errors that neither this guard nor the budget would act on."""
    if call.pattern is not None:
        limits = (math.inf, _excused(backend, call, report))
    elif call.quality is Quality.EXACT:
        limits = (math.inf, _BEYOND_ROUNDING)
    else:
        limits = (call.quality.ceiling, HEAD_LIMIT * call.quality.ceiling)
    return Check(backend.title, key_of(type(backend), call), memory, *limits)


def in_head_groups(backend: Backend, call: AttentionInputs, report: Report) -> Tensor:
    """Halve the heads that are computed at once until they fit, and start there next time."""
    step = heads = call.heads
    if report.heads_at_once:
        step = report.heads_at_once.get(_size_of(backend, call), heads)
    while True:
        try:
            if step == heads:
                return backend.run(call)
            out = call.empty_output()
            for some in head_slices(call, step):
                out[:, some] = backend.run(call.part(some))
        except Exception as error:
            if not is_out_of_memory(error) or step == call.gqa_ratio:
                raise
        else:
            report.heads_at_once[_size_of(backend, call)] = step
            report.note(f"{backend.title} ran out of memory, and took {step} heads at a time.")
            return out
        step = cdiv(step // call.gqa_ratio, 2) * call.gqa_ratio


def _size_of(backend: Backend, call: AttentionInputs) -> Hashable:
    return type(backend), call.q.shape, call.seqlen_k, call.q.device


def _has_bad_inputs(call: AttentionInputs) -> bool:
    if call.mask is not None and call.mask.is_floating_point() and not call.mask.max() < torch.inf:
        return True
    return not all(x.amax().isfinite() & x.amin().isfinite() for x in (call.q, call.k, call.v))


def _has_drifted(
    backend: Backend, call: AttentionInputs, estimate: ErrorEstimate, report: Report, turn: int
) -> bool:
    if call.pattern is not None:
        return not _pattern_explains(backend, call, estimate, report, turn)
    worst = max(estimate.errors)
    if call.quality is Quality.EXACT:
        return worst > _BEYOND_ROUNDING
    if estimate.mean > BEYOND_REASON:
        return True
    return worst > 2 * call.quality.ceiling and _fails_on_noise(
        backend, _worst_group(call, estimate), turn
    )


def _worst_group(call: AttentionInputs, estimate: ErrorEstimate) -> AttentionInputs:
    first = estimate.errors.index(max(estimate.errors)) // call.gqa_ratio * call.gqa_ratio
    return call.part(slice(first, first + call.gqa_ratio))


def _pattern_explains(
    backend: Backend, call: AttentionInputs, estimate: ErrorEstimate, report: Report, turn: int
) -> bool:
    """Whether the plain version of the pattern is about as far from dense. It is slow, so it is
    asked only when the error is well above any that it has explained."""
    if (error := max(estimate.errors)) <= _excused(backend, call, report):
        return True
    suspect = _worst_group(call, estimate)
    if (
        error
        > 1.5 * max(ErrorEstimator(suspect, turn).read(reference.attend(suspect)).errors) + 0.1
    ):
        return False
    report.excused[type(backend), type(call.pattern)] = 1.5 * error
    return True


def _excused(backend: Backend, call: AttentionInputs, report: Report) -> float:
    if type(backend) is Chunked:
        return math.inf
    return report.excused.get((type(backend), type(call.pattern)), _USUAL_FOR_A_PATTERN)


def _fails_on_noise(backend: Backend, call: AttentionInputs, turn: int) -> bool:
    """Tell a faulty kernel from tensors that are hard to quantise: noise never is."""
    generator = torch.Generator(call.q.device).manual_seed(0)
    q, k, v = (x.new_empty(x.shape).normal_(generator=generator) for x in (call.q, call.k, call.v))
    noise = replace(call, q=q, k=k, v=v, scale=call.head_dim**-0.5)
    error = ErrorEstimator(noise, turn).read(backend.run(noise)).mean
    return not error <= (backend.probe_tolerance or _BEYOND_ROUNDING)
