"""Group similar tokens into blocks, and let skipped blocks enter the softmax as summaries.

Grouping queries and keys apart follows Sparse VideoGen2; the balanced splits and the tilted
summaries follow Spark-Attn; choosing blocks by their expected error follows SVG-EAR.
"""

from dataclasses import dataclass, replace

import torch

from ..core.blocks import BlockMask, cdiv
from ..core.device import upload, without_autocast
from ..core.inputs import AttentionInputs, PreparedInputs
from ..kernels.reference.ordering import BLOCK, RUN
from ..kernels.reference.planning import Evidence
from .always_dense import dense_keys, masks_visual_tokens, visual_part, with_dense_tokens
from .ranked import Ranked
from .scores import grouping_helpers


@dataclass(frozen=True)
class Grouped(Ranked):
    """Blocks of 128 similar queries attend runs of 32 similar keys: exactly for the share `density`
    of a head's pairs that matter most, and otherwise through the run's summary."""

    block_size = (BLOCK, RUN)
    reorders = True

    def objection(self, call: AttentionInputs) -> str | None:
        if call.causal or masks_visual_tokens(call):
            return "cannot reorder the tokens of a masked or causal call"
        if call.needs_grad:
            return "computes no gradients"
        return super().objection(call)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        ordering, grouping = grouping_helpers(fused)
        whole = call.for_heads(heads)
        part = visual_part(whole)
        k, v = part.ungrouped()  # each query head groups the keys its own way
        with without_autocast(k):
            q_side, k_side = ordering.sides(part.q, k)
            q_order, k_order = ordering.orders(q_side, k_side)
            queries = grouping.gather_queries(part.q, q_order, q_side.mean)
            keys = grouping.gather_keys(k, v, k_order, q_side.mean, call.scale)
            ranking = grouping.rank_runs(queries, keys, call.scale)
            homes = q_order + call.layout.start if call.layout else q_order
            dense = dense_keys(whole, RUN)
            if self.planner is None:
                densities = torch.tensor(
                    self._by_head[heads] or [self.density], dtype=torch.float32
                )
                thresholds = grouping.thresholds_for(ranking, upload(densities, k.device))
            else:
                evidence = Evidence(
                    queries.q, keys.k, keys.v, call.scale, ranking, queries.distances, dense
                )
                thresholds = self.planner.for_heads(heads).thresholds(evidence, homes, fused)
        kept = grouping.keep_runs(ranking, thresholds, cdiv(part.seqlen_k, RUN))
        grouped = replace(part, q=queries.q, k=keys.k, v=keys.v)
        visual = PreparedInputs(grouped, BlockMask(kept, self.block_size, ranking.bias), homes)
        return visual if dense is None else with_dense_tokens(visual, whole, dense)
