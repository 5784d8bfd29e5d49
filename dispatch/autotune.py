"""Turn timings into decisions: the order of backends, and the density up to which sparsity pays."""

import functools
import itertools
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
from . import timings
from .benchmark import Runners
from .context import HOST, DispatchContext
from .priority import PriorityList, candidates, is_worth_quantising, priority_list, supported

#: Seconds for the backends, and for sparsity: under three in all for a class of calls.
_BACKEND_LIMIT, _SPARSITY_LIMIT = 1.7, 1.0
#: Dispatching and launching a call take the CPU about this long. If the host needs less for the
#: whole call, the model is bound by the CPU, and no kernel can gain.
SHORT_CALL_SECONDS = 500e-6
#: With verification they take this many times as long.
_WITH_VERIFICATION = 3
#: What verifying costs the GPU. Auto takes a backend only if it beats the host by this much.
_VERIFYING_SECONDS = 100e-6
#: Sparsity adds error, so it must save at least a tenth. Planning takes up to a twentieth.
_WORTHWHILE = 0.85
_LOW, _HIGH = 0.05, 0.4


@dataclass(frozen=True)
class Route:
    #: Ends with a backend that computes every call.
    backends: PriorityList
    #: Those that go before the host, or all if there is none.
    before_host: PriorityList
    #: What the host takes for the call, if it was timed.
    host_seconds: float | None = None
    is_too_short: bool = False
    #: Whether the host computes the dense call, for being the fastest.
    host_wins: bool = False

    @property
    def hides_verification(self) -> bool:
        """Whether such a call keeps the GPU busy for as long as verifying it takes the CPU."""
        return (self.host_seconds or math.inf) >= _WITH_VERIFICATION * SHORT_CALL_SECONDS


def priority_for(call: AttentionInputs, choice: Choice, has_host: bool) -> PriorityList:
    device, exact = describe(call.q.device), call.quality is Quality.EXACT
    long = is_worth_quantising(call, device)
    return priority_list(choice, device, call.pattern is not None, long, exact, has_host)


def route(call: AttentionInputs, context: DispatchContext) -> Route:
    """For Auto, the backends by their speed on such calls. A host is timed whatever the choice."""
    host = context.host if call.pattern is None else None
    every, usual = (priority_for(call, context.choice, flag) for flag in (False, bool(host)))
    is_auto = context.choice is Choice.AUTO
    if not (is_auto or host):
        return Route(every, usual)
    field = tuple(kind for kind in usual if kind is not Chunked)
    if is_auto:
        field = candidates(usual, describe(call.q.device), call.pattern is not None, call.quality)

    def runners() -> Runners:
        backends = list(itertools.islice(supported(call, field), None if is_auto else 1))
        # An engine is listed before those that it outruns, so they are not compiled to be timed.
        slower = [kind for kind in BUNDLED.values() if kind in map(type, backends)][1:]
        found: Runners = {HOST: host.run} if host else {}
        found |= {x.title: _runner(x, context) for x in backends if type(x) not in slower}
        return found if host or len(found) > 1 else {}

    host_will_do = host and (host.is_exact or call.quality is not Quality.EXACT)
    floor = SHORT_CALL_SECONDS if host_will_do else 0.0
    purpose = f"against {host.name}, from {floor} s" if host else "backends"
    rates = timings.rates(purpose, call, context, runners, _BACKEND_LIMIT, floor, is_auto)
    seconds = rates.get(HOST, math.inf) * call.work
    host_seconds = seconds if seconds < math.inf else None
    if seconds < floor:
        return Route(every, (), host_seconds, is_too_short=True)
    to_beat = (seconds - _VERIFYING_SECONDS) / call.work if host_will_do else math.inf
    faster = [kind for kind in field if rates.get(kind.title, math.inf) < to_beat]
    if not (is_auto and rates):
        if host and not host.is_exact and to_beat < math.inf:
            # It may well quantise, so a fallback that is not known to be faster would be a loss.
            usual = tuple(kind for kind in usual if kind.choice is context.choice or kind in faster)
            return Route(every, usual, host_seconds, host_wins=not any(supported(call, usual)))
        return Route(every, usual, host_seconds)

    # What leads the priority list and could not run stays in front, so that the report tells why.
    front = usual[: next((i for i, kind in enumerate(usual) if kind.title in rates), len(usual))]
    timed = sorted((kind for kind in field if kind.title in rates), key=lambda k: rates[k.title])
    backends = before_host = tuple(dict.fromkeys((*front, *timed, *usual)))
    if to_beat < math.inf:
        before_host = (*front, *(kind for kind in timed if kind in faster))
    every = tuple(dict.fromkeys(backends + every))
    return Route(every, before_host, host_seconds, host_wins=not faster and to_beat < math.inf)


def break_even(
    call: AttentionInputs,
    context: DispatchContext,
    dense: Route,
    sparse: PriorityList,
    pattern: Ranked,
) -> float | None:
    """The mean density among the visual tokens below which the pattern saves time on this call.

    It is None if the pattern could not be timed.
    """

    def at(backend: Backend, density: float) -> Callable[[AttentionInputs], Tensor]:
        fixed, run = replace(pattern, density=density), _runner(backend, context)
        return lambda part: run(replace(part, pattern=fixed, mask=None, layout=None))

    def runners() -> Runners:
        baseline = next(supported(call, dense.backends), None)
        ours = next(supported(replace(call, pattern=pattern), sparse), None)
        if not (baseline and ours):
            return {}
        return {"dense": _runner(baseline, context)} | {
            _name(d): at(ours, d) for d in (_LOW, _HIGH)
        }

    rates = timings.rates(type(pattern).__name__, call, context, runners, _SPARSITY_LIMIT)
    if not rates or math.inf in rates.values():
        return None
    low, high, full = rates[_name(_LOW)], rates[_name(_HIGH)], rates["dense"]
    slope = max((high - low) / (_HIGH - _LOW), full / 2)  # a flatter line is noise
    if dense.host_wins and dense.host_seconds:
        full = min(full, dense.host_seconds / call.work)
    overall = _LOW + (_WORTHWHILE * full - low) / slope
    visual = 1.0 if call.layout is None else call.layout.tokens / call.seqlen_k
    return 1 - (1 - min(overall, _WORTHWHILE)) / visual**2


def _runner(backend: Backend, context: DispatchContext) -> Callable[[AttentionInputs], Tensor]:
    return functools.partial(context.health.run, backend, report=context.report)


def _name(density: float) -> str:
    return f"{density:.0%} density"
