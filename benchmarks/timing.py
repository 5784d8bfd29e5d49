"""Time whole calls side by side."""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.clock import Clock
from ..core.device import wait_for
from ..core.problem import one_line

Contender = Callable[[], Tensor]
#: The error of each head in a named contender's result.
Judge = Callable[[str, Tensor], list[float]]
_ROUNDS = 3
#: A GPU at its power limit sets its clocks by the recent past, so each contender first runs
#: untimed for as long again. Otherwise it would inherit the clocks of the one before it.
_MILLISECONDS_A_ROUND = 200


@dataclass(frozen=True)
class Result:
    milliseconds: float
    error: float
    worst_head: float
    peak_bytes: int  # above what was allocated before the call, so the output counts; 0 on a CPU


def benchmark(contenders: dict[str, Contender], errors_of: Judge) -> dict[str, Result]:
    """The median of a few rounds, each in another order."""
    checks, repeats, on_gpu = {}, {}, torch.cuda.is_available()
    for name, contender in contenders.items():
        try:
            errors = errors_of(name, contender())  # this call also compiles
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            repeats[name] = math.ceil(_MILLISECONDS_A_ROUND / _time(contender, 1))
            checks[name] = (
                statistics.fmean(errors),
                max(errors),
                torch.cuda.max_memory_allocated() - before,
            )
        except Exception as failure:
            print(f"  {name} is left out: {one_line(failure)}")
    times: dict[str, list[float]] = {name: [] for name in checks}
    shuffler = random.Random(0)
    for _ in range(_ROUNDS):
        for name in shuffler.sample(list(checks), len(checks)):
            times[name].append(_time(contenders[name], repeats[name], untimed=repeats[name]))
    return {name: Result(statistics.median(times[name]), *checks[name]) for name in checks}


def _time(contender: Contender, repeats: int, untimed: int = 0) -> float:
    clock, device = Clock(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    wait_for(device)
    for _ in range(untimed):
        contender()
    with clock.timing(device):
        for _ in range(repeats):
            contender()
    return 1000 * clock.seconds() / repeats
