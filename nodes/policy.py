"""What the node's inputs allow for one call: a pattern, the error budget, or dense only."""

from dataclasses import dataclass, replace

from ..core.choices import Choice, Quality, parse
from ..core.inputs import AttentionInputs
from ..dispatch.priority import sparsifies
from ..patterns import TopK
from .method import Method, Place
from .settings import Settings, parse_layers

OUTSIDE_THE_WINDOW = "outside the sparse steps"


@dataclass(frozen=True)
class Ruling:
    call: AttentionInputs
    may_sparsify: bool = False
    why_dense: str | None = None


class Policy:
    def __init__(self, settings: Settings, method: Method | None) -> None:
        self.choice = parse(Choice, settings.backend)
        self.quality = parse(Quality, settings.quality)
        self._method = method
        self._fixed = TopK(settings.density) if 0 < settings.density < 1 else None
        self._budgets = settings.density == 0 and sparsifies(self.choice, self.quality)
        self._scheduled = method is None or method.scheduled
        self._min_tokens = settings.min_tokens if self._scheduled else 0
        self._dense_layers = parse_layers(settings.dense_layers)

    @property
    def sets_sparsity(self) -> bool:
        """Whether the user has, so that the ceiling does not bound the error."""
        return self._method is not None or self._fixed is not None

    def is_long(self, call: AttentionInputs) -> bool:
        return min(call.seqlen_q, call.seqlen_k) >= self._min_tokens

    def may_ever_be_sparse(self, call: AttentionInputs) -> bool:
        return (self.sets_sparsity or self._budgets) and self.is_long(call)

    def rule(
        self, call: AttentionInputs, place: Place, in_window: bool, may_approximate: bool
    ) -> Ruling:
        if not (self.sets_sparsity or self._budgets):
            return Ruling(call)
        if not self.is_long(call):
            return Ruling(call, why_dense="below min_tokens")
        if self._scheduled and not in_window:
            return Ruling(call, why_dense=OUTSIDE_THE_WINDOW)
        if any(place.layer in layers for layers in self._dense_layers):
            return Ruling(call, why_dense="in dense_layers")
        if not may_approximate:
            return Ruling(call, why_dense="required by the model")
        if call.layout is not None and not call.layout.tokens:
            return Ruling(call, why_dense="text, audio or cross-attention")
        if self._method is not None:
            pattern = self._method.pattern(call, place)
            if isinstance(pattern, str):
                return Ruling(call, why_dense=pattern)
            return Ruling(replace(call, pattern=pattern))
        if self._fixed is not None:
            return Ruling(replace(call, pattern=self._fixed, binding=False))
        return Ruling(call, may_sparsify=True)
