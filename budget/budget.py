"""Hold a call to its quality's ceiling, at the least density and precision that each head needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..core.choices import Choice, Quality
from ..core.inputs import AttentionInputs
from ..dispatch.autotune import Route, priority_for
from ..dispatch.context import DispatchContext, DispatchResult, Verdict
from ..dispatch.estimator import MARGINS, ErrorEstimate
from ..dispatch.loop import dispatch
from ..dispatch.priority import PriorityList
from ..dispatch.verify import HIGHER_PRECISION
from ..patterns.planner import Planner
from ..patterns.ranked import Ranked
from .state import LayerState

#: Plans aim at this share of the ceiling. The rest is for what their sample misses, and for 8 bits.
_AIM = 0.86
#: No head is planned above this multiple of the ceiling.
_HEAD_AIM = 1.2
#: What the label of a planned call ends with, unless the plan turns out to keep everything.
SPARSE = " sparse"


@dataclass(frozen=True)
class Sparsity:
    pattern: Ranked
    backends: PriorityList
    #: The mean density of the heads below which the pattern saves time.
    pays_below: float


class Budget:
    """One call's way to a result within the ceiling: plan, compute, verify, redo heads.

    A head that is not redone keeps its estimate, so no later sample can talk a miss away.
    """

    def __init__(
        self,
        call: AttentionInputs,
        context: DispatchContext,
        state: LayerState,
        route: Route,
        sparsity: Sparsity | None,
    ) -> None:
        self._call, self._context, self._state = call, context, state
        self._route, self._sparsity = route, sparsity
        self._heads = list(range(call.heads))
        self._quality = [state.precision.get(head, call.quality) for head in self._heads]
        self._sparse_heads: list[int] = []
        self._results: dict[int, DispatchResult] = {}
        self._out: Tensor | None = None
        self._estimate: ErrorEstimate | None = None

    def run(self) -> DispatchResult:
        sparse = self._sparse([head for head in self._heads if head not in self._state.precision])
        self._dense([head for head in self._heads if head not in self._results])
        # Only a first try may be left to the GPU.
        self._context, recomputed = replace(self._context, on_device=False), 0.0
        while redo := self._misses():
            self._context = replace(self._context, seed=self._context.seed + 1)
            self._dense(redo)
            recomputed += len(redo) / self._call.heads

        parts = [self._results[head] for head in self._heads]
        label = " and ".join(dict.fromkeys(part.label for part in parts))
        fallbacks = list(dict.fromkeys(why for part in (sparse, *parts) for why in part.fallbacks))
        density, verdicts = sparse.density, parts[0].verdicts
        if self._sparse_heads:
            settle = self._settlement()
            if density is not None:
                density = settle(density, recomputed)
            verdicts = tuple(_settled(verdict, settle) for verdict in verdicts)
        return DispatchResult(
            self._out, label, fallbacks, self._estimate, density, None, verdicts, recomputed
        )

    def _settlement(self) -> Callable[[float, float], float]:
        """Takes the planned heads' density and the share of heads that was redone. It records
        whether the plan paid, and gives the density of the whole call. It holds no tensors."""
        call, state = self._call, self._state
        assert self._sparsity is not None
        pays_below, planned = self._sparsity.pays_below, len(self._sparse_heads) / call.heads
        visual = 1.0 if call.layout is None else call.layout.tokens / call.seqlen_k

        def settle(density: float, recomputed: float) -> float:
            state.record_plan(paid=density + recomputed < pays_below)
            return 1 - (1 - density) * planned * visual**2

        return settle

    def _sparse(self, heads: list[int]) -> DispatchResult:
        """Plan and compute these heads, if that may pay and a backend can."""
        sparsity, ceiling = self._sparsity, self._call.quality.ceiling
        if not heads or sparsity is None or sparsity.pays_below <= 0 or self._state.backs_off():
            return DispatchResult(None, "", [])
        part, context = self._part(heads)
        planner = Planner.of(part, _AIM * ceiling, _HEAD_AIM * ceiling, context.seed)
        part = replace(part, pattern=replace(sparsity.pattern, planner=planner))
        result = dispatch(part, sparsity.backends, context)
        if result.out is None:
            self._state.record_plan(paid=False)
            return result
        self._sparse_heads = heads
        self._take(heads, replace(result, label=result.label + SPARSE * (result.density != 1)))
        return replace(result, out=None)

    def _dense(self, heads: list[int]) -> None:
        for quality in dict.fromkeys(self._quality[head] for head in heads):
            alike = [head for head in heads if self._quality[head] is quality]
            part, context = self._part(alike)
            backends = self._route.backends
            if len(alike) == self._call.heads:
                backends, self._out = self._route.before_host, None  # free the last try first
            if quality is not self._call.quality:
                # That the chosen backend is too coarse for a redo is no fallback: an event tells.
                part, context = replace(part, quality=quality), replace(context, choice=Choice.AUTO)
            if quality is Quality.EXACT:
                backends = priority_for(part, self._context.choice, False)
            self._take(alike, dispatch(part, backends, context))

    def _part(self, heads: list[int]) -> tuple[AttentionInputs, DispatchContext]:
        if len(heads) == self._call.heads:
            return self._call, self._context
        return self._call.picking(heads), replace(self._context, on_device=False)

    def _take(self, heads: list[int], result: DispatchResult) -> None:
        self._results |= dict.fromkeys(heads, replace(result, out=None))
        if len(heads) == self._call.heads:
            self._out, self._estimate = result.out, result.estimate
            return
        assert result.out is not None
        self._out = self._call.empty_output() if self._out is None else self._out
        self._out[:, heads] = result.out
        if (old := self._estimate) is None and (new := result.estimate) is not None:
            old = replace(new, errors=np.zeros((len(new.errors), self._call.heads)))
        if old is not None:
            self._estimate = _merged(old, heads, result.estimate)

    def _misses(self) -> list[int]:
        """The heads to redo, with their precision raised: none if the estimate holds."""
        estimate, quality = self._estimate, self._call.quality
        coarse = [head for head in self._heads if self._quality[head] is not Quality.EXACT]
        if estimate is None or not coarse:
            return []
        if not estimate.usable:  # exact attention keeps NaN to the rows that it belongs in
            self._quality = [Quality.EXACT] * self._call.heads
            return self._heads
        redo = set()
        for errors, stderr in zip(estimate.errors.tolist(), estimate.stderrs, strict=True):
            room = quality.ceiling - sum(errors) / len(errors)
            excess = (MARGINS[1] * stderr - room) * len(errors) * (MARGINS[0] * stderr > room)
            for head in sorted(coarse, key=lambda head: -errors[head]):
                if excess > 0 or errors[head] > quality.head_ceiling:
                    redo.add(head)
                    excess -= errors[head]
        for head in redo:
            self._raise_precision(head)
        return sorted(redo)

    def _raise_precision(self, head: int) -> None:
        """A sparse head goes to 16 bits, for this call. A dense one goes from FP8 or FP4 to INT8,
        or from there to 16 bits, for the layer's later calls too."""
        if head in self._sparse_heads:
            self._quality[head] = Quality.EXACT
            return
        higher = Quality.EXACT if self._quality[head] is Quality.HIGH else Quality.HIGH
        self._quality[head] = self._state.precision[head] = higher
        self._context.report.note(HIGHER_PRECISION)


def _merged(old: ErrorEstimate, heads: list[int], new: ErrorEstimate | None) -> ErrorEstimate:
    """A result with no estimate is PyTorch's own, and so exact."""
    errors = old.errors.copy()
    errors[:, heads] = 0 if new is None else new.errors
    new = new or old
    finite = (old.finite and new.finite, old.exact_is_finite and new.exact_is_finite)
    return ErrorEstimate(errors, np.maximum(old.stderrs, new.stderrs), *finite)


def _settled(
    read: Callable[[], Verdict], settle: Callable[[float, float], float]
) -> Callable[[], Verdict]:
    def verdict() -> Verdict:
        found = read()
        assert found.density is not None
        return replace(found, density=settle(found.density, found.recomputed))

    return verdict
