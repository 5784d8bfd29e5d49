"""Choose each head's density before anything is computed, from sampled rows alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend_loader.base import Backend
from ..core.blocks import cdiv
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs
from ..core.scratch import head_slices
from ..kernels.reference.ordering import BLOCK
from ..patterns.ranked import Ranked, RankedBlocks
from ..patterns.scores import grouping_helpers
from .sample import Sample, always_dense_rows, kinds_of

#: Plans aim at this share of the ceiling. The rest is for what their sample misses, and for 8 bits.
_AIM = 0.86
#: The same, for a plan that counts on calibration. That takes about a fifth off a real head's
#: error. Half of it is spent, since a model's output gains less than its calls do.
_CALIBRATED_AIM = 0.97
#: No head is planned above this multiple of the ceiling.
_HEAD_AIM = 1.2
#: Rows sampled from each head, and at least from all heads together. The error of a mean over
#: heads then has a standard error of about 3% on real activations.
_ROWS, _ROWS_IN_ALL = 256, 3072
#: Many heads are checked on fewer, since no fit rests on those. References need all their rows.
_CHECKED_ROWS = 96
#: With few heads, no more than this share of the rows.
_MOST = 1 / 16


class Planner:
    """For one call, whose pattern is `Ranked`. Its tensors are filled on the device.

    The heads of a group share the error that is allowed. The groups depend on the shape of a batch
    item alone, and so a plan depends neither on the batch nor on the free memory.
    """

    def __init__(
        self, call: AttentionInputs, backend: Backend, ceiling: float, seed: int,
        counts_on_calibration: bool = False,
    ) -> None:  # fmt: skip
        self._call, self._backend, self._seed = call, backend, seed
        aim = _CALIBRATED_AIM if counts_on_calibration else _AIM
        self._aims = (aim * ceiling, _HEAD_AIM * ceiling)
        self._ops = grouping_helpers(backend.has_triton)[2]
        wanted = min(_ROWS_IN_ALL // call.heads, max(_ROWS, int(call.seqlen_q * _MOST)))
        least = _ROWS if call.layout and call.layout.references else _CHECKED_ROWS
        added = len(always_dense_rows(call))  # these share the check's last tile
        self._checked = cdiv(max(least, wanted - added) + added, BLOCK) * BLOCK - added
        heads = call.q.shape[:2]
        #: [batch, heads]: the share of the visual scores that is computed exactly.
        self.densities = call.q.new_empty(heads, dtype=torch.float32)
        #: [batch, heads, n]: the rows that the plan rests on, drawn where the risk is.
        count = cdiv(max(_ROWS, wanted), BLOCK) * BLOCK
        self.rows = call.q.new_empty((*heads, count), dtype=torch.int32)
        #: Of each group of heads: which they are, and its `homes` and `distances`.
        self._groups: list[tuple[slice, slice, Tensor, Tensor]] = []

    def plan(self, step: int) -> Iterator[tuple[slice, slice, AttentionInputs]]:
        """Batch items, at most `step` heads, and the sparse call that computes those."""
        call, at_once = self._call, self._backend.heads_at_once
        if step < call.heads:
            step = at_once(call.part(slice(0, step)))
        fit = (
            n
            for n in range(len(call.q), 1, -1)
            if at_once(call.for_items(slice(0, n))) == call.heads
        )
        size = cdiv(len(call.q), cdiv(len(call.q), next(fit, 1)))
        for items in (slice(first, first + size) for first in range(0, len(call.q), size)):
            for group in head_slices(call, at_once(call.for_items(slice(0, 1)))):
                parts = list(head_slices(call, step, group))
                # A group that does not fit in memory is ranked in parts, and each part twice.
                held = [] if parts[1:] else [self._rank(items, group)]
                curves = [self._curves(held, items, heads) for heads in parts]
                whole = map(torch.hstack, zip(*curves, strict=True)) if parts[1:] else curves[0]
                thresholds, self.densities[items, group] = self._ops.allocate(*whole, *self._aims)
                for heads, own in zip(parts, thresholds.split(step, 1), strict=True):
                    held = held or [self._rank(items, heads)]
                    yield items, heads, held.pop().keep(own.contiguous()).as_call()

    def sample(self, squares: Tensor) -> Sample:
        """Rows that the plan has not seen, to judge its result on. `squares` is what `calibrate`
        gave."""
        shape = (*squares.shape[:2], self._checked)
        rows, weights = self.rows.new_empty(shape), squares.new_empty(shape)
        for items, heads, homes, distances in self._groups:
            own = squares[items, heads].gather(2, homes)
            places, weights[items, heads] = self._ops.pick_rows(
                distances, self._checked, 2 * self._seed + 1, heads.start, own
            )
            rows[items, heads] = homes.gather(2, places)
        return Sample.weighted(self._call, rows, weights)

    def _rank(self, items: slice, heads: slice) -> RankedBlocks:
        pattern = self._call.pattern
        assert isinstance(pattern, Ranked)
        part = self._backend.operands(self._call.for_items(items).for_heads(heads))
        return pattern.rank(part, self._backend.has_triton, self._backend.storage(self._call))

    def _curves(self, held: list[RankedBlocks], items: slice, heads: slice) -> tuple[Tensor, ...]:
        """Each head's error at every density, and what else `allocate` needs to know of it."""
        ranked = held[0] if held else self._rank(items, heads)
        evidence, ops = ranked.evidence, self._ops
        with without_autocast(evidence.q):
            count, seed = self.rows.shape[2], 2 * self._seed
            rows, weights = ops.pick_rows(evidence.distances, count, seed, heads.start)
            self.rows[items, heads] = homes = ranked.homes.gather(2, rows)
            errors = ops.error_curves(evidence, rows, weights)
        self._groups.append((items, heads, ranked.homes.long(), evidence.distances))
        # torch's order of summing varies with the number of heads, which would show in float32.
        curves, layout = errors.sum(2, dtype=torch.float64), self._call.layout
        if layout is not None and layout.references:  # a head is as bad as its worse kind of rows
            kinds = kinds_of(homes, layout)
            each = (errors * kinds[..., None]).sum(3, dtype=torch.float64)
            curves = (each / (each[..., :1] + 1e-30)).amax(0) * curves[..., :1]
        return curves.float(), evidence.ranking.counts, evidence.gain
