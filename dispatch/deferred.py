"""Checks that are read later, by a caller who can redo the work, so that no call waits for them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from .estimator import ErrorEstimate
from .memory import Memory

#: A layer's check is put off only while its last one used no more than this share of the limits.
_AT_EASE = 0.75


@dataclass(frozen=True)
class Check:
    """What one backend's result for one layer is held to. It keeps no tensor of the call."""

    title: str
    #: The backend and the sort of call, as `Report.set_aside` knows them.
    key: Hashable
    memory: Memory
    most_mean: float
    most_head: float

    def passes(self, estimate: ErrorEstimate) -> bool:
        """Also tells the layer's memory whether its next check may wait."""
        mean, worst = estimate.mean + estimate.stderr, max(estimate.errors)
        strain = max(mean / self.most_mean, worst / self.most_head)
        self.memory.note_ease(self.key, estimate.usable and strain <= _AT_EASE)
        return estimate.usable and strain <= 1


@dataclass(frozen=True)
class Deferred:
    check: Check
    #: This waits for the GPU.
    read: Callable[[], ErrorEstimate]


@dataclass(frozen=True)
class Glance:
    """Asks for the cheapest check of a short call, which is left unread in `later`."""

    memory: Memory
    later: list[Deferred]
    #: Whether that will do for a layer that has never been checked.
    trusts_a_new_layer: bool
