"""Pool blocks of tokens, and pick the highest-scoring blocks of each row."""

import torch
import torch.nn.functional as F
from torch import Tensor


def block_means(x: Tensor, block: int, centres: Tensor | None = None) -> Tensor:
    """[batch, heads, tokens, dim] to fp32 [batch, heads, blocks, dim].

    With `centres`, [batch, heads, 1, dim], each row counts as its direction from there.
    """
    if centres is not None:
        x = F.normalize(x.float() - centres, dim=3, eps=1e-15)
    whole = x.shape[2] // block
    parts = [x[:, :, : whole * block].unflatten(2, (whole, block)).mean(3, dtype=torch.float32)]
    if x.shape[2] % block:
        parts.append(x[:, :, whole * block :].mean(2, keepdim=True, dtype=torch.float32))
    return torch.cat(parts, 2)


def keep_highest(scores: Tensor, count: int | Tensor) -> Tensor:
    """Mark the `count` highest scores along the last axis. Ties go to the lower index.

    For [batch, heads, rows, blocks] scores, `count` may be int32 with an entry for each head.
    """
    falling = scores.argsort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(scores.shape[-1], device=scores.device)
    wanted = ranks < (count[:, None, None] if isinstance(count, Tensor) else count)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(
        -1, falling, wanted.expand_as(scores)
    )
