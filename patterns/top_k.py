"""Keep the highest-scoring blocks, as SpargeAttn (Zhang et al.) does in its top-k mode."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs, PreparedInputs
from ..kernels.operands import Storage, aligned
from ..kernels.reference.grouping import LEVELS, ranking_of, room_for, summaries_for
from ..kernels.reference.ordering import BLOCK, RUN
from ..kernels.reference.planning import Evidence
from .always_dense import keep_dense_tokens
from .checks import blocks_to_keep, checked_block_size
from .composed import Attend
from .ranked import Ranked, RankedBlocks
from .scores import block_scores, grouping_helpers, helpers_for


@dataclass(frozen=True)
class TopK(Ranked):
    """Each block of queries attends its best ceil(density * key blocks) blocks of keys.

    A block's score is the scaled product of its mean query and its mean key, plus the most that
    the call's mask adds inside it. Tokens keep their order, and the other blocks are dropped.
    """

    block_size: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        """Hands on the densities that whole blocks come to, so that those are reported."""
        blocks = cdiv(call.seqlen_k, self.block_size[1])
        reached = blocks_to_keep(self.density, blocks) / blocks
        return attend(replace(call, pattern=replace(self, density=reached)))

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        helpers, part = helpers_for(fused), call.for_heads(heads)
        scores = block_scores(part, self.block_size, helpers)
        count = blocks_to_keep(self.density, scores.shape[3])
        return self._keeping(helpers.keep_highest(scores, count), part)

    def rank(
        self, call: AttentionInputs, fused: bool, storage: Storage | None = None
    ) -> RankedBlocks:
        """For a call with no mask, and blocks of the default size. A block's rank is its place in
        its row, so each row keeps equally many."""
        scores = block_scores(call, self.block_size, helpers_for(fused))
        places = scores.argsort(dim=3, stable=True).argsort(dim=3)
        ranks = (places + 1) * ((LEVELS - 0.5) / scores.shape[3])
        always = keep_dense_tokens(torch.zeros_like(ranks, dtype=torch.bool), call, self.block_size)
        runs = ranks.masked_fill(always, LEVELS - 0.5).repeat_interleave(BLOCK // RUN, 3)
        runs = F.pad(runs, (0, summaries_for(call.seqlen_k) - runs.shape[3]), value=-1)
        # The density is that of the visual blocks.
        ranking = replace(ranking_of(ranks.masked_fill(always, -1), None), ranks=runs)

        q, k, v = (aligned(x) if fused else x for x in (call.q, *call.ungrouped()))
        homes = torch.arange(call.seqlen_q, device=q.device, dtype=torch.int32)
        homes = homes.repeat(*q.shape[:2], 1)
        ordering, grouping, planning = grouping_helpers(fused)
        with without_autocast(q):
            side = ordering.sides(q, k)[0]
            distances = grouping.gather_queries(side, homes, room_for(q, call.seqlen_q)).distances
            sketch = planning.sketch_of(v)
            features = ordering.features_of(sketch)
        return RankedBlocks(
            Evidence(q, k, None, None, features, sketch.gain, call.scale, ranking, distances),
            homes,
            lambda thresholds: self._keeping(ranks >= thresholds[..., None, None], call),
        )

    def _keeping(self, kept: Tensor, call: AttentionInputs) -> PreparedInputs:
        kept = keep_dense_tokens(kept, call, self.block_size)
        return PreparedInputs(call, BlockMask(kept, self.block_size))
