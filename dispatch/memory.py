"""What earlier calls of one layer showed."""

from collections.abc import Hashable

from ..core.choices import Quality
from ..core.inputs import AttentionInputs
from ..patterns.permutations import PermutationCache
from .allocation import sensitivity_of
from .estimator import ErrorEstimate

#: How far a head's hardness moves towards a new reading. A sample more often misses a head's worst
#: rows than it hits too many, so bad news counts for more.
_RISE, _FALL = 0.7, 0.25
_FIRST_BACKOFF = 6


class Memory:
    """Keep one for each layer. It only saves time, since every result is checked anew."""

    def __init__(self) -> None:
        self._start(None)

    def _start(self, shape: object) -> None:
        self._shape = shape
        self.calls = 0
        self.sensitivity: dict[int, float] = {}
        #: Heads that need finer arithmetic than the call's quality allows. They run dense.
        self.precision: dict[int, Quality] = {}
        self.orders = PermutationCache()
        self._retry_at, self._backoff = 0, _FIRST_BACKOFF
        self._was_at_ease: dict[Hashable, bool] = {}
        self._is_at_ease: dict[Hashable, bool] = {}

    def begin(self, call: AttentionInputs) -> None:
        """Count a call. Another shape or quality starts afresh."""
        if (
            shape := (call.heads, call.seqlen_q, call.seqlen_k, call.head_dim, call.quality)
        ) != self._shape:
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

    def learn(self, head: int, density: float, estimate: ErrorEstimate) -> None:
        if density < 1:
            seen = sensitivity_of(estimate.errors[head] + estimate.stderrs[head], density)
            known = self.sensitivity.get(head, seen)
            self.sensitivity[head] = known + (_RISE if seen > known else _FALL) * (seen - known)
        elif (
            head in self.sensitivity
        ):  # a dense head shows nothing, so it is let back in by degrees
            self.sensitivity[head] *= 0.9

    @property
    def is_backing_off(self) -> bool:
        return self.calls < self._retry_at

    def rest(self) -> None:
        """Sparsity did not pay. Leave it untried for some calls, twice as many each time."""
        self.sensitivity.clear()
        self.orders.forget()
        self._retry_at = self.calls + self._backoff
        self._backoff *= 2
