"""Send a short call straight to the backend that served one just like it."""

from collections.abc import Hashable

from torch import Tensor

from ..backend_loader.base import Backend
from ..core.call import Call
from ..core.device import on_device
from . import guard
from .report import Report


class Shortcut:
    """For dense calls with no mask, of one shape, dtype and device. It checks no result."""

    def __init__(self, backend: Backend, call: Call, report: Report) -> None:
        self._backend, self._report = backend, report
        self._traits = _traits(call, report)

    def serve(self, call: Call) -> Tensor | None:
        """None if the call has to be dispatched after all."""
        if _traits(call, self._report) != self._traits:
            return None
        try:
            with on_device(call.q.device):
                return guard.run_unchecked(self._backend, call, self._report)
        except Exception as error:
            if guard.must_pass(error, self._backend.title, call.q.device):
                raise
            guard.blame(type(self._backend), call, self._report, error)
            return None


def _traits(call: Call, report: Report) -> Hashable:
    """All else that the choice of a backend depends on."""
    strides = (call.q.stride(), call.k.stride(), call.v.stride())
    modes = (call.needs_grad, call.is_captured)
    return call.quality, call.scale, strides, modes, len(report.set_aside)
