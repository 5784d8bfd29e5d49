"""Tell the step of each forward pass, which ComfyUI does not."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..session.settings import Settings

#: Samplers and `percent_to_sigma` reach the same noise level by different arithmetic.
_ROUNDING = 1 + 1e-4
#: These finish a step with a forward pass at the noise level at which the next step starts.
_CORRECTING = ("heun", "heunpp2", "exp_heun_2_x0", "exp_heun_2_x0_sde")
#: In how many parts a schedule's length is searched for a noise level.
_RESOLUTION = 10_000

PercentToSigma = Callable[[float], Any]


class Steps:
    """One sampler's steps, numbered within the whole schedule.

    The sampler's callback narrows a forward pass down to two steps. Its sigma decides between
    them, if the sampler has several stages: detail nodes tell the model an altered one.
    """

    def __init__(
        self,
        percent_to_sigma: PercentToSigma,
        sigmas: Tensor | None = None,
        sampler: Any = None,
        adds_noise: bool = True,
    ) -> None:
        """A sampler that adds no noise continues the schedule of another."""
        levels = [] if sigmas is None else sigmas.tolist()
        self._percent_to_sigma, self._starts = percent_to_sigma, levels[:-1]
        self._falls = _falls(levels)
        name = getattr(getattr(sampler, "sampler_function", None), "__name__", "")
        self._corrects = name.removeprefix("sample_") in _CORRECTING
        before = after = 0
        if sigmas is not None and self._starts and self._falls and (levels[-1] or not adds_noise):
            before, after = _around_slice(sigmas) or _around_copy(levels, percent_to_sigma)
        self._first = 0 if adds_noise else before
        self.own = range(self._first, self._first + max(1, len(self._starts)))
        self.total = self.own.stop + after
        self.current = self._first
        self._sigmas: Tensor | None = None
        #: The last sigma without its alteration, and that of the first pass over the schedule's.
        self._level = self._alteration = 0.0
        #: The callback's last step, how many it has told of, and the stages since then.
        self._told, self._done, self._stages = -1, 0, 0
        self._has_one_stage = False

    def window(self, settings: Settings) -> set[int]:
        """It goes by noise level, so it means the same with few steps or split samplers."""
        start, end = settings.sparse_start, settings.sparse_end
        highest = float(self._percent_to_sigma(start)) * _ROUNDING if start else float("inf")
        lowest = float(self._percent_to_sigma(end)) * _ROUNDING if end < 1 else -1.0
        starts = enumerate(self._starts, self._first)
        inside = {step for step, sigma in starts if lowest < sigma <= highest}
        return inside if self._starts else {0}

    def following(self, callback: Callable[..., Any] | None) -> Callable[..., Any]:
        """The sampler's callback, which comes in each step, after its first stage or its last."""

        def follow(step: int, *args: Any, **kwargs: Any) -> Any:
            if step != self._told and self._starts:
                self._has_one_stage = self._done > 0 and self._stages == 1
                # A cache may run the sampler again.
                self._told, self._done, self._stages = step, (self._done + 1) % len(self._starts), 0
            return callback and callback(step, *args, **kwargs)

        return follow

    def begin_pass(self, sigmas: Tensor) -> None:
        """This waits for the GPU, which costs least before the model starts. The passes of one
        stage, such as those for skip-layer guidance or context windows, share their tensor."""
        if sigmas is self._sigmas or not self._starts:
            return
        sigma, previous = float(sigmas.max()), self._level
        self._alteration = self._alteration or sigma / (self._starts[0] or sigma or 1)
        self._sigmas, self._level = sigmas, sigma / (self._alteration or 1)
        self._stages += 1
        step = self._step_at(self._level, previous)
        if self._done:
            step = max(step, self._done if self._has_one_stage else self._done - 1)
            step = min(step, self._done)
        self.current = self._first + step

    def _step_at(self, sigma: float, previous: float) -> int:
        """The step of a forward pass after one at `previous`."""
        starts = self._starts
        if not self._falls:  # unsampling
            return min(range(len(starts)), key=lambda each: abs(starts[each] - sigma))
        is_correction = self._corrects and previous > sigma * _ROUNDING
        reach = sigma * _ROUNDING if is_correction else sigma / _ROUNDING
        return max(0, sum(start >= reach for start in starts) - 1)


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
