"""Load each backend once for each device, or say why it cannot be used there."""

import importlib
import logging
import sys
import threading
import traceback
from collections import Counter
from dataclasses import replace

from ..core.clock import setting_up
from ..core.device import Device
from ..core.problem import Kind, Problem, Unusable, is_fatal, one_line
from . import install_hints
from .base import Backend
from .probe_cache import cached_probe, is_stored

_lock = threading.Lock()
_loaded: dict[tuple[type[Backend], Device], Backend | Problem] = {}
#: How often each probe has left its backend untested.
_untested: Counter[tuple[type[Backend], Device]] = Counter()
#: A backend that hangs costs its whole time limit at each try.
_MOST_TRIES = 3
_RESTART = "Restart ComfyUI."
_log = logging.getLogger("attention_pilot")


def diagnose(backend: type[Backend], device: Device, afresh: bool = False) -> Problem | None:
    """What is wrong with the backend, if anything. Its package is not imported here."""
    if not backend.installed():
        return Problem(Kind.MISSING, remedy=install_hints.for_missing(backend, device))
    if device.is_gpu and not backend.supports(device):
        return backend.unsupported(device).problem
    if backend.probe_tolerance is None:
        return None
    problem = cached_probe(backend, device, afresh)
    return problem and _with_hint(problem, backend, device)


def load(backend: type[Backend], device: Device) -> Backend | Problem:
    """The backend, ready to run on this device, or its problem."""
    key = (backend, device)
    if (known := _loaded.get(key)) is not None:
        return known
    with _lock:
        if (result := _loaded.get(key)) is None:
            with setting_up():
                problem = diagnose(backend, device)
                result = problem if problem and is_fatal(problem) else _import(backend, device)
            if isinstance(result, Backend):
                result.partial_problem = problem
            else:
                problem = result
            _loaded[key] = result
            _untested[key] += problem is not None and problem.kind is Kind.UNTESTED
            if problem and problem.traceback:
                _log.debug("%s on %s:\n%s", backend.title, device, problem.traceback)
        return result


def loaded(backend: type[Backend], device: Device) -> Backend | Problem | None:
    """What `load` has found so far, if anything. It never waits."""
    return _loaded.get((backend, device))


def needs_probe(backend: type[Backend], device: Device) -> bool:
    """Whether `diagnose` would start a child process."""
    if not backend.installed() or backend.probe_tolerance is None:
        return False
    return (not device.is_gpu or backend.supports(device)) and not is_stored(backend, device)


def recheck(backend: type[Backend], device: Device) -> Problem | None:
    """Probe afresh, and let the next `load` go by the result."""
    importlib.invalidate_caches()
    key, problem = (backend, device), diagnose(backend, device, afresh=True)
    if problem and install_hints.may_pass(problem):
        return problem  # this says nothing about the backend
    with _lock:
        before = _loaded.get(key)
        failed = isinstance(before, Problem) and not install_hints.may_pass(before)
        # The probe saw the files on disk. This process would go on using the faulty ones.
        if problem is None and isinstance(before, Backend) and before.partial_problem:
            problem = replace(before.partial_problem, remedy=_RESTART)
        elif not is_fatal(problem) and failed and _is_imported(backend):
            detail = "it passes its test now, but ComfyUI imported it before the fix"
            problem = Problem(Kind.BROKEN, detail, _RESTART)
        if problem and is_fatal(problem):
            _loaded[key] = problem
        elif isinstance(before, Backend):
            before.partial_problem = problem
        elif isinstance(before, Problem):
            del _loaded[key]
    return problem


def forget_passing_faults() -> None:
    """For a new run: probe again where the GPU was full, or the probe came to no result."""
    for key, known in list(_loaded.items()):
        problem = known if isinstance(known, Problem) else known.partial_problem
        if problem and install_hints.may_pass(problem) and _untested[key] < _MOST_TRIES:
            _loaded.pop(key, None)


def _import(backend: type[Backend], device: Device) -> Backend | Problem:
    """Load a backend that passed its probe. This process may still differ from the child."""
    try:
        return backend.load(device)
    except Unusable as unusable:
        problem = unusable.problem
    except Exception as error:
        problem = Problem(Kind.BROKEN, one_line(error), traceback=traceback.format_exc())
    return _with_hint(problem, backend, device)


def _is_imported(backend: type[Backend]) -> bool:
    """Whether any part of its package is. A failed import can leave submodules behind."""
    package = backend.module.partition(".")[0]
    modules = sys.modules.copy()
    return any(name.partition(".")[0] == package and modules[name] for name in modules)


def _with_hint(problem: Problem, backend: type[Backend], device: Device) -> Problem:
    return replace(
        problem, remedy=problem.remedy or install_hints.for_failure(backend, device, problem)
    )
