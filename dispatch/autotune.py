"""Turn timings into decisions: the order of backends, and the density up to which sparsity pays."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from ..backend_loader.backends.bundled import BUNDLED
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.base import Backend
from ..core.choices import Choice, Quality
from ..core.device import describe
from ..core.inputs import AttentionInputs
from ..patterns.ranked import Ranked
from . import guard, timings
from .benchmark import Runners
from .context import HOST, DispatchContext
from .loop import supported
from .priority import PriorityList, candidates, is_long, order

#: Seconds for the backends, and for sparsity: under three in all for a class of calls.
_BACKEND_LIMIT, _SPARSITY_LIMIT = 1.7, 1.0
#: Roughly what it costs the CPU to read and dispatch a call, which the host's function is spared.
_DISPATCH_SECONDS = 100e-6
#: Sparsity adds error, so it must save at least a tenth.
_WORTHWHILE = 0.9
_LOW, _HIGH = 0.05, 0.4


@dataclass(frozen=True)
class Route:
    #: Ends with a backend that serves every call.
    kinds: PriorityList
    #: Those that go before the host, or all if there is none.
    before_host: PriorityList
    #: Seconds for each unit of work, for what was timed.
    rates: dict[str, float]


def priority_for(call: AttentionInputs, choice: Choice, host_can_serve: bool) -> PriorityList:
    device, exact = describe(call.q.device), call.quality is Quality.EXACT
    sparse = call.pattern is not None
    return order(choice, device, sparse, is_long(call, device), exact, host_can_serve)


def route(call: AttentionInputs, context: DispatchContext) -> Route:
    """For Auto, the backends by their speed on such calls. A host is timed whatever the choice."""
    host = context.host if call.pattern is None else None
    every, usual = (
        priority_for(call, context.choice, flag) for flag in (False, bool(context.host))
    )
    is_auto = context.choice is Choice.AUTO
    if not (is_auto or host):
        return Route(every, usual, {})
    if is_auto:
        field = candidates(usual, describe(call.q.device), call.pattern is not None, call.quality)
    else:
        field = tuple(kind for kind in usual if kind is not Chunked)

    def runners() -> Runners:
        backends = supported(call, field) if is_auto else _first_supported(call, field)
        # An engine is listed before those that it outruns, so they are not compiled to be timed.
        slower = [kind for kind in BUNDLED.values() if kind in map(type, backends)][1:]
        backends = [backend for backend in backends if type(backend) not in slower]
        found: Runners = {HOST: host.run} if host else {}
        found |= {backend.title: _runner(backend, context) for backend in backends}
        return found if host or len(found) > 1 else {}

    floor = _DISPATCH_SECONDS if host and host.competes and is_auto else 0.0
    purpose = f"against {host.name}, {host.competes}" if host else "backends"
    rates = timings.rates(purpose, call, context, runners, _BACKEND_LIMIT, floor, is_auto)
    if not (is_auto and rates):
        return Route(every, usual, rates)

    # What leads the fixed order and could not run stays in front, so that the report tells why.
    front = usual[: next((i for i, kind in enumerate(usual) if kind.title in rates), len(usual))]
    timed = sorted((kind for kind in field if kind.title in rates), key=lambda k: rates[k.title])
    kinds = tuple(dict.fromkeys((*front, *timed, *usual)))
    before_host = kinds
    if host and host.competes and rates[HOST] < math.inf:
        to_beat = rates[HOST] - _DISPATCH_SECONDS / call.work
        before_host = (*front, *(kind for kind in timed if rates[kind.title] < to_beat))
    return Route(tuple(dict.fromkeys(kinds + every)), before_host, rates)


def break_even(
    call: AttentionInputs,
    context: DispatchContext,
    dense: PriorityList,
    sparse: PriorityList,
    pattern: Ranked,
) -> float | None:
    """The mean density of the picture's blocks below which the pattern saves time on this call.

    It is None if the pattern could not be timed.
    """

    def at(backend: Backend, density: float) -> Callable[[AttentionInputs], Tensor]:
        thin, run = pattern.by_head, _runner(backend, context)
        return lambda part: run(
            replace(part, pattern=thin([density] * part.heads), mask=None, layout=None)
        )

    def runners() -> Runners:
        rival = _first_supported(call, dense)
        ours = _first_supported(replace(call, pattern=pattern), sparse)
        if not (rival and ours):
            return {}
        return {"dense": _runner(rival[0], context)} | {
            _name(d): at(ours[0], d) for d in (_LOW, _HIGH)
        }

    rates = timings.rates(type(pattern).__name__, call, context, runners, _SPARSITY_LIMIT)
    if not rates or math.inf in rates.values():
        return None
    low, high, full = rates[_name(_LOW)], rates[_name(_HIGH)], rates["dense"]
    slope = max((high - low) / (_HIGH - _LOW), full / 2)  # a flatter line is noise
    overall = _LOW + (_WORTHWHILE * full - low) / slope
    visual = 1.0 if call.layout is None else call.layout.tokens / call.seqlen_k
    return 1 - (1 - min(overall, _WORTHWHILE)) / visual**2


def _runner(backend: Backend, context: DispatchContext) -> Callable[[AttentionInputs], Tensor]:
    return functools.partial(guard.in_head_groups, backend, report=context.report)


def _name(density: float) -> str:
    return f"{density:.0%} density"


def _first_supported(call: AttentionInputs, kinds: PriorityList) -> list[Backend]:
    """At most one, and no later backend is loaded."""
    return next((found for kind in kinds if (found := supported(call, (kind,)))), [])
