"""Hold a call to its quality's ceiling, at the least density and precision that each head needs."""

from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from ..core.choices import Choice, Quality
from ..core.inputs import AttentionInputs
from ..dispatch.autotune import Route, priority_for
from ..dispatch.context import DispatchContext, DispatchResult
from ..dispatch.estimator import MARGIN, MARGIN_AS_PLANNED, ErrorEstimate, ErrorEstimator
from ..dispatch.loop import dispatch
from ..dispatch.priority import PriorityList
from ..dispatch.verify import HIGHER_PRECISION
from ..patterns import Grouped
from ..patterns.ranked import Ranked
from .allocation import allocate, falloff
from .state import FAR_OFF, LayerState

#: Plans aim at this share of the ceiling, so that few calls have to be redone.
_AIM = 0.95
#: No head is planned above this multiple of the ceiling.
_HEAD_AIM = 1.3
#: With no history, one cheap try shows how sensitive each head is.
_FIRST_DENSITY = 0.08
_SPARSE_TRIES = 3


@dataclass(frozen=True)
class Sparsity:
    pattern: Ranked
    backends: PriorityList
    #: The mean density of the heads below which the pattern saves time.
    pays_below: float


class Budget:
    """One call's way to a result within the ceiling: compute, estimate the error, redo heads."""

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
        self._ceiling = call.quality.ceiling
        self._pays_below = sparsity.pays_below if sparsity and not state.is_backing_off else 0.0
        self._heads = list(range(call.heads))
        self._density = [1.0] * call.heads
        self._results: dict[int, DispatchResult] = {}
        self._out: Tensor | None = None

    def run(self) -> DispatchResult:
        state, is_first = self._state, not self._state.sensitivity
        plan = self._plan(_AIM)
        self._raise(plan)
        todo, tries = self._heads, 0
        # Only a first try that is planned from history, or is dense, may be left to the GPU.
        on_device = self._context.on_device and not (plan and is_first)
        while (estimate := self._compute(todo, on_device)) is not None:
            on_device = False
            if not estimate.usable:  # exact attention keeps NaN to the rows that it belongs in
                return self._dense(self._heads, Quality.EXACT, False)
            if estimate.mean > FAR_OFF * self._ceiling and state.permutations.give_up():
                continue
            tries += 1
            for head in todo:
                state.learn(head, self._density[head], estimate)
            todo = self._after_first_try() if is_first and tries == 1 else []
            margin = MARGIN if is_first or tries > 1 else MARGIN_AS_PLANNED
            if not (todo := todo or self._after(estimate, margin, tries)):
                break
        parts = self._results.values()
        label = " and ".join(dict.fromkeys(part.label for part in parts))
        fallbacks = list(dict.fromkeys(why for part in parts for why in part.fallbacks))
        if verdicts := self._results[0].verdicts:
            state.planned = self._density
        density = fmean(self._density)
        return DispatchResult(self._out, label, fallbacks, estimate, density, None, verdicts)

    def _plan(self, aim: float) -> dict[int, float]:
        """A density for each head that may be sparse. It is empty where sparsity would not pay."""
        state = self._state
        heads = [head for head in self._heads if head not in state.precision]
        if not heads or self._pays_below <= _FIRST_DENSITY:
            return {}
        if not state.sensitivity:
            return dict.fromkeys(heads, _FIRST_DENSITY)
        sensitivity = [state.sensitivity[head] for head in heads]
        densities = allocate(
            sensitivity, aim * self._ceiling * len(heads), _HEAD_AIM * self._ceiling
        )
        if fmean(densities) < self._pays_below:
            return dict(zip(heads, densities, strict=True))
        self._stop_sparsifying()
        return {}

    def _stop_sparsifying(self) -> None:
        self._pays_below = 0.0
        self._state.back_off()

    def _compute(self, heads: list[int], on_device: bool) -> ErrorEstimate | None:
        """Compute these heads into the result. The estimate is of all heads, if one is at hand."""
        parts: dict[Quality, list[int]] = {}
        for head in heads:
            parts.setdefault(self._state.precision.get(head, self._call.quality), []).append(head)
        is_verified = len(heads) < self._call.heads
        for quality, part in parts.items():
            is_whole = len(part) == self._call.heads
            if is_whole:
                self._out = None  # free the last try first
            result = self._sparse(part, quality, on_device and is_whole)
            if result.out is None:
                dense = self._dense(part, quality, on_device and is_whole)
                result = replace(dense, fallbacks=result.fallbacks + dense.fallbacks)
            self._results |= dict.fromkeys(part, replace(result, out=None))
            if is_whole:
                self._out = result.out
                return result.estimate
            assert result.out is not None
            self._out = self._call.empty_output() if self._out is None else self._out
            self._out[:, part] = result.out
            is_verified |= result.estimate is not None
        assert self._out is not None
        if not is_verified:
            return None
        return ErrorEstimator(self._call, self._context.seed, min(self._density) < 1).read(
            self._out
        )

    def _sparse(self, heads: list[int], quality: Quality, on_device: bool) -> DispatchResult:
        """Its `out` is None if these heads must be dense."""
        densities = [self._density[head] for head in heads]
        if self._sparsity is None or fmean(densities) >= self._pays_below:
            return DispatchResult(None, "", [])
        pattern, cache = self._sparsity.pattern.by_head(densities), self._state.permutations
        is_reused = self._state.permutation_lifetime > 1 and len(heads) == self._call.heads
        if isinstance(pattern, Grouped) and is_reused and cache.suit(self._call):
            pattern = pattern.carrying(cache)
        part = replace(self._call.picking(heads), quality=quality, pattern=pattern)
        context = replace(self._context, on_device=on_device)
        result = dispatch(part, self._sparsity.backends, context, budgeted=True)
        if result.out is None:
            self._stop_sparsifying()
        return replace(result, label=f"{result.label} sparse")

    def _dense(self, heads: list[int], quality: Quality, on_device: bool) -> DispatchResult:
        self._raise(dict.fromkeys(heads, 1.0))
        part, context = replace(self._call.picking(heads), quality=quality), self._context
        backends = (
            self._route.before_host if part.heads == self._call.heads else self._route.backends
        )
        if quality is Quality.EXACT:
            backends = priority_for(part, context.choice, False)
        # That the chosen backend is too coarse for a redo is no fallback: an event tells of it.
        choice = context.choice if quality is self._call.quality else Choice.AUTO
        return dispatch(part, backends, replace(context, choice=choice, on_device=on_device))

    def _after_first_try(self) -> list[int]:
        """One sample is thin evidence, so every head gets what the plan asks, even if it held."""
        if min(self._density) == 1:
            return []
        return self._raise(self._denser(self._plan(_AIM)))

    def _after(self, estimate: ErrorEstimate, margin: float, tries: int) -> list[int]:
        """The heads to redo, with their settings changed: none if the estimate holds."""
        errors = estimate.errors
        bound = estimate.mean + margin * estimate.stderr
        if bound <= self._ceiling and max(errors) <= self._call.quality.head_ceiling:
            return []
        # The larger the standard error, the lower the next estimate has to be.
        aim = 0.9 * estimate.mean / (estimate.mean + MARGIN * estimate.stderr)
        sparse = [head for head in self._heads if self._density[head] < 1]
        if sparse and tries < _SPARSE_TRIES and (denser := self._denser(self._plan(aim))):
            expected = {
                h: errors[h] * falloff(d) / falloff(self._density[h]) for h, d in denser.items()
            }
            if redo := self._fewest(errors, expected, aim):
                return self._raise({head: denser[head] for head in redo})
        if self._pays_below:
            sparse = self._fewest(errors, dict.fromkeys(sparse, 0.0), aim)
        return self._raise(dict.fromkeys(sparse, 1.0)) or self._refine(errors, aim)

    def _denser(self, plan: dict[int, float]) -> dict[int, float]:
        return {head: density for head, density in plan.items() if density > self._density[head]}

    def _raise(self, densities: dict[int, float]) -> list[int]:
        for head, density in densities.items():
            self._density[head] = density
        return list(densities)

    def _fewest(self, errors: list[float], expected: dict[int, float], aim: float) -> list[int]:
        """The fewest heads whose `expected` errors would bring the call down to the aim."""
        excess = sum(errors) - aim * self._ceiling * len(errors)
        redo = []
        for head in sorted(expected, key=lambda head: expected[head] - errors[head]):
            if excess > 0 or errors[head] > self._call.quality.head_ceiling:
                redo.append(head)
                excess -= errors[head] - expected[head]
        return sorted(redo)

    def _refine(self, errors: list[float], aim: float) -> list[int]:
        """Move the worst dense heads from FP8 or FP4 to INT8, or from there to 16 bits."""
        precision = self._state.precision
        now = {head: precision.get(head, self._call.quality) for head in self._heads}
        coarse = {h: 0.0 for h in now if now[h] is not Quality.EXACT and self._density[h] == 1}
        redo = self._fewest(errors, coarse, aim)
        for head in redo:
            precision[head] = Quality.EXACT if now[head] is Quality.HIGH else Quality.HIGH
        if redo:
            self._context.report.note(HIGHER_PRECISION)
        return redo
