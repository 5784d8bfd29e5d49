"""Which of a run's steps may be sparse, and which come too early for that to be as usual."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..patterns.checks import is_count

#: Whether a step begins at or after this share of the schedule. Hosts differ only in this.
HasReached = Callable[[int, float], bool]


@dataclass(frozen=True)
class Window(Container[int]):
    """Holds the steps from the share `start` of the schedule to the share `end`."""

    start: float
    end: float
    has_reached: HasReached

    def __contains__(self, step: Any) -> bool:
        return self.has_reached(step, self.start) and not self.has_reached(step, self.end)

    def is_early(self, step: int) -> bool:
        return not self.has_reached(step, self.start)


def are_steps(steps: Container[int], count: int | None = None) -> bool:
    if not isinstance(steps, Container) or isinstance(steps, str | bytes):
        return False
    some = [*steps[:1], *steps[-1:]] if isinstance(steps, range) else steps
    return not isinstance(some, Iterable) or all(
        is_count(step, least=0) and step < (count or math.inf) for step in some
    )


def window_of_a_session(
    shares: tuple[float, float],
    given: Mapping[str, Any],
    steps: int | None,
    sparse_steps: Container[int] | None,
) -> Container[int] | None:
    """The steps that may be sparse, or None for all. `given` are the caller's own settings."""
    if sparse_steps is not None:
        if not are_steps(sparse_steps):
            raise ValueError(f"sparse_steps must be such as range(2, 50), not {sparse_steps!r}.")
        return sparse_steps
    if steps is not None:
        return Window(*shares, lambda step, share: step >= share * steps - 1e-9)
    for name, no_limit in (("sparse_start", 0), ("sparse_end", 1)):
        if given.get(name, no_limit) != no_limit:
            raise ValueError(f"{name} is a share of the steps, so it needs steps or sparse_steps.")
    return None
