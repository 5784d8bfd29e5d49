"""Offer a call to each backend in turn."""

import functools
import logging
from dataclasses import dataclass, replace

from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.base import Backend
from ..core.choices import Choice
from ..core.device import Device, describe
from ..core.inputs import AttentionInputs
from ..core.problem import Kind, Problem
from . import guard
from .context import HOST, DispatchContext
from .estimator import ErrorEstimate
from .memory import Memory
from .priority import PriorityList
from .report import Fallback

_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class DispatchResult:
    #: None if no backend served the call.
    out: Tensor | None
    label: str
    fallbacks: list[Fallback]
    estimate: ErrorEstimate | None = None
    #: The mean share of blocks computed. None if that depends on a mask or on the data.
    density: float | None = 1.0
    #: Why the error budget, though free to, made nothing sparse.
    why_dense: str | None = None
    #: Whether some heads missed the ceiling, and were redone in finer arithmetic.
    refined: bool = False
    #: What computed it, if one backend did so in one precision.
    backend: Backend | None = None


@dataclass(frozen=True)
class _Passed:
    """A backend that did not serve the call."""

    backend: type[Backend]
    why: Fallback
    kind: Kind | None  # None: it works, but not for this call


def offer(
    call: AttentionInputs,
    kinds: PriorityList,
    context: DispatchContext,
    memory: Memory,
    budgeted: bool = False,
) -> DispatchResult:
    """The result of the first backend that is usable, supports the call and passes the guard."""
    device, report = describe(call.q.device), context.report
    passed: list[_Passed] = []
    for kind in kinds:
        backend = loader.load(kind, device)
        if problem := backend if isinstance(backend, Problem) else backend.problem_with(call):
            why = Fallback(kind.title, str(problem), problem.remedy)
            passed.append(_Passed(kind, why, problem.kind))
            continue
        assert isinstance(backend, Backend)
        if report.set_aside and (fault := report.set_aside.get(guard.key_of(kind, call))):
            passed.append(_Passed(kind, fault, Kind.BROKEN))
            continue
        try:
            if (reason := next(backend.not_supported_reasons(call), None)) is not None:
                passed.append(_Passed(kind, Fallback(kind.title, reason), None))
                continue
            out, estimate = guard.run(backend, call, context, memory, budgeted)
        except Exception as error:
            is_last_resort = kind is Chunked and call.binding and not budgeted
            if is_last_resort or guard.must_pass(error, kind.title, call.q.device):
                raise
            passed.append(_Passed(kind, guard.blame(kind, call, report, error), Kind.BROKEN))
            continue
        told = _worth_telling(passed, context.choice, backend.choice, device)
        density = 1.0 if call.pattern is None else call.pattern.density
        return DispatchResult(out, backend.label(call), told, estimate, density, backend=backend)
    return DispatchResult(None, HOST, _worth_telling(passed, context.choice, None, device))


def supported(call: AttentionInputs, kinds: PriorityList) -> list[Backend]:
    """Those of the backends that are usable and support the call."""
    device, found = describe(call.q.device), []
    for kind in kinds:
        backend = loader.load(kind, device)
        try:
            if (
                isinstance(backend, Backend)
                and backend.problem_with(call) is None
                and next(backend.not_supported_reasons(call), None) is None
            ):
                found.append(backend)
        except Exception:  # `offer` meets it again, and reports it
            _log.debug("%s failed", kind.title, exc_info=True)
    return found


def _worth_telling(
    passed: list[_Passed], choice: Choice, served_by: Choice | None, device: Device
) -> list[Fallback]:
    """Anything broken; why the chosen backend did not run; and why the bundled one cannot."""
    told = [each.why for each in passed if each.kind in (Kind.BROKEN, Kind.WRONG)]
    for family in dict.fromkeys((choice, Choice.TRITON)):
        members = [each for each in passed if each.backend.choice is family]
        if family is not choice:
            members = [each for each in members if each.kind is not None]
        if members and family is not served_by:
            # The best witness: one that is installed, else one that PyPI has, else the last tried.
            witness = max(reversed(members), key=lambda each: _closeness(each, device))
            missing = witness.kind is Kind.MISSING
            told.append(replace(witness.why, backend=family.value) if missing else witness.why)
    return list(dict.fromkeys(told))


def _closeness(passed: _Passed, device: Device) -> tuple[bool, bool]:
    return passed.kind is not Kind.MISSING, _on_pypi(passed.backend, device)


@functools.cache
def _on_pypi(backend: type[Backend], device: Device) -> bool:
    return backend.requirement(device) is not None
