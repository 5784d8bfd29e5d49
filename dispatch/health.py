"""Tell a backend's faults from other exceptions, and remember them for a run."""

import logging
import re

import torch
from torch import Tensor

from ..backend_loader.base import Backend
from ..core.blocks import cdiv
from ..core.choices import Choice, Quality
from ..core.inputs import AttentionInputs
from ..core.problem import one_line
from ..core.scratch import FreeMemory, head_slices
from .report import Fallback, Report

_FATAL = re.compile(
    "illegal (memory access|instruction)|device-side assert|launch failure|misaligned address"
)
#: The share of the free memory that a call plans with. Some of it is in pieces too small to use.
_USABLE = 0.9
_log = logging.getLogger("attention_pilot")


class Fault(Exception):
    """The backend returned something wrong. The text is a phrase: "returned NaN or infinity"."""


class BackendHealth:
    def __init__(self, free_memory: FreeMemory | None = None) -> None:
        self._free_memory = free_memory
        self._disabled: dict[object, Fallback] = {}
        self._heads_at_once: dict[object, int] = {}
        #: By backend and type of pattern: the error that such a pattern has been shown to explain.
        self.explained_error: dict[object, float] = {}

    def why_disabled(self, backend: Backend, call: AttentionInputs) -> Fallback | None:
        return self._disabled.get(_kind_of(backend, call)) if self._disabled else None

    def record_failure(
        self, backend: Backend, call: AttentionInputs, error: Exception, report: Report
    ) -> Fallback:
        """Disable it for such calls, unless it only lacked memory: the next may well fit."""
        _log.debug("%s failed", backend.title, exc_info=error)
        why = fallback_for(backend.title, backend.choice, error)
        if not is_out_of_memory(error):
            kind = _kind_of(backend, call)
            self._disabled[kind] = report.set_aside[kind] = why
            report.note(f"{why.backend} was disabled, and its call was redone.")
        return why

    def run(self, backend: Backend, call: AttentionInputs, report: Report) -> Tensor:
        """Take as many heads at once as fit, and as many in each later call of that size.

        They are halved again if memory runs out all the same. But under ComfyUI's compiler, one
        failed allocation ends the run.
        """
        size = (type(backend), type(call.pattern), call.q.shape, call.seqlen_k, call.q.device)
        if (step := self._heads_at_once.get(size)) is None:
            step = self._heads_at_once[size] = self._heads_that_fit(backend, call)
        out = None
        while True:
            try:
                if step == call.heads:
                    return _of_right_shape(backend.run(call), call)
                out = call.empty_output() if out is None else out
                for heads in head_slices(call, step):
                    part = call.part(heads)
                    out[:, heads] = _of_right_shape(backend.run(part), part)
            except Exception as error:
                if not is_out_of_memory(error) or step == call.gqa_ratio or call.needs_grad:
                    raise
                step = _halved(step, call)
            else:
                self._heads_at_once[size] = step
                report.note(
                    f"{backend.title} was short of memory, and took {step} heads at a time."
                )
                return out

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
    reason = str(error) if isinstance(error, Fault) else f"raised {one_line(error)}"
    return Fallback(
        title, Fallback.OUT_OF_MEMORY if is_out_of_memory(error) else reason, "", choice
    )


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
    return type(backend), tensors, masks, call.quality is Quality.EXACT


def _of_right_shape(out: Tensor, call: AttentionInputs) -> Tensor:
    if out.shape != call.q.shape or out.dtype != call.q.dtype:
        raise Fault(f"returned {out.dtype} of shape {list(out.shape)}")
    return out
