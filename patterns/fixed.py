"""A block mask that the caller supplies."""

import copy

import torch
from torch import Tensor

from ..core.blocks import BlockMask, cdiv, heads_of
from ..core.inputs import AttentionInputs, Pattern, PreparedInputs
from .checks import checked_block_size


class Fixed(Pattern):
    density = None

    def __init__(self, call: AttentionInputs, kept: Tensor, block_size: tuple[int, int]) -> None:
        self.block_size = checked_block_size(block_size)
        if not isinstance(kept, Tensor) or kept.dtype != torch.bool:
            found = kept.dtype if isinstance(kept, Tensor) else type(kept).__name__
            raise ValueError(f"block_mask must be a bool tensor, not {found}.")
        batch = call.q.shape[0]
        grid = (cdiv(call.seqlen_q, self.block_size[0]), cdiv(call.seqlen_k, self.block_size[1]))
        if (
            kept.shape[2:] != grid
            or kept.shape[0] not in (1, batch)
            or kept.shape[1] not in (1, call.heads)
        ):
            raise ValueError(
                f"block_mask must have the shape [{batch} or 1, {call.heads} or 1, {grid[0]}, "
                f"{grid[1]}] for {call.seqlen_q} queries and {call.seqlen_k} keys in blocks of "
                f"{self.block_size}, not {list(kept.shape)}."
            )
        self._kept = kept.to(call.q.device)

    def for_heads(self, heads: slice) -> "Fixed":
        part = copy.copy(self)
        part._kept = heads_of(self._kept, heads)
        return part

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        blocks = BlockMask(heads_of(self._kept, heads), self.block_size)
        return PreparedInputs(call.for_heads(heads), blocks)
