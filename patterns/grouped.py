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
from ..kernels.operands import Storage
from ..kernels.reference.grouping import room_for, summaries_for
from ..kernels.reference.ordering import BLOCK, RUN, Rows
from ..kernels.reference.planning import Evidence
from .always_dense import gather_dense_keys, masks_visual_tokens, numbered, with_dense_tokens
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

    def rank(
        self, call: AttentionInputs, fused: bool, storage: Storage | None = None
    ) -> RankedBlocks:
        """Tokens are gathered once, straight into the tensors that the kernel reads: the visual
        queries and then the others; the always-dense keys, the summaries and the visual keys."""
        ordering, grouping, planning = grouping_helpers(fused)
        k, v = call.ungrouped()  # each query head groups the keys its own way
        call, (seqlen_q, seqlen_k) = replace(call, k=k, v=v), call.sparse_tokens
        leading, summaries = cdiv(call.seqlen_k - seqlen_k, RUN) * RUN, summaries_for(seqlen_k)
        q, all_keys = room_for(call.q, call.seqlen_q), leading + summaries + seqlen_k
        k, v = (room_for(x, leading + summaries if storage else all_keys) for x in (k, v))
        visual: Rows = (None, None)
        dense_queries = dense_bias = dense_keys = quantised = None
        if call.layout is not None and call.has_dense_tokens:
            of_queries = of_keys = numbered(call.layout, call.seqlen_q, q.device)
            if call.layout.keys is not None:
                of_keys = numbered(call.layout.keys, call.seqlen_k, q.device)
            visual, dense_queries = (of_queries[0], of_keys[0]), of_queries[1]
            q[:, :, seqlen_q:] = call.q.index_select(2, dense_queries)
            if leading:
                first = (k[:, :, :leading], v[:, :, :leading])
                dense_bias = gather_dense_keys(call, of_keys[1], first)
        if storage:
            from ..kernels.ops.quantise import empty_tiles, fill_tiles
            from ..kernels.ops.tile_lists import key_bias

            quantised = empty_tiles(call, key_bias(call, None, RUN), storage, all_keys)

        with without_autocast(k):
            q_side, k_side = ordering.sides(call.q, call.k, visual)
            homes, k_order = ordering.orders(q_side, k_side)
            queries = grouping.gather_queries(q_side, homes, q[:, :, :seqlen_q])
            sketch = planning.sketch_of(call.v, visual[1])
            rest = (k[:, :, leading:], v[:, :, leading:])
            keys = grouping.gather_keys(
                k_side, sketch, k_order, q_side.mean, call.scale, rest, quantised
            )
            ranking = grouping.rank_runs(queries, keys, call.scale)
            if dense_bias is not None:
                dense_keys = first[0], ordering.features_of(replace(sketch, x=first[1])), dense_bias
        if quantised:
            fill_tiles(quantised, k, v)
            k = v = k[:, :, :1].expand(-1, -1, all_keys, -1)
        grouped = replace(call, q=q, k=k, v=v, mask=None, layout=None)

        def keep(thresholds: Tensor) -> PreparedInputs:
            kept = grouping.keep_runs(ranking, thresholds, cdiv(seqlen_k, RUN))
            blocks, order = BlockMask(kept, self.block_size, ranking.bias), homes
            if dense_queries is not None:
                order = torch.cat([homes, dense_queries.expand(*homes.shape[:2], -1)], 2)
                blocks = with_dense_tokens(blocks, call, dense_bias)
            return PreparedInputs(grouped, blocks, order, quantised)

        evidence = Evidence(
            queries.q, call.k, k_order, keys.k[:, :, :summaries], keys.features, sketch.gain,
            call.scale, ranking, queries.distances, dense_keys,
        )  # fmt: skip
        return RankedBlocks(evidence, homes, keep)
