"""The fallback loop: try each backend in turn."""

import functools
from dataclasses import dataclass, replace

from ..backend_loader import loader
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.base import Backend
from ..core.choices import Choice
from ..core.device import Device, describe
from ..core.inputs import AttentionInputs
from ..core.problem import Kind, Problem
from ..report.records import Fallback
from .context import DispatchContext
from .health import Compute, Computed, must_propagate
from .priority import PriorityList

_AMISS = (Kind.BROKEN, Kind.WRONG, Kind.UNTESTED)


@dataclass(frozen=True)
class _Skipped:
    """A backend that did not compute the call."""

    backend: type[Backend]
    why: Fallback
    kind: Kind | None  # None: it works, but not for this call


def dispatch(
    call: AttentionInputs,
    backends: PriorityList,
    context: DispatchContext,
    compute: Compute[Computed],
) -> tuple[Computed | None, tuple[Fallback, ...]]:
    """What `compute` makes of the first backend that is usable, supports the call and does not make
    it raise, if there is one; and why the call went past others."""
    device, skipped = describe(call.q.device), []
    for kind in backends:
        backend = loader.load(kind, device)
        if problem := backend if isinstance(backend, Problem) else backend.problem_with(call):
            why = Fallback(kind.title, str(problem), problem.remedy, kind.choice)
            skipped.append(_Skipped(kind, why, problem.kind))
            continue
        assert isinstance(backend, Backend)
        if fault := context.health.why_disabled(backend, call):
            skipped.append(_Skipped(kind, fault, Kind.BROKEN))
            continue
        try:
            if (reason := next(backend.not_supported_reasons(call), None)) is not None:
                skipped.append(_Skipped(kind, Fallback(kind.title, reason, "", kind.choice), None))
                continue
            computed = context.health.run(compute, backend, call, context.report)
        except Exception as error:
            is_last_resort = kind is Chunked and call.binding
            if is_last_resort or must_propagate(error, kind.title, call.q.device):
                raise
            why = context.health.record_failure(backend, call, error, context.report)
            skipped.append(_Skipped(kind, why, Kind.BROKEN))
            continue
        return computed, _worth_telling(skipped, context.choice, backend.choice, device)
    return None, _worth_telling(skipped, context.choice, None, device)


def _worth_telling(
    skipped: list[_Skipped], choice: Choice, ran: Choice | None, device: Device
) -> tuple[Fallback, ...]:
    """Anything broken; why the chosen backend did not run; and why the bundled one cannot."""
    if not skipped:
        return ()
    told = [each.why for each in skipped if each.kind in _AMISS]
    for family in dict.fromkeys((choice, Choice.TRITON)):
        members = [each for each in skipped if each.backend.choice is family]
        if family is not choice:
            members = [each for each in members if each.kind is not None]
        if members and family is not ran:
            # The best witness: one that is installed, else one that PyPI has, else the last tried.
            witness = max(reversed(members), key=lambda each: _closeness(each, device))
            missing = witness.kind is Kind.MISSING
            told.append(replace(witness.why, backend=family.value) if missing else witness.why)
    return tuple(dict.fromkeys(told))


def _closeness(skipped: _Skipped, device: Device) -> tuple[bool, bool]:
    return skipped.kind is not Kind.MISSING, _on_pypi(skipped.backend, device)


@functools.cache  # it reads the disk
def _on_pypi(backend: type[Backend], device: Device) -> bool:
    return backend.requirement(device) is not None
