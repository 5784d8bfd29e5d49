"""Hold a call to its quality's ceiling, at the least density and precision that each head needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from ..core.call import Call
from ..core.choices import Quality
from .allocation import allocate, falloff
from .offer import Served
from .sample import Reading, Sample

#: Plans aim at this share of the ceiling, so that few calls have to be redone.
_AIM = 0.9
#: A reading holds if it is under the ceiling by this many of its standard errors.
_MARGIN = 1.5
#: No head is planned above the first multiple of the ceiling, or accepted above the second.
_HEAD_AIM, _HEAD_LIMIT = 1.3, 1.6
#: With no history, one cheap try shows how hard each head is.
_FIRST_DENSITY = 0.08
_SPARSE_TRIES = 3
_FIRST_REST = 6

#: Serves some of a call's heads at a quality, with a density for each or else dense.
Serve = Callable[[list[int], Quality, list[float] | None], Served]


@dataclass
class Memory:
    """What earlier calls of one layer showed. It only saves tries: results are checked anew."""

    _shape: object = None
    _calls: int = 0
    _hardness: dict[int, float] = field(default_factory=dict)
    #: Heads that need finer arithmetic than the call's quality allows. They run dense.
    _finer: dict[int, Quality] = field(default_factory=dict)
    #: After sparsity has failed to pay, the call at which to try again, and the pause after that.
    _retry_at: int = 0
    _rest: int = _FIRST_REST

    def begin(self, call: Call) -> int:
        """The number of this call. Another shape or quality starts afresh."""
        shape = (call.heads, call.queries, call.keys, call.dim, call.quality)
        if shape != self._shape:
            vars(self).update(vars(Memory(shape)))
        self._calls += 1
        return self._calls

    def give_up_for_now(self) -> None:
        self._hardness.clear()
        self._retry_at = self._calls + self._rest
        self._rest *= 2


class Budget:
    """One call's way to a result within the ceiling."""

    def __init__(
        self, call: Call, memory: Memory, serve: Serve, turn: int, pays_below: float
    ) -> None:
        self._call, self._memory, self._serve, self._turn = call, memory, serve, turn
        self._ceiling = call.quality.ceiling
        self._pays_below = pays_below if turn >= memory._retry_at else 0.0
        self._density = [1.0] * call.heads
        self._served: dict[int, Served] = {}
        self._out: torch.Tensor | None = None
        self._refined = False

    def meet(self) -> Served:
        todo = list(range(self._call.heads))
        for head, density in self._plan(_AIM).items():
            self._density[head] = density
        tries = 0
        while todo:
            reading = self._run(todo)
            if self._out is None or reading is None:
                break
            tries += 1
            todo = self._next(todo, reading, tries)
        return self._result(reading)

    def _plan(self, aim: float) -> dict[int, float]:
        """A density for each head that may be sparse. It is empty where sparsity would not pay."""
        memory = self._memory
        heads = [head for head in range(self._call.heads) if head not in memory._finer]
        if not heads or self._pays_below <= _FIRST_DENSITY:
            return {}
        if any(head not in memory._hardness for head in heads):
            return dict.fromkeys(heads, _FIRST_DENSITY)
        hardness = [memory._hardness[head] for head in heads]
        total = aim * self._ceiling * len(heads)
        densities = allocate(hardness, total, _HEAD_AIM * self._ceiling)
        if fmean(densities) < self._pays_below:
            return dict(zip(heads, densities, strict=True))
        self._stop_thinning()
        return {}

    def _stop_thinning(self) -> None:
        self._pays_below = 0.0
        self._memory.give_up_for_now()

    def _run(self, heads: list[int]) -> Reading | None:
        """Compute these heads into the result, and read all of it if anything was watched."""
        parts: dict[Quality, list[int]] = {}
        for head in heads:
            parts.setdefault(self._memory._finer.get(head, self._call.quality), []).append(head)
        watched = False
        for quality, part in parts.items():
            served = self._serve_part(part, quality)
            self._served |= dict.fromkeys(part, served)
            if len(part) == self._call.heads:
                self._out = served.out
                return served.reading
            assert served.out is not None
            self._out = self._call.empty_output() if self._out is None else self._out
            self._out[:, part] = served.out
            watched |= served.reading is not None
        assert self._out is not None
        redone = len(heads) < self._call.heads
        return Sample(self._call, self._turn).read(self._out) if watched or redone else None

    def _serve_part(self, heads: list[int], quality: Quality) -> Served:
        densities = [self._density[head] for head in heads]
        if fmean(densities) < self._pays_below:
            served = self._serve(heads, quality, densities)
            if served.out is not None:
                return served
            self._stop_thinning()
            dense = self._serve_part(heads, quality)
            return replace(dense, fallbacks=served.fallbacks + dense.fallbacks)
        for head in heads:
            self._density[head] = 1.0
        return self._serve(heads, quality, None)

    def _next(self, done: list[int], reading: Reading, tries: int) -> list[int]:
        """Learn from a reading, and return the heads to redo with their new settings."""
        if not reading.usable:  # exact attention keeps NaN to the rows that it belongs in
            return self._redo_exactly()
        errors = reading.errors
        holds = (
            reading.mean + _MARGIN * reading.doubt <= self._ceiling
            and max(errors) <= _HEAD_LIMIT * self._ceiling
        )
        self._learn(done, errors, smooth=holds and tries == 1)
        if holds:
            return []
        # The larger the doubt, the further under the ceiling the next reading has to be.
        aim = min(_AIM, 0.95 / (1 + _MARGIN * reading.doubt / reading.mean))
        sparse = [head for head, density in enumerate(self._density) if density < 1]
        if sparse and tries < _SPARSE_TRIES and (plan := self._plan(aim)):
            denser = {h: plan[h] for h in sparse if plan[h] > self._density[h]}
            expected = {h: self._memory._hardness[h] * falloff(d) for h, d in denser.items()}
            if redo := self._fewest(errors, expected, aim):
                for head in redo:
                    self._density[head] = denser[head]
                return redo
        if sparse:
            redo = sparse
            if self._pays_below:
                redo = self._fewest(errors, dict.fromkeys(sparse, 0.0), aim)
            for head in redo:
                self._density[head] = 1.0
            if redo:
                return redo
        return self._refine(errors, aim)

    def _learn(self, heads: list[int], errors: list[float], smooth: bool) -> None:
        hardness = self._memory._hardness
        for head in heads:
            if (density := self._density[head]) < 1:
                seen = errors[head] / falloff(density)
                hardness[head] = (hardness.get(head, seen) + seen) / 2 if smooth else seen
            elif head in hardness:  # a dense head shows nothing, so it is let back in by degrees
                hardness[head] *= 0.9

    def _fewest(self, errors: list[float], expected: dict[int, float], aim: float) -> list[int]:
        """The fewest heads whose `expected` errors would bring the call down to the aim."""
        excess = sum(errors) - aim * self._ceiling * len(errors)
        redo = []
        for head in sorted(expected, key=lambda head: expected[head] - errors[head]):
            if excess > 0 or errors[head] > _HEAD_LIMIT * self._ceiling:
                redo.append(head)
                excess -= errors[head] - expected[head]
        return sorted(redo)

    def _refine(self, errors: list[float], aim: float) -> list[int]:
        """Move the worst dense heads from FP8 or FP4 to INT8, or from there to 16 bits."""
        finer, call = self._memory._finer, self._call
        now = {head: finer.get(head, call.quality) for head in range(call.heads)}
        coarse = {h: 0.0 for h in now if now[h] is not Quality.EXACT and self._density[h] == 1}
        redo = self._fewest(errors, coarse, aim)
        for head in redo:
            finer[head] = Quality.EXACT if now[head] is Quality.HIGH else Quality.HIGH
        self._refined |= bool(redo)
        return redo

    def _redo_exactly(self) -> list[int]:
        heads = list(range(self._call.heads))
        served = self._serve(heads, Quality.EXACT, None)
        self._out, self._served = served.out, dict.fromkeys(heads, served)
        self._density = [1.0] * len(heads)
        return []

    def _result(self, reading: Reading | None) -> Served:
        parts = {id(served): served for served in self._served.values()}.values()
        label = " and ".join(dict.fromkeys(served.label for served in parts))
        fallbacks = list(dict.fromkeys(why for served in parts for why in served.fallbacks))
        density = fmean(self._density)
        return Served(self._out, label, fallbacks, reading, density, refined=self._refined)
