"""Sparse-linear attention (SLA), by Zhang et al."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import cdiv
from ..core.device import upload, without_autocast
from ..core.inputs import AttentionInputs
from ..core.scratch import head_groups
from ..kernels.reference import additive
from .always_dense import keep_dense_tokens
from .checks import blocks_within, checked_block_size, checked_density
from .composed import Attend, Chosen, Composed
from .scores import block_scores, live_keys, products, unsupported_mask

FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(3),
    "elu": lambda x: F.elu(x) + 1,
    "relu": F.relu,
}
#: The linear branch takes the heads in groups whose share of q fits in this.
_SCRATCH = 1 << 28


@dataclass(frozen=True, eq=False)
class SparseLinear(Composed):
    """Each block of queries attends its best floor(density * key blocks) blocks, at least one.

    `projection` is the weight and bias of the layer's trained `proj_l`. It maps a second branch,
    linear attention over all keys with the given `features`. Without it that branch is left out.
    """

    density: float = 0.1
    block_size: tuple[int, int] = (64, 64)
    features: str = "softmax"
    projection: tuple[Tensor, Tensor | None] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "density", checked_density(self.density))
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))
        if not isinstance(self.features, str) or self.features not in FEATURES:
            raise ValueError(
                f"Unknown features {self.features!r}. Choose from: {', '.join(FEATURES)}."
            )
        match self.projection:
            case None | (Tensor(), Tensor() | None):
                pass
            case _:
                raise ValueError("projection must be the tensors (weight, bias) of proj_l.")

    def sparsity(self, keys: int) -> float:
        """The share of blocks that a call with this many keys, all visual, skips."""
        blocks = cdiv(keys, self.block_size[1])
        return 1 - blocks_within(self.density, blocks) / blocks

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return super().why_unsupported(call) or (
            unsupported_mask(call) if self.projection else None
        )

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        projection = self._projection_for(call)

        def choose(part: AttentionInputs, heads: slice, helpers: ModuleType) -> Tensor:
            scores = block_scores(part, self.block_size, helpers)
            kept = helpers.keep_highest(scores, blocks_within(self.density, scores.shape[3]))
            return keep_dense_tokens(kept, call, self.block_size)

        reached = round(1 - self.sparsity(call.seqlen_k), 4)
        out = attend(replace(call, pattern=Chosen(choose, self.block_size, reached)))
        if projection is not None:
            for heads in head_groups(call, cdiv(call.q.nbytes, _SCRATCH)):
                out[:, heads] += self._linear(call.for_heads(heads), *projection)
        return out

    def _projection_for(self, call: AttentionInputs) -> tuple[Tensor, Tensor] | None:
        if self.projection is None:
            return None
        weight, bias = self.projection
        bias = weight.new_zeros(call.head_dim) if bias is None else bias
        if (weight.shape, bias.shape) != ((call.head_dim, call.head_dim), (call.head_dim,)):
            raise ValueError(
                f"proj_l has a weight of {list(weight.shape)} and a bias of {list(bias.shape)}, "
                f"but the head dim is {call.head_dim}."
            )
        return upload(weight, call.q.device), upload(bias, call.q.device)

    def _linear(self, call: AttentionInputs, weight: Tensor, bias: Tensor) -> Tensor:
        # Sums over all keys overflow fp16. The authors use bf16 too.
        dtype = torch.bfloat16 if call.q.dtype == torch.float16 else call.q.dtype
        wide = torch.promote_types(dtype, torch.float32)
        with without_autocast(call.q):
            q, k = (FEATURES[self.features](x.to(dtype)) for x in (call.q, call.k))
            v = call.v.to(dtype)
            if call.mask is not None:
                hidden = ~live_keys(call.mask)  # padding may hold anything
                k = k * additive(call.mask).mT.exp().to(dtype)
                k, v = k.masked_fill(hidden, 0), v.masked_fill(hidden, 0)
            # Projecting the dim x dim sum spares a product with every query.
            summed = ((k.mT @ v).to(wide) @ weight.to(wide).T).to(dtype)
            total = products(q, k.sum(2, keepdim=True).mT) + 1e-5
            return torch.addcdiv(bias.to(dtype), products(q, summed), total)
