"""Group similar tokens into blocks, and let skipped blocks enter the softmax as summaries.

Grouping queries and keys apart follows Sparse VideoGen2; the balanced splits and the tilted
summaries follow Spark-Attn; choosing blocks by their expected error follows SVG-EAR.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs, PreparedInputs
from ..kernels.reference.ordering import BLOCK, RUN
from ..kernels.reference.planning import Evidence
from .always_dense import dense_keys, masks_visual_tokens, visual_part, with_dense_tokens
from .ranked import Ranked, RankedBlocks
from .scores import grouping_helpers


@dataclass(frozen=True)
class Grouped(Ranked):
    """Blocks of 128 similar queries attend runs of 32 similar keys: exactly for the share `density`
    of a head's pairs that matter most, and otherwise through the run's summary."""

    block_size = (BLOCK, RUN)
    reorders = True

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        if call.causal or masks_visual_tokens(call):
            return "cannot reorder the tokens of a masked or causal call"
        if call.needs_grad:
            return "computes no gradients"
        return super().why_unsupported(call)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        ranked = self.rank(call.for_heads(heads), fused)
        density = call.q.new_full((1,), self.density, dtype=torch.float32)
        return ranked.keep(
            grouping_helpers(fused)[1].thresholds_for(ranked.evidence.ranking, density)
        )

    def rank(self, call: AttentionInputs, fused: bool) -> RankedBlocks:
        ordering, grouping = grouping_helpers(fused)
        part = visual_part(call)
        k, v = part.ungrouped()  # each query head groups the keys its own way
        with without_autocast(k):
            q_side, k_side = ordering.sides(part.q, k)
            q_order, k_order = ordering.orders(q_side, k_side)
            queries = grouping.gather_queries(q_side, q_order)
            keys = grouping.gather_keys(k_side, v, k_order, q_side.mean, call.scale)
            ranking = grouping.rank_runs(queries, keys, call.scale)
        homes = q_order + call.layout.start if call.layout else q_order
        grouped, dense = replace(part, q=queries.q, k=keys.k, v=keys.v), dense_keys(call, RUN)

        def keep(thresholds: Tensor) -> PreparedInputs:
            kept = grouping.keep_runs(ranking, thresholds, cdiv(part.seqlen_k, RUN))
            visual = PreparedInputs(grouped, BlockMask(kept, self.block_size, ranking.bias), homes)
            return visual if dense is None else with_dense_tokens(visual, call, dense)

        evidence = Evidence(
            queries.q, keys.k, keys.v, call.scale, ranking, queries.distances, dense
        )
        return RankedBlocks(evidence, homes, keep)
