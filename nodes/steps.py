"""Place a ComfyUI sampler's steps within the whole schedule, which several may share."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..session.schedule import ROUNDING, Schedule
from ..session.settings import Settings
from ..session.window import Window

#: These finish a step with a forward pass at the noise level at which the next step starts.
_CORRECTING = ("heun", "heunpp2", "exp_heun_2_x0", "exp_heun_2_x0_sde")
#: In how many parts a schedule's length is searched for a noise level.
_RESOLUTION = 10_000

PercentToSigma = Callable[[float], Any]


class Steps:
    """One sampler's steps, numbered within the whole schedule."""

    def __init__(
        self,
        percent_to_sigma: PercentToSigma,
        sigmas: Tensor | None = None,
        sampler: Any = None,
        adds_noise: bool = True,
    ) -> None:
        """A sampler that adds no noise continues the schedule of another."""
        levels = [] if sigmas is None else sigmas.tolist()
        name = getattr(getattr(sampler, "sampler_function", None), "__name__", "")
        self._schedule = Schedule(levels, corrects=name.removeprefix("sample_") in _CORRECTING)
        self._percent_to_sigma, starts = percent_to_sigma, self._schedule.starts
        levels = starts + levels[-1:]
        before = after = 0
        if sigmas is not None and starts and _falls(levels) and (levels[-1] or not adds_noise):
            before, after = _around_slice(sigmas) or _around_copy(levels, percent_to_sigma)
        self.current = 0 if adds_noise else before
        self.own = range(self.current, self.current + max(1, len(starts)))
        self.total = self.own.stop + after
        self._sigmas: Tensor | None = None

    def window(self, settings: Settings) -> Window:
        """It goes by noise level, so it means the same with few steps or split samplers."""
        starts, first = self._schedule.starts, self.own.start
        if not starts:  # calls outside a sampler have no noise level
            return Window(0, 1, lambda _, share: share == 0)
        shares = (settings.sparse_start, settings.sparse_end)
        levels = {x: float(self._percent_to_sigma(x)) for x in shares} | {0: math.inf, 1: -1.0}
        return Window(
            *shares, lambda step, share: starts[step - first] / (1 + ROUNDING) <= levels[share]
        )

    def begin_pass(self, sigmas: Tensor) -> None:
        """This waits for the GPU, which costs least before the model starts. The passes of one
        stage, such as those for skip-layer guidance or context windows, share their tensor."""
        if sigmas is not self._sigmas:
            self._sigmas = sigmas
            self.current = self.own.start + self._schedule.follow(float(sigmas.max()))


def _falls(levels: Sequence[float]) -> bool:
    return all(a >= b for a, b in itertools.pairwise(levels))


def _around_slice(sigmas: Tensor) -> tuple[int, int] | None:
    """The steps before and after these. KSampler (Advanced) and SplitSigmas slice the schedule,
    so all of it is still in the tensor's storage."""
    whole = sigmas.new_empty(0).set_(sigmas.untyped_storage()).tolist()
    if len(whole) == len(sigmas) or sigmas.stride() != (1,) or whole[-1] or not _falls(whole):
        return None
    before = int(sigmas.storage_offset())
    return before, len(whole) - before - len(sigmas)


def _around_copy(levels: Sequence[float], percent_to_sigma: PercentToSigma) -> tuple[int, int]:
    """The same, if the rest of the schedule goes at the pace of this part."""

    def progress(sigma: float) -> int:
        return bisect.bisect_left(
            range(_RESOLUTION), -sigma, key=lambda n: -float(percent_to_sigma(n / _RESOLUTION))
        )

    start, end = progress(levels[0]), progress(levels[-1])
    pace = (end - start) / (len(levels) - 1)
    return (round(start / pace), round((_RESOLUTION - end) / pace)) if pace >= 1 else (0, 0)
