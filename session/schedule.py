"""Tell a forward pass's step from its noise level, in any host.

Nothing is counted, so a sampler may start in the middle, repeat a step, or sample in pieces.
"""

import itertools
import math
from collections.abc import Sequence

from .settings import Settings
from .window import Window

#: Samplers and schedulers reach the same noise level by different arithmetic.
ROUNDING = 1e-4


class Schedule:
    """A pass is in the step that starts at its noise level, or else in the step that spans it."""

    def __init__(self, levels: Sequence[float], corrects: bool = False) -> None:
        """
        Args:
            levels: Where each step starts, and where the last one ends. No step starts at zero,
                with which some samplers pad the schedule.
            corrects: Whether a step ends with a pass at the next step's level, as Heun's does.
        """
        self._spans = [(start, end) for start, end in itertools.pairwise(levels) if start > 0]
        self.starts = [start for start, _ in self._spans]
        self._corrects, self._step, self._level = corrects, -1, 0.0
        #: The factor by which a detail node alters the level that the model is told.
        self._alteration = 1.0

    def follow(self, level: float) -> int:
        """The step of the sampler's next evaluation of the model."""
        is_correction = self._corrects and level < self._level * (1 - ROUNDING)
        self._level = level
        if self.starts and not is_correction:
            self._step = self._find(level)
        return max(self._step, 0)

    def _find(self, level: float) -> int:
        # A schedule that restarts has a level twice, so the search begins at the current step.
        steps = sorted(range(len(self.starts)), key=lambda step: step < self._step)
        for alteration, step in itertools.product((self._alteration, 1.0), steps):
            if math.isclose(level / alteration, self.starts[step], rel_tol=ROUNDING):
                self._alteration = alteration
                return step
        if self._step < 0:
            self._alteration = level / self.starts[0] or 1.0
        level /= self._alteration
        spanning = (x for x in steps if min(self._spans[x]) <= level <= max(self._spans[x]))
        # A level that is not the schedule's may be an altered one, so it skips no step.
        return min(next(spanning, len(steps) - 1), self._step + 1)


class OpenSchedule:
    """For a host that does not tell its schedule. Each lower level starts a step, and the window
    lies where it would in a flow model's schedule with this `shift`."""

    def __init__(self, settings: Settings, shift: float, steps: int | None = None) -> None:
        """`steps` rounds the window to the steps of such a schedule."""
        self._shift, self._steps = shift, steps
        self.starts: list[float] = []
        #: It answers for the steps so far.
        self.window = Window(settings.sparse_start, settings.sparse_end, self._has_reached)

    def has_ended(self, level: float) -> bool:
        """Whether a pass at this level belongs to the next run."""
        return bool(self.starts) and level > self.starts[-1]

    def follow(self, level: float) -> int:
        if level not in self.starts[-1:]:
            self.starts.append(level)
        return len(self.starts) - 1

    def _has_reached(self, step: int, share: float) -> bool:
        return self._progress(self.starts[step]) >= share

    def _progress(self, level: float) -> float:
        level = min(level, 1)
        # Timesteps are often whole numbers of thousandths.
        progress = min(1.002 - level / (self._shift - (self._shift - 1) * level), 1 - ROUNDING)
        return math.floor(progress * self._steps) / self._steps if self._steps else progress
