"""What earlier calls of one layer showed."""

from collections.abc import Hashable

from ..core.call import Call
from ..core.choices import Quality
from ..patterns.orders import Orders
from .allocation import hardness_of
from .sample import Reading

#: How far a head's hardness moves towards a new reading. A sample more often misses a head's worst
#: rows than it hits too many, so bad news counts for more.
_RISE, _FALL = 0.7, 0.25
_FIRST_REST = 6


class Memory:
    """Keep one for each layer. It only saves time, since every result is checked anew."""

    def __init__(self) -> None:
        self._start(None)

    def _start(self, shape: object) -> None:
        self._shape = shape
        self.calls = 0
        self.hardness: dict[int, float] = {}
        #: Heads that need finer arithmetic than the call's quality allows. They run dense.
        self.finer: dict[int, Quality] = {}
        self.orders = Orders()
        self._retry_at, self._rest = 0, _FIRST_REST
        self._was_at_ease: dict[Hashable, bool] = {}
        self._is_at_ease: dict[Hashable, bool] = {}

    def begin(self, call: Call) -> None:
        """Count a call. Another shape or quality starts afresh."""
        if (shape := (call.heads, call.queries, call.keys, call.dim, call.quality)) != self._shape:
            self._start(shape)
        self.calls += 1
        self._was_at_ease |= self._is_at_ease
        self._is_at_ease = {}

    def note_ease(self, key: Hashable, at_ease: bool) -> None:
        """Whether a check of this call, which may have several, was well within its limits."""
        self._is_at_ease[key] = at_ease and self._is_at_ease.get(key, True)

    @property
    def is_at_ease(self) -> bool:
        """Whether every check of this call that has been read was."""
        return all(self._is_at_ease.values())

    def was_at_ease(self, key: Hashable, if_unknown: bool = False) -> bool:
        return self._was_at_ease.get(key, if_unknown)

    def learn(self, head: int, density: float, reading: Reading) -> None:
        if density < 1:
            seen = hardness_of(reading.errors[head] + reading.doubts[head], density)
            known = self.hardness.get(head, seen)
            self.hardness[head] = known + (_RISE if seen > known else _FALL) * (seen - known)
        elif head in self.hardness:  # a dense head shows nothing, so it is let back in by degrees
            self.hardness[head] *= 0.9

    @property
    def is_resting(self) -> bool:
        return self.calls < self._retry_at

    def rest(self) -> None:
        """Sparsity did not pay. Leave it untried for some calls, twice as many each time."""
        self.hardness.clear()
        self.orders.forget()
        self._retry_at = self.calls + self._rest
        self._rest *= 2
