"""Time several ways to compute a call, within a limit."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..core.call import Call
from ..core.clock import Clock
from ..core.device import hold_back, wait_for
from ..core.problem import one_line
from . import guard
from .request import Progress

Runners = dict[str, Callable[[Call], Tensor]]

_ROUNDS = 3
#: Short calls are repeated for this long between two waits, as a model would queue them.
_SHORTEST_LAP = 0.003
#: The share of a short call's launching that a model's other layers are taken to hide.
_HIDDEN = 0.5
#: The most work to try before the device's speed is known: some 30 ms on a slow one.
_FIRST_WORK = {True: 200_000_000_000, False: 200_000_000}


@dataclass
class Results:
    #: Seconds for each unit of `Call.work`. It is infinite for a runner that was not timed.
    rates: dict[str, float]
    failures: dict[str, str] = field(default_factory=dict)
    ran_out_of_time: bool = False


def race(call: Call, runners: Runners, limit: float, floor: float, progress: Progress) -> Results:
    """Take about `limit` seconds at most, compiling aside, on as much of the call as that allows.

    If the first runner needs less than `floor` seconds for the call, the others are left out.
    With a floor the call is a model's, whose other layers hide part of each launch.
    """
    results = Results(dict.fromkeys(runners, math.inf))
    laps: dict[str, list[float]] = {name: [] for name in runners}
    spent = 0.0

    def lap(name: str, part: Call, repeats: int = 1, untimed: int = 0) -> float:
        nonlocal spent
        try:
            lead = _HIDDEN * repeats * laps[name][0] if floor and repeats > 1 else 0.0
            seconds = _seconds(runners[name], part, repeats, untimed, lead)
        except Exception as error:
            if guard.must_pass(error, name, call.q.device):
                raise
            results.failures[name] = one_line(error)
            return math.inf
        spent += seconds / repeats * (repeats + untimed)
        return seconds / repeats

    def first_lap(name: str, part: Call) -> float:
        nonlocal spent
        if (compiling := lap(name, part)) == math.inf:
            return math.inf
        seconds = lap(name, part)
        spent -= max(0.0, compiling - seconds)
        return seconds

    first = next(iter(runners))
    part = _cut(call, _FIRST_WORK[call.q.is_cuda])
    if part.work < call.work and (seconds := first_lap(first, part)) < math.inf:
        part = _cut(call, part.work * limit / (len(runners) * (2 * _ROUNDS + 2)) / seconds)

    slowest = 0.0
    for done, name in enumerate(runners):
        progress(done, len(runners))
        if done and spent + 2 * slowest > limit:
            results.ran_out_of_time = True
            break
        if name not in results.failures and (seconds := first_lap(name, part)) < math.inf:
            laps[name].append(seconds)
            slowest = max(slowest, seconds)
            if name == first and seconds * call.work / part.work < floor:
                break
    timed = [name for name in runners if laps[name]]
    repeats = {name: math.ceil(_SHORTEST_LAP / laps[name][0]) for name in timed}
    for _ in range(_ROUNDS):
        if spent + sum(laps[name][-1] * (repeats[name] + 1) for name in timed) > limit:
            break
        timed.reverse()  # a GPU's clocks depend on what ran just before
        for name in timed:
            laps[name].append(lap(name, part, repeats[name], untimed=1))
    for name in timed:
        results.rates[name] = statistics.median(laps[name][1:] or laps[name]) / part.work
    progress(len(runners), len(runners))
    return results


def _seconds(
    run: Callable[[Call], Tensor], call: Call, repeats: int, untimed: int, lead: float
) -> float:
    """The timed calls are launched while the untimed ones run, as they would be in a model."""
    wait_for(call.q.device)
    for _ in range(untimed):
        run(call)
    if lead:
        hold_back(call.q.device, lead)
    with (clock := Clock()).timing(call.q.device):
        for _ in range(repeats):
            run(call)
    return clock.seconds()


def _cut(call: Call, work: float) -> Call:
    """About this much of the call: fewer heads, and if one is too much, fewer queries."""
    if call.work <= work:
        return call
    groups = call.k.shape[1] * work / call.work
    part = call.part(slice(0, max(1, int(groups)) * call.group))
    if groups >= 1 or call.pattern is not None:  # a pattern may be tied to the lengths
        return part
    share = math.sqrt(groups) if call.causal else groups
    rows = slice(0, math.ceil(call.queries * share / 128) * 128)
    keys = rows if call.causal else slice(None)
    mask = None if part.mask is None else part.mask[:, :, rows, keys]
    q, k, v = part.q[:, :, rows], part.k[:, :, keys], part.v[:, :, keys]
    return replace(part, q=q, k=k, v=v, mask=mask, layout=None)
