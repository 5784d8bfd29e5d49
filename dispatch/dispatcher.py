"""Offer a call to each backend in turn."""

import functools
import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.base import Backend
from ..backend_loader.pytorch import Chunked
from ..core.call import Call
from ..core.choices import Choice, Quality
from ..core.device import Device, describe, on_device
from ..core.problem import Kind, Problem, one_line
from .order import is_long, order
from .report import Fallback, Report

HOST = "ComfyUI's own function"
_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class _Passed:
    """A backend that did not serve the call."""

    backend: type[Backend]
    why: Fallback
    kind: Kind | None  # None: it works, but not for this call


def attend(call: Call, choice: Choice, report: Report, host_can_serve: bool) -> Tensor | None:
    """The call's result. None, only if `host_can_serve`, means that the host must compute it."""
    if call.q.numel() == 0 or call.keys == 0:
        return call.empty_output().zero_()
    if call.pattern is None or not call.binding or call.pattern.objection(call):
        return _serve(call, choice, report, host_can_serve)

    def serve(part: Call) -> Tensor:
        out = _serve(part, choice, report, False)
        assert out is not None
        return out

    return call.pattern.compute(call, serve)


def _serve(call: Call, choice: Choice, report: Report, host_can_serve: bool) -> Tensor | None:
    device = describe(call.q.device)
    passed: list[_Passed] = []
    notes: list[Fallback] = []
    if call.pattern is not None and (objection := call.pattern.objection(call)):
        notes.append(Fallback(type(call.pattern).__name__, objection))
        call = replace(call, pattern=None)
    with on_device(call.q.device):
        served = _offer(call, choice, device, report, host_can_serve, passed)
        if served is None and call.pattern is not None and not call.binding:
            notes.append(Fallback("density", "no backend here can skip blocks in such a call"))
            call = replace(call, pattern=None)
            served = _offer(call, choice, device, report, host_can_serve, passed)
    if served is None:
        report.count(HOST, _worth_telling(passed, choice, None, device) + notes)
        return None
    backend, out = served
    label = backend.label(call)
    if call.pattern is not None:
        density = call.pattern.density
        label += " with a block mask" if density is None else f" at {density * 100:g}% density"
    report.count(label, _worth_telling(passed, choice, backend.choice, device) + notes)
    return out


def prepare(choice: Choice, quality: Quality, device: Device, sparse: bool) -> None:
    """Load, and so probe, the backends that a run with these settings is likely to use."""
    exact = quality is Quality.EXACT
    for skips, long in {(False, False), (False, True), (sparse, True)}:
        for kind in order(choice, device, skips, long, exact, True):
            if isinstance(loader.load(kind, device), Backend):
                break


def _offer(
    call: Call,
    choice: Choice,
    device: Device,
    report: Report,
    host_can_serve: bool,
    passed: list[_Passed],
) -> tuple[Backend, Tensor] | None:
    sparse, exact = call.pattern is not None, call.quality is Quality.EXACT
    sort = (device, call.q.dtype, call.dim, call.mask is None, call.causal, sparse, exact)
    for kind in order(choice, device, sparse, is_long(call, device), exact, host_can_serve):
        backend = loader.load(kind, device)
        if isinstance(backend, Problem):
            why = Fallback(kind.title, str(backend), backend.remedy)
            passed.append(_Passed(kind, why, backend.kind))
            continue
        if (kind, sort) in report.set_aside:
            passed.append(_Passed(kind, report.set_aside[kind, sort], Kind.BROKEN))
            continue
        try:
            objection = next(backend.objections(call), None)
            if objection is None:
                return backend, backend.run(call)
            passed.append(_Passed(kind, Fallback(kind.title, objection), None))
        except Exception as error:
            if kind is Chunked and not host_can_serve:
                raise
            _log.debug("%s raised", kind.title, exc_info=True)
            if isinstance(error, torch.OutOfMemoryError):  # the next call may well fit
                why = Fallback(kind.title, "ran out of memory")
            else:
                why = Fallback(kind.title, f"raised {one_line(error)}")
                report.set_aside[kind, sort] = why
            passed.append(_Passed(kind, why, Kind.BROKEN))
    return None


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
