"""Keep the highest-scoring blocks, as SpargeAttn (Zhang et al.) does in its top-k mode."""

from dataclasses import dataclass

from ..core.blocks import BlockMask
from ..core.inputs import AttentionInputs, PreparedInputs
from .always_dense import keep_dense_tokens
from .checks import checked_block_size
from .ranked import Ranked
from .scores import block_scores, helpers_for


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

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        helpers, part = helpers_for(fused), call.for_heads(heads)
        scores = block_scores(part, self.block_size, helpers)
        kept = helpers.keep_highest(scores, self.counts(heads, scores.shape[3], scores.device))
        kept = keep_dense_tokens(kept, call, self.block_size)
        return PreparedInputs(part, BlockMask(kept, self.block_size))
