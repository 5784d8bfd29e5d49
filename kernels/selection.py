"""Fused twins of `reference.block_means` and `reference.keep_highest`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import cdiv
from .device.selection import mark_highest, pool_blocks
from .launcher import launch
from .operands import aligned, rows
from .tables import padded_dim


def block_means(x: Tensor, block: int, centres: Tensor | None = None) -> Tensor:
    padded = aligned(x)
    batch, heads, tokens, dim = padded.shape
    means = x.new_empty((batch, heads, cdiv(tokens, block), dim), dtype=torch.float32)
    if centres is not None:
        centres = F.pad(centres.float(), (0, dim - x.shape[3])).contiguous()
    launch(
        pool_blocks, means.numel() // dim, *rows(padded), means, centres, heads, tokens, block,
        DIM=dim, WIDTH=padded_dim(dim), STEP=32,
    )  # fmt: skip
    return means[..., : x.shape[3]]


def keep_highest(scores: Tensor, count: int | Tensor) -> Tensor:
    scores = scores.contiguous()
    marks = torch.empty_like(scores, dtype=torch.uint8)
    width = scores.shape[-1]
    counts = (0, count, *scores.shape[1:3]) if isinstance(count, Tensor) else (count, None, 0, 0)
    launch(mark_highest, scores.numel() // width, scores, marks, width, *counts, num_warps=1)
    return marks.view(torch.bool)
