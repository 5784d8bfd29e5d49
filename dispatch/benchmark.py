"""Time several ways to compute a call, within a limit."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..backend_loader.base import Backend
from ..core.clock import Clock
from ..core.device import wait_for
from ..core.inputs import AttentionInputs
from ..core.problem import one_line
from ..core.torch_private import hold_back
from .context import Host, Progress
from .health import must_propagate

Runner = type[Backend] | type[Host]
Runners = dict[Runner, Callable[[AttentionInputs], Tensor]]
#: Seconds for each unit of a call's `work`. It is infinite for a runner that was not timed.
Rates = dict[Runner, float]

_ROUNDS = 3
#: Short calls are repeated for this long between two waits, as a model would queue them.
_SHORTEST_TRIAL = 0.003
#: The share of a short call's launching that a model's other layers are taken to hide.
_HIDDEN = 0.5
#: Calls of this many seconds throttle a GPU, so the fastest are timed again under load.
_THROTTLING_SECONDS = 200e-6
#: The share of the time for the short trials, and a sustained one's seconds: untimed, then timed.
_SHORT_SHARE, _SUSTAINED = 0.4, (0.2, 0.04)
#: How much longer a sustained trial may take than the short ones foretell.
THROTTLED = 1.3
#: The most work to try before the device's speed is known: some 30 ms on a slow one.
_FIRST_WORK = {True: 200_000_000_000, False: 200_000_000}


@dataclass
class Results:
    rates: Rates
    failures: dict[Runner, str] = field(default_factory=dict)
    ran_out_of_time: bool = False


def benchmark(
    call: AttentionInputs,
    runners: Runners,
    limit: float,
    floor: float,
    sustained: bool,
    progress: Progress,
) -> Results:
    """Take about `limit` seconds at most, compiling aside, on as much of the call as that allows.

    If the first runner needs less than `floor` seconds for the call, the others are left out.
    With a floor the call is a model's, whose other layers hide part of each launch. With
    `sustained` the fastest on a long call must also be so under a lasting load.
    """
    trials, first = _Trials(runners, limit), next(iter(runners))
    results = trials.results
    part = _cut(call, _FIRST_WORK[call.q.is_cuda])
    if part.work < call.work and (seconds := trials.first_trial(first, part)) < math.inf:
        one_trial = limit * (_SHORT_SHARE if sustained else 1) / (len(runners) * (2 * _ROUNDS + 2))
        part = _cut(call, part.work * one_trial / seconds)

    firsts: dict[Runner, float] = {}
    for done, runner in enumerate(runners):
        progress(done, len(runners))
        if done and not trials.has_time_for(2 * max(firsts.values(), default=0.0)):
            results.ran_out_of_time = True
            break
        if (
            runner not in results.failures
            and (seconds := trials.first_trial(runner, part)) < math.inf
        ):
            firsts[runner] = seconds
            if runner == first and seconds * call.work / part.work < floor:
                break
    times = trials.short_trials(part, firsts, _HIDDEN if floor else 0.0)
    if (
        sustained
        and len(times) > 1
        and min(times.values()) * call.work / part.work >= _THROTTLING_SECONDS
    ):
        trials.sustained(part, times)
    results.rates |= {runner: seconds / part.work for runner, seconds in times.items()}
    progress(len(runners), len(runners))
    return results


class _Trials:
    """Times trials, and keeps count of the time. One that raises takes infinitely long."""

    def __init__(self, runners: Runners, limit: float) -> None:
        self.results = Results(dict.fromkeys(runners, math.inf))
        self._runners, self._left = runners, limit

    def has_time_for(self, seconds: float) -> bool:
        return seconds <= self._left

    def first_trial(self, runner: Runner, part: AttentionInputs) -> float:
        if (compiling := self._trial(runner, part)) == math.inf:
            return math.inf
        seconds = self._trial(runner, part)
        self._left += max(0.0, compiling - seconds)
        return seconds

    def short_trials(
        self, part: AttentionInputs, firsts: dict[Runner, float], hidden: float
    ) -> dict[Runner, float]:
        """Each runner's median over some rounds of short trials, or else its first one."""
        trials = {runner: [seconds] for runner, seconds in firsts.items()}
        repeats = {
            runner: math.ceil(_SHORTEST_TRIAL / seconds) for runner, seconds in firsts.items()
        }
        order = list(firsts)
        for _ in range(_ROUNDS):
            if not self.has_time_for(
                sum(trials[runner][-1] * (repeats[runner] + 1) for runner in order)
            ):
                break
            order.reverse()  # a GPU's clocks depend on what ran just before
            for runner in order:
                lead = hidden * repeats[runner] * firsts[runner] if repeats[runner] > 1 else 0.0
                trials[runner].append(self._trial(runner, part, repeats[runner], 1, lead))
        return {runner: statistics.median(each[1:] or each) for runner, each in trials.items()}

    def sustained(self, part: AttentionInputs, times: dict[Runner, float]) -> None:
        """Replace the leader's time with one under load, until a leader has stood that test.

        Short trials end before power throttling starts, so they overstate 16-bit speed. These
        have no lead, during which the GPU's clocks would recover.
        """
        tested = set()
        while (leader := min(times, key=times.__getitem__)) not in tested:
            untimed, repeats = (math.ceil(each / times[leader]) for each in _SUSTAINED)
            if not self.has_time_for(THROTTLED * times[leader] * (untimed + 2 * repeats + 1)):
                return
            # The better of two, since a stall of the CPU can spoil one.
            times[leader] = min(self._trial(leader, part, repeats, each) for each in (untimed, 1))
            tested.add(leader)

    def _trial(
        self,
        runner: Runner,
        part: AttentionInputs,
        repeats: int = 1,
        untimed: int = 0,
        lead: float = 0.0,
    ) -> float:
        try:
            seconds = _seconds(self._runners[runner], part, repeats, untimed, lead) / repeats
        except Exception as error:
            if must_propagate(error, runner.title, part.q.device):
                raise
            self.results.failures[runner] = one_line(error)
            return math.inf
        self._left -= seconds * (repeats + untimed)
        return seconds


def _seconds(
    run: Callable[[AttentionInputs], Tensor],
    call: AttentionInputs,
    repeats: int,
    untimed: int,
    lead: float,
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


def _cut(call: AttentionInputs, work: float) -> AttentionInputs:
    """About this much of the call: fewer heads, and if one is too much, fewer queries."""
    if call.work <= work:
        return call
    groups = call.k.shape[1] * work / call.work
    part = call.part(slice(0, max(1, int(groups)) * call.gqa_ratio))
    if groups >= 1 or call.pattern is not None:  # a pattern may be tied to the lengths
        return part
    share = math.sqrt(groups) if call.causal else groups
    rows = slice(0, math.ceil(call.seqlen_q * share / 128) * 128)
    keys = rows if call.causal else slice(None)
    mask = None if part.mask is None else part.mask[:, :, rows, keys]
    q, k, v = part.q[:, :, rows], part.k[:, :, keys], part.v[:, :, keys]
    return replace(part, q=q, k=k, v=v, mask=mask, layout=None)
