"""Judge a backend's result on sampled rows, and redo the heads that fail in 16 bits.

Where the Triton kernels can, the GPU does both by itself. Otherwise, and to find the cause of a
repair, the call waits for the comparison; a backend that is at fault then raises a `Fault`.
"""

import contextlib
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backend_loader.backends.bundled import Bundled, Triton
from ..backend_loader.base import Backend
from ..core.choices import Choice, Precision, Quality
from ..core.device import download
from ..core.inputs import AttentionInputs
from ..core.problem import Fault
from ..core.scratch import head_slices
from ..dispatch.context import DispatchContext, Host
from ..dispatch.health import must_propagate
from ..dispatch.priority import supported
from ..kernels import reference
from ..kernels.engines import TritonEngine
from ..kernels.reference import judging
from ..kernels.reference.judging import Limits, Mark
from ..report.records import Event
from . import calibration
from .sample import Sample, exact
from .state import LayerState

NO_LIMITS = Limits(math.inf, math.inf)
#: No head of an exact result is this far from PyTorch's: rounding to bfloat16 gives a fifth of it.
_ROUNDING = Limits(math.inf, 0.02)
#: Nor does quantising, or a planned density, explain this much.
BEYOND_REASON = 0.5
_DRIFTED = "drifted from exact attention on the sampled rows"

#: Waits for a small tensor that is on its way from the GPU, and holds no memory there.
Download = Callable[[], Tensor]


@dataclass(frozen=True)
class Request:
    """How one call is to be computed."""

    context: DispatchContext
    quality: Quality
    state: LayerState
    host: Host | None = None
    checks: bool = True
    #: Whose results the GPU may judge and repair by itself, so that the call need not wait.
    on_device: Container[Choice] = ()
    #: False if nobody will read how far a pattern is from dense attention.
    is_reported: bool = True
    #: True in a step before `sparse_start`, where a plan has a tighter ceiling.
    is_early: bool = False

    @property
    def plan_ceiling(self) -> float:
        return self.quality.early_ceiling if self.is_early else self.quality.ceiling

    @property
    def counts_on_calibration(self) -> bool:
        """An early ceiling is so tight that 8 bits use up what calibration leaves of it."""
        return not (self.is_early or self.state.has_missed_a_plan)


def limits_under(ceiling: float) -> Limits:
    """The ceiling is on the mean over heads. No single one is accepted far above it."""
    return Limits(ceiling, 1.8 * ceiling)


class Guard:
    """For one backend's try at one call. `is_planned` says that its blocks are the budget's."""

    def __init__(
        self, request: Request, backend: Backend, call: AttentionInputs, is_planned: bool = False
    ) -> None:
        self._request, self._backend, self._is_planned = request, backend, is_planned
        self._on_device, precision = backend.choice in request.on_device, backend.precision(call)
        self._dense = replace(call, pattern=None, precision=Precision.FULL)
        may_run = Triton.supports(backend.device) and not call.window
        triton = next(supported(call, (Triton,)), None) if may_run else None
        is_healthy = triton and not request.context.health.why_disabled(triton, self._dense)
        self._triton = triton if is_healthy and isinstance(triton, Bundled) else None
        is_same = precision is Precision.BF16 or (precision is Precision.FULL and backend is triton)
        #: Whether the Triton kernel in 16 bits can put right what this backend gets wrong.
        self._can_repair = is_planned or not is_same
        #: On the backend's arithmetic: against exact attention over the same blocks.
        self.limits = limits_under(request.quality.ceiling)
        if Precision.FULL in (precision, call.precision):
            self.limits = _ROUNDING
        elif call.pattern is not None:  # whose own error the user has accepted, and no ceiling
            self.limits = limits_under(0.1 if precision < Precision.INT8 else 0.05)

    def calibrate(self, call: AttentionInputs, out: Tensor, rows: Tensor | range) -> Tensor:
        """By the same kernels whether the call waits or not, since this decides the result."""
        if self._triton is not None:
            with self._on_triton() as engine:
                return calibration.calibrate(call, out, rows, engine)
        return calibration.calibrate(call, out, rows)

    def judge(
        self, call: AttentionInputs, out: Tensor, limits: Limits, sample: Sample | None = None
    ) -> Tensor:
        """The figures of `judging.judge`."""
        sample = sample or Sample.even(call, self._request.state.seed)
        # PyTorch is the better witness, but it must spell blocks out as a mask, and is waited for.
        if self._triton is not None and (self._on_device or call.pattern is not None):
            with self._on_triton() as engine:
                from ..kernels.ops import judging as fused

                return sample.judge(sample.compare(call, out, engine), limits, fused)
        return sample.judge(sample.compare(call, out).cpu(), limits)

    def repair(self, call: AttentionInputs, out: Tensor, figures: Tensor) -> Download:
        """Overwrite the heads that `figures` marks with the call's own in 16 bits."""
        on_triton = self._can_repair and self._triton is not None
        if not (on_triton and self._on_device):
            figures = figures.cpu()
            if not figures[:, 2].any():
                return download(figures)
            self._blame(call, figures)
        if on_triton and self._triton is not None:
            with self._on_triton() as engine:
                engine.recompute(call, figures[:, 2].to(out.device), out)
                return download(figures)
        is_marked = figures[:, 2, :, None, None] != 0
        for heads in head_slices(call, call.gqa_ratio):
            if (marked := is_marked[:, heads]).any():
                redone = exact(call.part(heads))[..., : out.shape[3]].to(out.dtype)
                out[:, heads] = redone.where(marked.to(out.device), out[:, heads])
        return download(figures)

    def hold_to_the_pattern(self, call: AttentionInputs, figures: Tensor) -> None:
        """For a backend that picks blocks of its own, and so can only be compared with the dense
        call, in `figures`. Its worst head may not be much further off than the pattern's is."""
        found = figures.cpu()
        if found[:, 2].any():
            return self._blame(call, found)
        errors = found[:, 1].amax(0)
        part = call.part(_group_of(call, int(errors.argmax())))
        rows = Sample.even(call, self._request.state.seed).rows
        works = (part.arranged(), replace(part, pattern=None).arranged())
        own = reference.head_errors(*(judging.attend_rows(x, rows, exact) for x in works))
        if errors.max() > 1.5 * own.max().item() + 0.1:
            raise Fault(_DRIFTED)

    @contextlib.contextmanager
    def _on_triton(self) -> Iterator[TritonEngine]:
        """If this fails, PyTorch takes over."""
        triton, context = self._triton, self._request.context
        assert triton is not None and isinstance(triton.engine, TritonEngine)
        try:
            yield triton.engine
        except Exception as error:
            if must_propagate(error, triton.title, self._dense.q.device):
                raise
            self._triton = None
            why = context.health.record_failure(triton, self._dense, error, context.report)
            context.report.note(Event.NO_REPAIR, why)

    def _blame(self, call: AttentionInputs, figures: Tensor) -> None:
        """Raise if the marked heads are the backend's fault, and not that of the inputs."""
        errors, marks, state = figures[:, 1], figures[:, 2], self._request.state
        if marks.max() >= Mark.NOT_FINITE and _has_bad_inputs(call):
            marks.masked_fill_(marks == Mark.NOT_FINITE, Mark.EXACT_NOT_FINITE)
        elif (marks == Mark.NOT_FINITE).any():
            raise Fault("returned NaN or infinity")
        elif (errors.median() if self._is_planned else errors.mean(1).max()) > BEYOND_REASON:
            raise Fault(_DRIFTED)
        elif (marks == Mark.TOO_FAR).any() and not (self._is_planned or state.has_hard_heads):
            if self._fails_on_noise(call.part(_group_of(call, int(errors.amax(0).argmax())))):
                raise Fault(_DRIFTED)
            state.has_hard_heads = True

    def _fails_on_noise(self, call: AttentionInputs) -> bool:
        """Tell a faulty kernel from tensors that are hard to quantise: noise never is."""
        generator = torch.Generator(call.q.device).manual_seed(0)
        q, k, v = (
            x.new_empty(x.shape).normal_(generator=generator) for x in (call.q, call.k, call.v)
        )
        noise = replace(call, q=q, k=k, v=v, scale=call.head_dim**-0.5)
        figures = self.judge(noise, self._backend.run(noise), NO_LIMITS).cpu()
        tolerance = self._backend.probe_tolerance or _ROUNDING.head
        if call.pattern is not None:  # its summaries weigh more than any key of the probe's
            tolerance *= 2
        return bool(figures[:, 2].any() or figures[:, 1].mean() > tolerance)


def _group_of(call: AttentionInputs, head: int) -> slice:
    """The query heads that share this one's keys."""
    first = head - head % call.gqa_ratio
    return slice(first, first + call.gqa_ratio)


def _has_bad_inputs(call: AttentionInputs) -> bool:
    if call.mask is not None and call.mask.is_floating_point() and not call.mask.max() < torch.inf:
        return True
    return not all(x.amax().isfinite() & x.amin().isfinite() for x in (call.q, call.k, call.v))
