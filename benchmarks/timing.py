"""Time whole calls side by side."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.problem import one_line

Contender = Callable[[], Tensor]
_ROUNDS = 3
_MILLISECONDS_A_ROUND = 120


@dataclass(frozen=True)
class Result:
    milliseconds: float
    error: float
    peak_bytes: int  # above what was allocated before the call, so the output counts


def race(
    contenders: dict[str, Contender], error_of: Callable[[str, Tensor], float]
) -> dict[str, Result]:
    """The median of a few rounds, taken in turn so that all meet the same heat and clocks."""
    checks, repeats = {}, {}
    for name, contender in contenders.items():
        try:
            error = error_of(name, contender())  # this call also compiles
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            repeats[name] = max(1, round(_MILLISECONDS_A_ROUND / _time(contender, 1)))
            checks[name] = (error, torch.cuda.max_memory_allocated() - before)
        except Exception as failure:
            print(f"  {name} is left out: {one_line(failure)}")
    rounds = [
        {name: _time(contenders[name], repeats[name]) for name in checks} for _ in range(_ROUNDS)
    ]
    return {
        name: Result(statistics.median(times[name] for times in rounds), *checks[name])
        for name in checks
    }


def _time(contender: Contender, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        contender()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats
