"""Hold a call to its quality's ceiling, at the least density and precision that each head needs."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from ..core.choices import Quality
from ..core.inputs import AttentionInputs
from .allocation import HEAD_LIMIT, allocate, falloff
from .estimator import ErrorEstimate, ErrorEstimator, Look
from .loop import DispatchResult
from .memory import Memory

#: Plans aim at this share of the ceiling, so that few calls have to be redone.
_AIM = 0.95
#: A reading holds if it is under the ceiling by this many of its standard errors. It takes fewer
#: when earlier calls predicted as much.
MARGIN, MARGIN_AS_PLANNED = 1.5, 0.5
#: No head is planned above this multiple of the ceiling.
_HEAD_AIM = 1.3
#: With no history, one cheap try shows how hard each head is.
_FIRST_DENSITY = 0.08
_SPARSE_TRIES = 3
#: A miss by this multiple of the ceiling is more than a sample's scatter.
FAR_OFF = 1.25

#: Serves some of a call's heads at a quality, with a density for each or else dense.
Serve = Callable[[list[int], Quality, list[float] | None], DispatchResult]


class Budget:
    """One call's way to a result within the ceiling: compute, read a sample, redo some heads."""

    def __init__(
        self, call: AttentionInputs, memory: Memory, serve: Serve, pays_below: float
    ) -> None:
        """Sparsity is used while the heads' mean density is under `pays_below`."""
        self._call, self._memory, self._serve = call, memory, serve
        self._ceiling = call.quality.ceiling
        self._pays_below = 0.0 if memory.is_backing_off else pays_below
        self._heads = list(range(call.heads))
        self._density = [1.0] * call.heads
        self._served: dict[int, DispatchResult] = {}
        self._out: Tensor | None = None
        self._refined = False

    def meet(self, at_one_go: Callable[[list[float]], DispatchResult | None]) -> DispatchResult:
        """`at_one_go` may serve a call that is planned from history. It holds the ceiling."""
        is_first = not self._memory.sensitivity
        for head, density in (plan := self._plan(_AIM)).items():
            self._density[head] = density
        if len(plan) == len(self._heads) and not is_first and (result := at_one_go(self._density)):
            return result
        todo, tries = self._heads, 0
        while (estimate := self._run(todo)) is not None:
            if not estimate.usable:  # exact attention keeps NaN to the rows that it belongs in
                return self._serve(self._heads, Quality.EXACT, None)
            if estimate.mean > FAR_OFF * self._ceiling and self._memory.orders.give_up():
                continue
            tries += 1
            for head in todo:
                self._memory.learn(head, self._density[head], estimate)
            todo = self._after_first_try() if is_first and tries == 1 else []
            margin = MARGIN if is_first or tries > 1 else MARGIN_AS_PLANNED
            if not (todo := todo or self._after(estimate, margin, tries)):
                break
        parts = self._served.values()
        label = " and ".join(dict.fromkeys(result.label for result in parts))
        fallbacks = list(dict.fromkeys(why for result in parts for why in result.fallbacks))
        density = fmean(self._density)
        plain = density == 1 and not self._memory.precision
        backend = self._served[0].backend if plain else None
        return DispatchResult(
            self._out, label, fallbacks, estimate, density, None, self._refined, backend
        )

    def _plan(self, aim: float) -> dict[int, float]:
        """A density for each head that may be sparse. It is empty where sparsity would not pay."""
        memory = self._memory
        heads = [head for head in self._heads if head not in memory.precision]
        if not heads or self._pays_below <= _FIRST_DENSITY:
            return {}
        if not memory.sensitivity:
            return dict.fromkeys(heads, _FIRST_DENSITY)
        sensitivity = [memory.sensitivity[head] for head in heads]
        densities = allocate(
            sensitivity, aim * self._ceiling * len(heads), _HEAD_AIM * self._ceiling
        )
        if fmean(densities) < self._pays_below:
            return dict(zip(heads, densities, strict=True))
        self._stop_sparsifying()
        return {}

    def _stop_sparsifying(self) -> None:
        self._pays_below = 0.0
        self._memory.rest()

    def _run(self, heads: list[int]) -> ErrorEstimate | None:
        """Compute these heads into the result, and read all of it if anything was watched."""
        parts: dict[Quality, list[int]] = {}
        for head in heads:
            parts.setdefault(self._memory.precision.get(head, self._call.quality), []).append(head)
        watched = len(heads) < self._call.heads
        for quality, part in parts.items():
            result = self._serve_part(part, quality)
            self._served |= dict.fromkeys(part, replace(result, out=None))
            if len(part) == self._call.heads:
                self._out = result.out
                return result.estimate
            assert result.out is not None
            self._out = self._call.empty_output() if self._out is None else self._out
            self._out[:, part] = result.out
            watched |= result.estimate is not None
        assert self._out is not None
        if not watched:
            return None
        look = Look.CLOSE if min(self._density) < 1 else Look.USUAL
        return ErrorEstimator(self._call, self._memory.calls, look).read(self._out)

    def _serve_part(self, heads: list[int], quality: Quality) -> DispatchResult:
        if len(heads) == self._call.heads:
            self._out = None  # free the last try first
        densities = [self._density[head] for head in heads]
        if fmean(densities) < self._pays_below:
            result = self._serve(heads, quality, densities)
            if result.out is not None:
                return result
            self._stop_sparsifying()
            dense = self._serve_part(heads, quality)
            return replace(dense, fallbacks=result.fallbacks + dense.fallbacks)
        self._raise(dict.fromkeys(heads, 1.0))
        return self._serve(heads, quality, None)

    def _after_first_try(self) -> list[int]:
        """One sample is thin evidence, so every head gets what the plan asks, even if it held."""
        if min(self._density) == 1:
            return []
        return self._raise(self._denser(self._plan(_AIM)))

    def _after(self, estimate: ErrorEstimate, margin: float, tries: int) -> list[int]:
        """The heads to redo, with their settings changed: none if the reading holds."""
        errors = estimate.errors
        bound = estimate.mean + margin * estimate.stderr
        if bound <= self._ceiling and max(errors) <= HEAD_LIMIT * self._ceiling:
            return []
        # The larger the doubt, the lower the next reading has to be.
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
            if excess > 0 or errors[head] > HEAD_LIMIT * self._ceiling:
                redo.append(head)
                excess -= errors[head] - expected[head]
        return sorted(redo)

    def _refine(self, errors: list[float], aim: float) -> list[int]:
        """Move the worst dense heads from FP8 or FP4 to INT8, or from there to 16 bits."""
        precision = self._memory.precision
        now = {head: precision.get(head, self._call.quality) for head in self._heads}
        coarse = {h: 0.0 for h in now if now[h] is not Quality.EXACT and self._density[h] == 1}
        redo = self._fewest(errors, coarse, aim)
        for head in redo:
            precision[head] = Quality.EXACT if now[head] is Quality.HIGH else Quality.HIGH
        self._refined |= bool(redo)
        return redo
