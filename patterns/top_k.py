"""Keep the highest-scoring blocks, as SpargeAttn (Zhang et al.) does in its top-k mode."""

import math
from dataclasses import dataclass
from numbers import Real
from types import ModuleType

import torch
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.call import Call, Pattern
from ..kernels import reference
from .fixed import checked_block_size


@dataclass(frozen=True)
class TopK(Pattern):
    """Each block of queries attends its best ceil(density * key blocks) blocks of keys.

    A block's score is the scaled product of its mean query and its mean key, plus the most that
    the call's mask adds inside it. Tokens keep their order, and the other blocks are dropped.
    """

    density: float = 0.2
    block_size: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        number = isinstance(self.density, Real) and not isinstance(self.density, bool)
        if not number or not 0 < self.density <= 1:
            raise ValueError(f"density must be above 0 and at most 1, not {self.density!r}.")
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))

    @torch.no_grad()
    def select(self, call: Call, heads: slice, fused: bool) -> BlockMask:
        helpers: ModuleType = reference
        if fused:
            from ..kernels import selection as helpers
        part = call.for_heads(heads)
        q_means: Tensor = helpers.block_means(part.q, self.block_size[0]) * call.scale
        k_means: Tensor = helpers.block_means(part.k, self.block_size[1])
        with torch.autocast(call.q.device.type, enabled=False):
            scores = q_means.unflatten(1, (-1, call.group)).flatten(2, 3) @ k_means.mT
        scores = scores.view(*q_means.shape[:3], -1)
        if (bias := reference.block_bias(part, self.block_size)) is not None:
            scores += bias
        # Rounding first keeps 0.07 * 100 from counting as more than 7.
        count = math.ceil(round(self.density * cdiv(call.keys, self.block_size[1]), 6))
        return BlockMask(helpers.keep_highest(scores, max(1, count)), self.block_size)
