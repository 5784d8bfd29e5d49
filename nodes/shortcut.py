"""Send a short call straight to the backend that served one just like it.

An image model's step is bound by the CPU, and reading and dispatching each of its hundred calls
would lengthen it by a fifth.
"""

from typing import Any

import torch
from torch import Tensor

from ..backend_loader.base import Backend
from ..core.inputs import AttentionInputs
from ..dispatch import guard
from ..dispatch.deferred import Glance
from ..dispatch.report import Report
from .hook import HookCall, as_result

_IGNORED = {"transformer_options": None}


class Shortcut:
    """For dense calls of one shape, dtype and device. It waits for nothing, and keeps no tensor."""

    def __init__(
        self,
        backend: Backend,
        hooked: HookCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        report: Report,
    ) -> None:
        self._backend, self._report, self._keeps_heads = backend, report, hooked.keeps_heads
        self._traits = _traits(args, kwargs, report)
        call = hooked.call
        self._views = [(x.shape, x.stride()) for x in (call.q, call.k, call.v)]
        self._settings = (call.scale, call.quality)
        self._tokens_first = call.tokens_first
        self._gpu = call.q.device.index if call.q.is_cuda else None

    @staticmethod
    def suits(hooked: HookCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether q, k and v come first, are only viewed, and are the call's only tensors."""
        call, rest = hooked.call, (*args[3:], *kwargs.values())
        if len(args) < 3 or torch.is_grad_enabled() or any(isinstance(x, Tensor) for x in rest):
            return False
        views = zip(args, (call.q, call.k, call.v), strict=False)
        return all(x.data_ptr() == view.data_ptr() for x, view in views)

    def serve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], glance: Glance | None = None
    ) -> Tensor | None:
        """None if the call has to be dispatched after all. Without a glance it is not checked."""
        if not self._fits(args, kwargs):
            return None
        q, k, v = (x.as_strided(*view) for x, view in zip(args, self._views, strict=False))
        call = AttentionInputs(q, k, v, *self._settings, tokens_first=self._tokens_first)
        try:
            out: Tensor | None
            if glance is None:
                out = guard.run_unchecked(self._backend, call, self._report)
            else:
                out = guard.run_with_a_glance(self._backend, call, self._report, glance)
        except Exception as error:
            if guard.must_pass(error, self._backend.title, q.device):
                raise
            guard.blame(type(self._backend), call, self._report, error)
            return None
        return None if out is None else as_result(out, self._keeps_heads)

    def _fits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            if _traits(args, kwargs, self._report) != self._traits:
                return False
        except (IndexError, RuntimeError):  # v came by name, or a tensor in place of a number
            return False
        return self._gpu is None or (
            self._gpu == torch.cuda.current_device()
            and not torch.cuda.is_current_stream_capturing()
        )


def _traits(args: tuple[Any, ...], kwargs: dict[str, Any], report: Report) -> tuple[object, ...]:
    """All that the reading of a call, and the choice of its backend, depend on."""
    q, k, v = args[0], args[1], args[2]
    return (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, args[3:], kwargs | _IGNORED, torch.is_grad_enabled(), len(report.set_aside),
    )  # fmt: skip
