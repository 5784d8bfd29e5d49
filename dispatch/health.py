"""Run a backend in the memory that there is, and remember its faults for a run."""

import logging
import re
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..backend_loader.base import Backend, of_right_shape
from ..core.blocks import cdiv
from ..core.choices import Choice, Precision
from ..core.inputs import AttentionInputs
from ..core.problem import Fault, one_line
from ..core.scratch import FreeMemory, head_slices
from ..report.records import Event, Fallback
from ..report.report import Report

_FATAL = re.compile(
    "illegal (memory access|instruction)|device-side assert|launch failure|misaligned address"
)
#: The share of the free memory that a call plans with. Some of it is in pieces too small to use.
_USABLE = 0.9
_log = logging.getLogger("attention_pilot")

Computed = TypeVar("Computed")
#: Has a backend compute a call, at most this many query heads at a time.
Compute = Callable[[Backend, AttentionInputs, int], Computed]


def unchecked(backend: Backend, call: AttentionInputs, step: int) -> Tensor:
    if step == call.heads:
        return of_right_shape(backend.run(call), call)
    out = call.empty_output()
    for heads in head_slices(call, step):
        backend.run_into(call.part(heads), out[:, heads])
    return out


class BackendHealth:
    def __init__(
        self, free_memory: FreeMemory | None = None, disabled: dict[object, Fallback] | None = None
    ) -> None:
        self._free_memory = free_memory
        self._disabled = {} if disabled is None else disabled
        self._heads_at_once: dict[object, int] = {}

    def why_disabled(self, backend: Backend, call: AttentionInputs) -> Fallback | None:
        return self._disabled.get(_kind_of(backend, call)) if self._disabled else None

    def record_failure(
        self, backend: Backend, call: AttentionInputs, error: Exception, report: Report
    ) -> Fallback:
        """Disable it for such calls, unless it only lacked memory: the next may well fit."""
        _log.debug("%s failed", backend.title, exc_info=error)
        why = fallback_for(backend.title, backend.choice, error)
        if not why.is_out_of_memory:
            self._disabled[_kind_of(backend, call)] = why
            report.note(Event.DISABLED, why.backend)
        return why

    def run(
        self, compute: Compute[Computed], backend: Backend, call: AttentionInputs, report: Report
    ) -> Computed:
        """Take as many heads at once as fit, and as many in each later call of that size.

        They are halved again if memory runs out all the same. But under ComfyUI's compiler, one
        failed allocation ends the run.
        """
        size = (type(backend), type(call.pattern), call.q.shape, call.seqlen_k, call.q.device)
        step = self._heads_at_once.get(size) or self._heads_that_fit(backend, call)
        while True:
            self._heads_at_once[size] = step
            try:
                computed = compute(backend, call, step)
            except Exception as error:
                if not is_out_of_memory(error) or step == call.gqa_ratio or call.needs_grad:
                    self._heads_at_once.pop(size, None)
                    raise
                step = _halved(step, call)
            else:
                if step < call.heads:
                    report.note(Event.SHORT_OF_MEMORY, backend.title, step)
                return computed

    def _heads_that_fit(self, backend: Backend, call: AttentionInputs) -> int:
        step, scratch = call.heads, backend.scratch_bytes(call)
        if self._free_memory is None or not scratch or call.needs_grad or call.is_captured:
            return step
        beside_output = _USABLE * self._free_memory(call.q.device) - call.q.nbytes
        while scratch > beside_output and step > call.gqa_ratio:
            part = call.part(slice(0, step := _halved(step, call)))
            scratch = backend.scratch_bytes(part) + part.q.nbytes
        return step


def _halved(heads: int, call: AttentionInputs) -> int:
    return cdiv(heads // call.gqa_ratio, 2) * call.gqa_ratio


def fallback_for(title: str, choice: Choice, error: Exception) -> Fallback:
    if is_out_of_memory(error):
        return Fallback(title, "ran out of memory", "", choice, is_out_of_memory=True)
    reason = str(error) if isinstance(error, Fault) else f"raised {one_line(error)}"
    return Fallback(title, reason, "", choice)


def is_out_of_memory(error: Exception) -> bool:
    is_one = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_one or re.search("out of memory|STATUS_ALLOC_FAILED", str(error)) is not None


def must_propagate(error: Exception, title: str, device: torch.device) -> bool:
    """Whether this is control flow, or a fault after which no kernel can run."""
    # A cancel is an Exception in older ComfyUIs, and checkpointing ends a recomputation with one.
    kind = type(error)
    if kind.__name__ == "InterruptProcessingException" or kind.__module__.startswith(
        "torch.utils.checkpoint"
    ):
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


def _kind_of(backend: Backend, call: AttentionInputs) -> object:
    """A backend that fails is disabled for the calls that share this."""
    tensors = (call.q.device, call.q.dtype, call.head_dim)
    masks = (call.mask is None, call.causal, call.window is None, type(call.pattern))
    return type(backend), tensors, masks, call.precision is Precision.FULL
