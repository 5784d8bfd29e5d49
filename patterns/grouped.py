"""Group similar tokens into blocks, and let skipped blocks enter the softmax as summaries.

Grouping queries and keys apart follows Sparse VideoGen2; the balanced splits and the tilted
summaries follow Spark-Attn; choosing blocks by their expected error follows SVG-EAR.
"""

from dataclasses import dataclass, field, replace
from types import ModuleType

import torch
import torch.nn.functional as F

from ..core.blocks import BlockMask, cdiv
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs, PreparedInputs
from ..kernels import reference
from ..kernels.reference import grouping as grouping_reference
from ..kernels.reference.grouping import BLOCK, RUN
from .always_dense import masks_visual_tokens, visual_part, with_dense_tokens
from .permutations import PermutationCache
from .ranked import Ranked


@dataclass(frozen=True)
class Grouped(Ranked):
    """Each block of similar queries attends ceil(density * key blocks) blocks of similar keys
    exactly, and every other key through one summary for each 32."""

    block_size = (BLOCK, BLOCK)
    reorders = True
    _permutations: PermutationCache | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )

    def carrying(self, orders: PermutationCache | None) -> "Grouped":
        """This pattern, reusing the orders that are kept there."""
        return replace(self, _permutations=orders)

    def for_heads(self, heads: slice) -> Ranked:
        return Ranked.for_heads(self.carrying(None), heads)

    def objection(self, call: AttentionInputs) -> str | None:
        if call.causal or masks_visual_tokens(call):
            return "cannot reorder the tokens of a masked or causal call"
        if call.needs_grad:
            return "computes no gradients"
        return super().objection(call)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        grouping: ModuleType = grouping_reference
        selection: ModuleType = reference
        if fused:
            from ..kernels.ops import grouping, selection
        whole = call.for_heads(heads)
        part = visual_part(whole)
        k, v = part.ungrouped()  # each query head groups the keys its own way
        with without_autocast(k):
            carried = self._permutations and self._permutations.recall(part, heads.start)
            q_side, k_side = grouping.sides(part.q, k, means_only=bool(carried))
            q_order, k_order = carried or grouping.orders(q_side, k_side)
            if self._permutations and not carried:
                self._permutations.keep(part, heads.start, (q_order, k_order))
            tilt = q_side.mean * call.scale
            queries = grouping.gather_queries(part.q, q_order)
            keys = grouping.gather_keys(k, v, k_order, tilt)
            errors = grouping.block_errors(queries, keys, tilt, k_side.mean, call.scale)
        blocks = cdiv(part.seqlen_k, BLOCK)
        kept = selection.keep_highest(errors, self.counts(heads, blocks, k.device))
        # A block that is computed exactly must not count again through its summaries.
        entropies = keys.entropies.unflatten(2, (1, -1, BLOCK // RUN))
        bias = torch.where(kept[..., None], -torch.inf, entropies).flatten(3)
        kept = F.pad(kept[..., :blocks], (bias.shape[3] // BLOCK, 0), value=True)
        grouped = replace(part, q=queries.q, k=keys.k, v=keys.v)
        visual = PreparedInputs(grouped, BlockMask(kept, self.block_size, bias), q_order)
        return with_dense_tokens(visual, whole)
