"""Pool blocks of tokens, and pick the highest-scoring blocks of each row.

Fused twins of the functions in `reference.selection`.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ..jit.triton_launch import launch
from ..operands import aligned, padded_dim, row_arguments
from .common import kernel, load_rows


def block_means(x: Tensor, block: int, centres: Tensor | None = None) -> Tensor:
    padded = aligned(x)
    batch, heads, tokens, dim = padded.shape
    means = x.new_empty((batch, heads, cdiv(tokens, block), dim), dtype=torch.float32)
    if centres is not None:
        centres = F.pad(centres.float(), (0, dim - x.shape[3])).contiguous()
    launch(
        pool_blocks, means.numel() // dim, *row_arguments(padded), means, centres, heads, tokens,
        block, ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), STEP=32,
    )  # fmt: skip
    return means[..., : x.shape[3]]


def keep_highest(scores: Tensor, count: int | Tensor) -> Tensor:
    scores = scores.contiguous()
    marks = torch.empty_like(scores, dtype=torch.uint8)
    width = scores.shape[-1]
    counts = (0, count, *scores.shape[1:3]) if isinstance(count, Tensor) else (count, None, 0, 0)
    launch(mark_highest, scores.numel() // width, scores, marks, width, *counts, num_warps=1)
    return marks.view(torch.bool)


@kernel
def pool_blocks(
    x: tl.tensor, x_batch: tl.int64, x_head: tl.int64, x_row: tl.int64, means: tl.tensor,
    centres: tl.tensor, heads: tl.int32, tokens: tl.int32, block: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """With `centres`, each row counts as its direction from its head's centre."""
    program, channels = tl.program_id(0), tl.arange(0, HEAD_DIM)
    blocks = tl.cdiv(tokens, block)
    pair, first = program // blocks, program % blocks * block
    last = tl.minimum(first + block, tokens)
    base = pair // heads * x_batch + pair % heads * x_head
    total = tl.zeros((STEP, HEAD_DIM), tl.float32)
    for start in range(first, last, STEP):
        rows = start + tl.arange(0, STEP)
        values = load_rows(x, base + rows * x_row, rows < last, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
        if centres is not None:
            values -= tl.load(centres + pair * ACTUAL_DIM + channels, channels < ACTUAL_DIM, 0.0)[
                None, :
            ]
            gains = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), 1e-30))
            values *= tl.where(rows < last, gains, 0.0)[:, None]
        total += values
    mean = tl.sum(total, 0) / (last - first)
    tl.store(means + program.to(tl.int64) * ACTUAL_DIM + channels, mean, channels < ACTUAL_DIM)


@triton.jit
def _ranks(scores: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, and 0 past the end of the row."""
    score = tl.load(scores + columns, columns < width, 0.0)
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)  # -0.0 ties with 0.0
    ranks = (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
    return tl.where(columns < width, ranks, 0)


@triton.jit
def _mark_row(
    scores: tl.tensor, marks: tl.tensor, width: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Find the `count`-th highest score bit by bit, with no sort."""
    within = tl.arange(0, CHUNK)
    head = _ranks(scores, within, width)  # most rows fit in this, and stay in registers
    threshold = tl.zeros((), tl.uint32)
    above, reached, bit = 0, -1, 31  # `above` rank higher than the final threshold
    while (bit >= 0) & (reached != count):
        trial = threshold | (tl.full((), 1, tl.uint32) << bit)
        reached = tl.sum((head >= trial).to(tl.int32))
        for start in range(CHUNK, width, CHUNK):
            reached += tl.sum((_ranks(scores, start + within, width) >= trial).to(tl.int32))
        threshold = tl.where(reached >= count, trial, threshold)
        above = tl.where(reached >= count, above, reached)
        bit -= 1
    ties_left = count - above
    for start in range(0, width, CHUNK):
        ranks = _ranks(scores, start + within, width)
        keep = ranks >= threshold
        if reached != count:  # only some of those at the threshold are wanted
            tied = (ranks == threshold).to(tl.int32)
            keep &= (tied == 0) | (tl.cumsum(tied) <= ties_left)
            ties_left -= tl.sum(tied)
        tl.store(marks + start + within, keep.to(tl.uint8), start + within < width)


@kernel
def mark_highest(
    scores: tl.tensor, marks: tl.tensor, width: tl.int32, count: tl.int32,
    head_counts: tl.tensor, heads: tl.int32, rows: tl.int32,
) -> None:  # fmt: skip
    """One program a row. All sizes are in one kernel, so that no length compiles another."""
    if head_counts is not None:
        count = tl.load(head_counts + tl.program_id(0) // rows % heads)
    row = tl.program_id(0).to(tl.int64) * width
    if width <= 512:
        _mark_row(scores + row, marks + row, width, count, 512)
    elif width <= 1024:
        _mark_row(scores + row, marks + row, width, count, 1024)
    else:
        _mark_row(scores + row, marks + row, width, count, 2048)
