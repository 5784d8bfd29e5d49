"""Tell the step and the layer of each call, which ComfyUI does not."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..session.settings import Place, Settings

#: Samplers and `percent_to_sigma` reach the same noise level by different arithmetic.
_ROUNDING = 1 + 1e-4
#: These finish a step with a forward pass at the noise level at which the next step starts.
_CORRECTING = ("heun", "heunpp2", "exp_heun_2_x0", "exp_heun_2_x0_sde")


@dataclass
class _Pass:
    """One run through the model's blocks."""

    sigmas: Tensor | None
    uuids: object
    sigma: float | None
    step: int
    #: How many calls of each kind there have been.
    calls: Counter[Hashable] = field(default_factory=Counter)
    #: The number of blocks of each type, in the order in which the types were met.
    _blocks: dict[object, int] = field(default_factory=dict)

    def block(self, options: dict[str, Any]) -> int:
        """The block's place in the whole model, for one that numbers its blocks."""
        self._blocks.setdefault(options.get("block_type"), options["total_blocks"])
        layer: int = options["block_index"]  # it restarts for each type of block
        for kind, count in self._blocks.items():
            if kind == options.get("block_type"):
                break
            layer += count
        return layer


class _Local(threading.local):
    """Each GPU of a run has a thread."""

    last: _Pass | None = None


class Position:
    def __init__(self, sigmas: Sequence[float] = (), sampler: Any = None) -> None:
        self._starts = list(sigmas[:-1])
        self._falls = all(a >= b for a, b in itertools.pairwise(sigmas))
        name = getattr(getattr(sampler, "sampler_function", None), "__name__", "")
        self._corrects = name.removeprefix("sample_") in _CORRECTING
        self._local = _Local()
        self._read: tuple[Tensor | None, float | None] = (None, None)
        self.steps = max(1, len(self._starts))

    def sparse_steps(
        self, settings: Settings, percent_to_sigma: Callable[[float], Any]
    ) -> set[int]:
        """The window goes by noise level, so it means the same with few steps or split samplers."""
        start, end = settings.sparse_start, settings.sparse_end
        highest = float(percent_to_sigma(start)) * _ROUNDING if start else float("inf")
        lowest = float(percent_to_sigma(end)) * _ROUNDING if end < 1 else -1.0
        inside = {step for step, sigma in enumerate(self._starts) if lowest < sigma <= highest}
        return inside if self._starts else {0}

    def read_sigma(self, sigmas: Tensor | None) -> float | None:
        """This waits for the GPU, which costs least before the model starts. The value is kept."""
        read = self._read
        if read[0] is not sigmas:
            read = self._read = (sigmas, None if sigmas is None else float(sigmas.max()))
        return read[1]

    def locate(
        self, kind: Hashable, is_long: bool, options: dict[str, Any]
    ) -> tuple[Place, Hashable]:
        """A call's place, and what tells it from the other calls of its kind in a step.

        ComfyUI makes new `sigmas` for each forward pass, and new `uuids` for each batch of it.
        """
        now, sigmas, uuids = self._local.last, options.get("sigmas"), options.get("uuids")
        if now is None or now.sigmas is not sigmas:
            sigma = self.read_sigma(sigmas)
            now = _Pass(sigmas, uuids, sigma, self._step_at(sigma, now.sigma if now else None))
        elif now.uuids is not uuids or uuids is sigmas is None:
            now = _Pass(sigmas, uuids, now.sigma, now.step)
        self._local.last = now

        layer = number = now.calls[kind]
        now.calls[kind] += 1
        if "total_blocks" in options and "block_index" in options:
            layer = now.block(options)
        elif is_long:
            layer = now.calls["long"]
            now.calls["long"] += 1
        place = Place(now.step, self.steps, layer, options)
        return place, (number, str(options.get("cond_or_uncond")))

    def _step_at(self, sigma: float | None, previous: float | None) -> int:
        """The step of a forward pass after one at `previous`."""
        if sigma is None or not self._starts:
            return 0
        if not self._falls:  # unsampling
            return min(range(self.steps), key=lambda each: abs(self._starts[each] - sigma))
        is_correction = self._corrects and previous is not None and previous > sigma * _ROUNDING
        reach = sigma * _ROUNDING if is_correction else sigma / _ROUNDING
        return max(0, sum(start >= reach for start in self._starts) - 1)
