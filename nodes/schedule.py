"""Which step an evaluation of the model belongs to, and whether that step may be sparse."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .settings import Settings

#: Samplers and `percent_to_sigma` reach the same noise level by different arithmetic.
_ROUNDING = 1 + 1e-4
#: These finish a step with an evaluation at the noise level at which the next step starts.
_CORRECTING = ("heun", "heunpp2", "exp_heun_2_x0", "exp_heun_2_x0_sde")


class Schedule:
    """The window goes by noise level, so it means the same with few steps or split samplers."""

    def __init__(
        self,
        settings: Settings,
        percent_to_sigma: Callable[[float], Any],
        sigmas: Sequence[float] = (),
        sampler: Any = None,
    ) -> None:
        start, end = settings.sparse_start, settings.sparse_end
        self._highest = float(percent_to_sigma(start)) * _ROUNDING if start else float("inf")
        self._lowest = float(percent_to_sigma(end)) * _ROUNDING if end < 1 else -1.0
        self._starts = list(sigmas[:-1])
        self._falls = all(a >= b for a, b in itertools.pairwise(sigmas))
        name = getattr(getattr(sampler, "sampler_function", None), "__name__", "")
        self._corrects = name.removeprefix("sample_") in _CORRECTING

    @property
    def steps(self) -> int:
        return max(1, len(self._starts))

    def locate(self, sigma: float | None, previous: float | None) -> tuple[int, bool]:
        """The step of an evaluation after one at `previous`, and whether it may be sparse."""
        step = 0
        if sigma is None:
            return step, True
        if self._starts and self._falls:
            is_correction = self._corrects and previous is not None and previous > sigma * _ROUNDING
            reach = sigma * _ROUNDING if is_correction else sigma / _ROUNDING
            step = max(0, sum(start >= reach for start in self._starts) - 1)
            sigma = self._starts[step]
        elif self._starts:  # unsampling
            step = min(range(self.steps), key=lambda each: abs(self._starts[each] - sigma))
        return step, self._lowest < sigma <= self._highest
