"""Load each backend once for each device, or say why it cannot be used there."""

import logging
import threading
import traceback
from dataclasses import replace

from ..core.device import Device
from ..core.problem import Kind, Problem, Unusable, one_line
from . import remedies
from .base import Backend
from .verdicts import verdict

_lock = threading.Lock()
_loaded: dict[tuple[type[Backend], Device], Backend | Problem] = {}
_log = logging.getLogger("attention_pilot")


def diagnose(backend: type[Backend], device: Device, afresh: bool = False) -> Problem | None:
    """Why the backend cannot be used, if it cannot. Its package is not imported here."""
    if not backend.installed():
        return Problem(Kind.MISSING, remedy=remedies.for_missing(backend, device))
    if device.is_gpu and not backend.supports(device):
        return backend.unsupported(device).problem
    if backend.probe_tolerance is None:
        return None
    problem = verdict(backend, device, afresh)
    return problem and _with_remedy(problem, backend, device)


def load(backend: type[Backend], device: Device) -> Backend | Problem:
    """The backend, ready to run on this device, or its problem."""
    key = (backend, device)
    if (known := _loaded.get(key)) is not None:
        return known
    with _lock:
        if key not in _loaded:
            _loaded[key] = diagnose(backend, device) or _import(backend, device)
            if isinstance(problem := _loaded[key], Problem) and problem.traceback:
                _log.debug("%s on %s:\n%s", backend.title, device, problem.traceback)
        return _loaded[key]


def retry_after_out_of_memory() -> None:
    """Forget the probes that failed only because the GPU was full."""
    with _lock:
        for key, known in list(_loaded.items()):
            if isinstance(known, Problem) and remedies.out_of_memory(known):
                del _loaded[key]


def _import(backend: type[Backend], device: Device) -> Backend | Problem:
    """Load a backend that passed its probe. This process may still differ from the child."""
    try:
        return backend.load(device)
    except Unusable as unusable:
        problem = unusable.problem
    except Exception as error:
        problem = Problem(Kind.BROKEN, one_line(error), traceback=traceback.format_exc())
    return _with_remedy(problem, backend, device)


def _with_remedy(problem: Problem, backend: type[Backend], device: Device) -> Problem:
    return replace(problem, remedy=problem.remedy or remedies.for_failure(backend, device, problem))
