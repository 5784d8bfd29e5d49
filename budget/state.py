"""What earlier calls of one layer showed."""

from dataclasses import replace

from ..core.choices import Quality
from ..core.inputs import AttentionInputs
from ..dispatch.context import Verdict
from ..dispatch.estimator import ErrorEstimate
from ..patterns.permutations import PermutationCache
from .allocation import sensitivity_of

#: How many calls of a layer one grouping of its tokens is used for.
PERMUTATION_LIFETIME = 4
#: A miss by this multiple of the ceiling is more than a sample's scatter.
FAR_OFF = 1.25
#: How far a head's sensitivity moves towards a new estimate. A sample more often misses a head's
#: worst rows than it hits too many, so bad news counts for more.
_RISE, _FALL = 0.7, 0.25
_FIRST_BACKOFF = 6


class LayerState:
    """Keep one for each layer. It only saves time, since every result is verified anew."""

    def __init__(self, permutation_lifetime: int = PERMUTATION_LIFETIME) -> None:
        self.permutation_lifetime = permutation_lifetime
        self._parts: dict[int, LayerState] = {}
        self._start(None, Quality.EXACT)

    def _start(self, shape: object, quality: Quality) -> None:
        self._shape, self._quality = shape, quality
        self.calls = 0
        self.sensitivity: dict[int, float] = {}
        #: Heads that need higher precision than the call's quality allows. They run dense.
        self.precision: dict[int, Quality] = {}
        self.permutations = PermutationCache()
        #: Whether the GPU repaired something in the last call, whose cause the next must find.
        self.is_suspect = False
        #: The densities of the last call's heads, while its verdict is unread.
        self.planned: list[float] = []
        self._retry_at, self._backoff = 0, _FIRST_BACKOFF

    def part(self, first_head: int) -> "LayerState":
        """For a caller that computes the layer's heads in groups."""
        return self._parts.setdefault(first_head, LayerState(self.permutation_lifetime))

    def begin(self, call: AttentionInputs) -> None:
        """Count a call. Another shape or quality starts afresh."""
        shape = (call.heads, call.seqlen_q, call.seqlen_k, call.head_dim)
        if (shape, call.quality) != (self._shape, self._quality):
            self._start(shape, call.quality)
        self.calls += 1
        self.permutations.begin(self.permutation_lifetime)

    def settle(self, verdicts: list[Verdict]) -> ErrorEstimate | None:
        """Take in the GPU's verdicts on the last call, and estimate the error that it returned."""
        self.is_suspect = any(verdict.is_suspect for verdict in verdicts)
        estimate, recomputed = verdicts[0].estimate, verdicts[0].recomputed
        planned, self.planned = self.planned, []
        if planned and estimate.usable:
            ceiling = self._quality.ceiling
            if not (estimate.mean > FAR_OFF * ceiling and self.permutations.give_up()):
                for head, density in enumerate(planned):
                    self.learn(head, density, estimate)
        errors = [
            0.0 if redone else x for x, redone in zip(estimate.errors, recomputed, strict=True)
        ]
        return replace(estimate, errors=errors, finite=True) if estimate.exact_is_finite else None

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

    def back_off(self) -> None:
        """Sparsity did not pay. Leave it untried for some calls, twice as many each time."""
        self.sensitivity.clear()
        self.permutations.forget()
        self._retry_at = self.calls + self._backoff
        self._backoff *= 2
