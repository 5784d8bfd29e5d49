"""What earlier calls of one layer showed."""

from ..core.choices import Quality
from ..core.inputs import AttentionInputs
from ..dispatch.context import Verdict

#: Calls of a layer that stay dense after its first plan that did not pay.
_FIRST_PAUSE = 5
#: Where not every call can be verified, one in this many is.
_VERIFY_INTERVAL = 8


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


class LayerState:
    """Keep one for each layer. It only saves time: the ceiling holds without it too."""

    def __init__(self, number: int = 0, of_all_layers: Backoff | None = None) -> None:
        """`number` spreads the layers' periodic verification over the steps. `of_all_layers` counts
        until any layer's plan has paid, so that a model where none does is soon left dense."""
        self._number, self._of_all_layers = number, of_all_layers
        self._parts: dict[int, LayerState] = {}
        self._start(None, Quality.EXACT)

    def _start(self, shape: object, quality: Quality) -> None:
        self._shape, self._quality = shape, quality
        self.calls = 0
        #: Heads that need higher precision than the call's quality allows. They run dense.
        self.precision: dict[int, Quality] = {}
        #: Whether the GPU repaired something in the last call, whose cause the next must find.
        self.is_suspect = False
        self._has_headroom = False
        self._backoff = Backoff(_FIRST_PAUSE)

    def part(self, first_head: int) -> "LayerState":
        """For a caller that computes the layer's heads in groups."""
        return self._parts.setdefault(first_head, LayerState())

    def begin(self, call: AttentionInputs) -> None:
        """Count a call. Another shape or quality starts afresh."""
        shape = (call.q.shape[1:], call.seqlen_k)
        if (shape, call.quality) != (self._shape, self._quality):
            self._start(shape, call.quality)
        self.calls += 1

    @property
    def seed(self) -> int:
        """Each call of each layer samples other rows."""
        return self.calls + self._number

    def settle(self, verdicts: list[Verdict]) -> Verdict:
        """Take in the GPU's verdicts on the parts of the last call. The first speaks for it."""
        self.is_suspect = any(verdict.is_suspect for verdict in verdicts)
        is_close = verdicts[0].estimate.worst > self._quality.ceiling / 2 > 0
        self._has_headroom = not (self.is_suspect or is_close)
        return verdicts[0]

    @property
    def is_due_for_verification(self) -> bool:
        """In its turn, and always unless the GPU's last verdict was well within the ceiling."""
        return self.seed % _VERIFY_INTERVAL == 0 or not self._has_headroom or bool(self.precision)

    def backs_off(self) -> bool:
        """Whether to leave this call dense without planning it. Ask once for each call."""
        shared = self._of_all_layers
        if self._backoff.skips_a_call():
            return True
        return shared is not None and not shared.has_paid and shared.skips_a_call()

    def record_plan(self, paid: bool) -> None:
        self._backoff.record(paid)
        if self._of_all_layers is not None:
            self._of_all_layers.record(paid)
