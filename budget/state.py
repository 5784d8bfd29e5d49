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
#: Where not every call can be verified, one in this many is.
_VERIFY_INTERVAL = 8


class LayerState:
    """Keep one for each layer. It only saves time: the ceiling holds without it too."""

    def __init__(self, permutation_lifetime: int = PERMUTATION_LIFETIME, number: int = 0) -> None:
        """`number` spreads the layers' periodic verification over the steps."""
        self.permutation_lifetime, self._number = permutation_lifetime, number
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
        self._has_headroom = False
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
        planned, self.planned, ceiling = self.planned, [], self._quality.ceiling
        is_close = self._quality is not Quality.EXACT and max(estimate.errors) > ceiling / 2
        self._has_headroom = not (self.is_suspect or is_close)
        is_far_off = planned and estimate.usable and estimate.mean > FAR_OFF * ceiling
        if estimate.usable and not (is_far_off and self.permutations.give_up()):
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
        elif head in self.sensitivity:
            # A dense head shows nothing, so it is let back in by degrees.
            self.sensitivity[head] *= 0.9

    @property
    def is_due_for_verification(self) -> bool:
        """In its turn, and always unless the GPU's last verdict was well within the ceiling."""
        is_its_turn = (self.calls + self._number) % _VERIFY_INTERVAL == 0
        return is_its_turn or not self._has_headroom or bool(self.precision)

    @property
    def is_backing_off(self) -> bool:
        return self.calls < self._retry_at

    def back_off(self) -> None:
        """Sparsity did not pay. Leave it untried for some calls, twice as many each time."""
        self.sensitivity.clear()
        self.permutations.forget()
        self._retry_at = self.calls + self._backoff
        self._backoff *= 2
