"""The block selection of SpargeAttn, by Zhang et al."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.device import upload
from ..core.inputs import AttentionInputs, Pattern, PreparedInputs
from .always_dense import keep_dense_tokens
from .checks import blocks_within, check_heads, checked_block_size, is_number
from .composed import Attend
from .scores import block_scores, helpers_for

#: One value for every head, or one for each query head.
PerHead = float | Sequence[float]
_LOWEST = {"top_k": 0, "cdf": 0, "similarity": -1}


@dataclass(frozen=True)
class Sparge(Pattern):
    """Blocks whose tokens are unlike each other are computed in full, as queries and as keys.

    They are those with a mean pairwise cosine at or below `similarity`, and a partial last one. Of
    the other key blocks, a row keeps its best floor(top_k * key blocks), or its best up to a share
    `cdf` of the softmax of their scores, and at least one. Give one of the two. `sink` adds the
    first key block.
    """

    top_k: PerHead | None = None
    cdf: PerHead | None = None
    similarity: PerHead = -1.0
    sink: bool = False
    block_size: tuple[int, int] = (128, 128)
    density = None

    def __post_init__(self) -> None:
        if (self.top_k is None) == (self.cdf is None):
            raise ValueError("Sparge needs either top_k or cdf, and not both.")
        if not isinstance(self.sink, bool):
            raise ValueError(f"sink must be true or false, not {self.sink!r}.")
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))
        for name in ("top_k" if self.cdf is None else "cdf", "similarity"):
            object.__setattr__(self, name, _checked(name, getattr(self, name)))
        lengths = {name: len(values) for name, values in self._by_head().items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The thresholds are for different numbers of heads: {lengths}.")

    @property
    def heads(self) -> int | None:
        """How many heads the thresholds are for. None if they fit any number."""
        return next(map(len, self._by_head().values()), None)

    @property
    def keeps_all(self) -> bool:
        """Whether every head is dense, whatever the data."""
        return min(_each(self.top_k or self.cdf or 0, 1)) == 1

    def for_heads(self, heads: slice) -> "Sparge":
        return replace(self, **{name: values[heads] for name, values in self._by_head().items()})

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        check_heads(self, call.heads)
        return attend(call)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        part = call.for_heads(heads)
        kept = self.for_heads(heads)._kept(part, helpers_for(fused))
        if self.sink:
            kept[..., 0].fill_(True)
        kept = keep_dense_tokens(kept, call, self.block_size)
        return PreparedInputs(part, BlockMask(kept, self.block_size))

    def _kept(self, call: AttentionInputs, helpers: ModuleType) -> Tensor:
        def column(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
            return upload(torch.tensor(values, dtype=dtype), call.q.device)[:, None, None]

        similarity = _each(self.similarity, call.heads)
        matters = max(similarity) >= 0  # no mean cosine is below 0
        of_queries, of_keys = self_similarities(call, self.block_size, helpers if matters else None)
        limit = column(similarity)
        scores = block_scores(call, self.block_size, helpers)
        scores.masked_fill_(of_keys <= limit, -torch.inf)
        if self.cdf is not None:
            kept = within_cdf(scores, column(_each(self.cdf, call.heads)))
        else:
            assert self.top_k is not None
            counts = [blocks_within(k, scores.shape[3]) for k in _each(self.top_k, call.heads)]
            kept = helpers.keep_highest(scores, column(counts, torch.int32).flatten())
        return kept | (of_queries <= limit) | (of_keys <= limit)

    def _by_head(self) -> dict[str, Any]:
        return {name: value for name in _LOWEST if isinstance(value := getattr(self, name), tuple)}


def self_similarities(
    call: AttentionInputs, block_size: tuple[int, int], helpers: ModuleType | None
) -> tuple[Tensor, Tensor]:
    """Each block's mean pairwise cosine: [batch, heads, blocks, 1] for the queries, and
    [batch, heads, 1, blocks] for the centred keys. Without `helpers`, 1 stands in for it.

    A partial last block gets -1. The authors' code fails it at any threshold, and their files were
    tuned that way.
    """

    def of(x: Tensor, block: int, centred: bool) -> Tensor:
        if helpers is None:
            cosines = x.new_ones((*x.shape[:2], cdiv(x.shape[2], block), 1), dtype=torch.float32)
        else:
            centres = x.mean(2, keepdim=True) if centred else torch.zeros_like(x[:, :, :1])
            cosines = (
                helpers.block_means(x, block, centres).square().sum(3, keepdim=True).clamp_max(1)
            )
        cosines[:, :, x.shape[2] // block :].fill_(-1)
        return cosines

    of_keys = of(call.k.detach(), block_size[1], centred=True).repeat_interleave(call.gqa_ratio, 1)
    return of(call.q.detach(), block_size[0], centred=False), of_keys.mT


def within_cdf(scores: Tensor, cdf: Tensor) -> Tensor:
    """Mark each row's best scores for as long as their softmax sums to at most `cdf`, and the best
    in any case. `cdf` broadcasts against the scores."""
    falling, order = scores.sort(dim=-1, descending=True, stable=True)
    wanted = (falling.softmax(-1).cumsum(-1) <= cdf) | (cdf >= 1)  # the sum may round to above 1
    wanted[..., 0].fill_(True)
    return torch.empty_like(wanted).scatter_(-1, order.expand_as(wanted), wanted)


def _each(value: PerHead, heads: int) -> Sequence[float]:
    return value if isinstance(value, Sequence) else [value] * heads


def _checked(name: str, value: Any) -> PerHead:
    value = value.tolist() if isinstance(value, Tensor) else value
    several = isinstance(value, tuple | list) and len(value) > 0
    for number in value if several else [value]:
        if not is_number(number, _LOWEST[name], 1):
            raise ValueError(
                f"{name} must be from {_LOWEST[name]} to 1, as one number or one for each head, "
                f"not {number!r}."
            )
    return tuple(map(float, value)) if several else float(value)
