"""What earlier calls of one layer showed."""

from ..core.choices import Precision
from ..core.inputs import AttentionInputs

#: Calls of a layer that stay dense after its first plan that did not pay.
_FIRST_PAUSE = 5
#: To redo more than this share of the heads costs more than the coarser arithmetic saves.
_MOST_REDONE = 1 / 3


class Backoff:
    """After each plan that does not pay, some calls are left dense: thrice as many each time."""

    def __init__(self, first_pause: int = 1) -> None:
        self.has_paid = False
        self._left, self._next_pause = 0, first_pause

    def skips_a_call(self) -> bool:
        self._left -= 1
        return self._left >= 0

    def record(self, paid: bool) -> None:
        self.has_paid |= paid
        if not paid:
            self._left, self._next_pause = self._next_pause, 3 * self._next_pause + 1


#: By whether the step is early: a plan that does not pay there may well pay later.
Backoffs = dict[bool, Backoff]


def backoffs(first_pause: int = 1) -> Backoffs:
    return {is_early: Backoff(first_pause) for is_early in (False, True)}


class LayerState:
    """Keep one for each layer. It only saves time: the ceiling holds without it too."""

    def __init__(self, number: int = 0, of_all_layers: Backoffs | None = None) -> None:
        """Layers of another `number` sample other rows. `of_all_layers` counts until any layer's
        plan has paid, so that a model where none does is soon left dense."""
        self._number, self._of_all_layers = number, of_all_layers
        self._parts: dict[int, LayerState] = {}
        self._start(None)

    def _start(self, kind: object) -> None:
        self._kind, self._backoffs = kind, backoffs(_FIRST_PAUSE)
        #: Each call of each layer samples other rows.
        self.seed = self._number
        #: The coarsest arithmetic that has been worth trying for its dense calls.
        self.precision = Precision.FP4
        #: Whether the GPU repaired something in the last call, whose cause the next must find.
        self.is_suspect = False
        #: Whether heads have missed their limit, and the backend was found not to be at fault.
        self.has_hard_heads = False
        #: Whether heads of a planned call were redone, so that later plans must leave more room.
        self.has_missed_a_plan = False

    def part(self, first_head: int) -> "LayerState":
        """For a caller that computes the layer's heads in groups."""
        return self._parts.setdefault(first_head, LayerState())

    def begin(self, call: AttentionInputs, ceiling: float) -> None:
        """Count a call. Another shape or ceiling starts afresh."""
        if (kind := (call.q.shape[1:], call.seqlen_k, ceiling)) != self._kind:
            self._start(kind)
        self.seed += 1

    def backs_off(self, is_early: bool) -> bool:
        """Whether to leave this call dense without planning it. Ask once for each call."""
        shared = self._of_all_layers[is_early] if self._of_all_layers else None
        if self._backoffs[is_early].skips_a_call():
            return True
        return shared is not None and not shared.has_paid and shared.skips_a_call()

    def record_plan(self, is_early: bool, paid: bool) -> None:
        self._backoffs[is_early].record(paid)
        if self._of_all_layers is not None:
            self._of_all_layers[is_early].record(paid)

    def record_misses(self, share: float, precision: Precision) -> None:
        """This share of the heads was redone, since that precision was too coarse for them."""
        self.is_suspect |= not self.has_hard_heads
        if self.has_hard_heads and share > _MOST_REDONE:
            self.precision = Precision.INT8 if precision < Precision.INT8 else Precision.FULL
