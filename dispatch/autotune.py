"""Turn timings into the order in which backends, and the host, get a call."""

import functools
import itertools
import math
from dataclasses import dataclass

from ..backend_loader.backends.bundled import BUNDLED
from ..backend_loader.backends.pytorch import Chunked
from ..core.choices import Choice, Precision
from ..core.device import describe
from ..core.inputs import AttentionInputs
from . import timings
from .benchmark import Runners
from .context import DispatchContext, Host
from .health import unchecked
from .priority import PriorityList, candidates, priority_for, supported

#: Dispatching, launching and checking a call take the CPU about this long. If the host needs less
#: for the whole call, the model is bound by the CPU, and no kernel can gain.
SHORT_CALL_SECONDS = 500e-6
#: What checking costs the GPU. Auto takes a backend only if it beats the host by this much.
_CHECKING_SECONDS = 100e-6


@dataclass(frozen=True)
class Route:
    #: Ends with a backend that computes every call.
    backends: PriorityList
    #: Those that go before the host, or all if there is none.
    before_host: PriorityList
    #: What the host takes for the call, if it was timed.
    host_seconds: float | None = None
    is_too_short: bool = False


def route(call: AttentionInputs, context: DispatchContext, host: Host | None = None) -> Route:
    """For Auto, the backends by their speed on such calls. A host is timed whatever the choice,
    unless the call has a pattern."""
    blocks = (pattern := call.pattern) and (type(pattern), pattern.block_size, pattern.density)
    key = (call.signature, blocks, call.binding, host and host.name)
    if key not in context.routes:
        context.routes[key] = _route(call, context, host)
    return context.routes[key]


def _route(call: AttentionInputs, context: DispatchContext, caller: Host | None) -> Route:
    host = caller if call.pattern is None else None
    every, usual = (priority_for(call, context.choice, flag) for flag in (False, bool(host)))
    is_auto, exact = context.choice is Choice.AUTO, call.precision is Precision.FULL
    if not (is_auto or host):
        return Route(every, usual)
    field = tuple(kind for kind in usual if kind is not Chunked)
    if is_auto:
        field = candidates(usual, describe(call.q.device), call.pattern is not None, exact)

    def runners() -> Runners:
        backends = list(itertools.islice(supported(call, field), None if is_auto else 1))
        # An engine is listed before those that it outruns, so they are not compiled to be timed.
        slower = [kind for kind in BUNDLED.values() if kind in map(type, backends)][1:]
        run = functools.partial(context.health.run, unchecked, report=context.report)
        found: Runners = {Host: host.run} if host else {}
        found |= {type(x): functools.partial(run, x) for x in backends if type(x) not in slower}
        return found if host or len(found) > 1 else {}

    host_will_do = host and (host.is_exact or not exact)
    floor = SHORT_CALL_SECONDS if host_will_do else 0.0
    rates = timings.rates(context, call, caller, runners, floor, is_auto)
    seconds = rates.get(Host, math.inf) * call.work
    host_seconds = seconds if seconds < math.inf else None
    if seconds < floor:
        return Route(every, (), host_seconds, is_too_short=True)
    to_beat = (seconds - _CHECKING_SECONDS) / call.work if host_will_do else math.inf
    faster = [kind for kind in field if rates.get(kind, math.inf) < to_beat]
    if not (is_auto and rates):
        if host and not host.is_exact and to_beat < math.inf:
            # It may well quantise, so a fallback that is not known to be faster would be a loss.
            usual = tuple(kind for kind in usual if kind.choice is context.choice or kind in faster)
        return Route(every, usual, host_seconds)

    # What leads the priority list and could not run stays in front, so that the report tells why.
    front = usual[: next((i for i, kind in enumerate(usual) if kind in rates), len(usual))]
    timed = sorted((kind for kind in field if kind in rates), key=rates.__getitem__)
    backends = before_host = tuple(dict.fromkeys((*front, *timed, *usual)))
    if to_beat < math.inf:
        before_host = (*front, *(kind for kind in timed if kind in faster))
    return Route(tuple(dict.fromkeys(backends + every)), before_host, host_seconds)
