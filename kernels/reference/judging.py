"""Compare sampled rows of a result with exact attention, and decide which heads to redo, in plain
PyTorch. `ops.judging` has the fused twins."""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.inputs import AttentionInputs, PreparedInputs
from .attention import OUT_OF_REACH, additive
from .ordering import take

#: A mean error stands if it is under the ceiling by the first of these, in standard errors. If it
#: does not, heads are redone until it is under by the second.
MARGINS = (1.0, 2.0)
#: The visual tokens are also judged in this many spans, each about a frame of a video...
SPANS = 24
#: ...whose mean error may read this many times the limit. With the scatter of so few rows, that
#: keeps it under 2.5 times.
SPAN_LIMIT = 2.1


class Limits(NamedTuple):
    """On the relative L2 error: of the mean over a batch item's heads, and of each head."""

    mean: float
    head: float


class Mark(IntEnum):
    """Why a head must be redone."""

    TOO_FAR = 1
    NOT_FINITE = 2
    EXACT_NOT_FINITE = 3


def compare(
    work: PreparedInputs,
    rows: Tensor | range,
    weights: Tensor | None,
    out: Tensor,
    attend: Callable[[AttentionInputs], Tensor],
) -> Tensor:
    """The weighted squared norms of the error and of the exact result, [2, batch, heads, rows].

    `attend` computes the rows as a dense call whose mask holds the blocks. Some of a head's errors
    are NaN if any element of its result, sampled or not, is not finite.
    """
    rows = numbers_of(rows, out.device)
    sampled = _only_rows(work, rows)
    exact, mask = attend(sampled)[..., : out.shape[3]], sampled.mask
    homes = rows if work.order is None else work.order.take_along_dim(rows.long(), 2)
    pair = torch.stack([take(out, homes) - exact, exact])
    # Squares of large bfloat16 values overflow float32, but not every device has float64.
    wide = torch.float64 if out.is_cuda or out.is_cpu else torch.float32
    squares = torch.linalg.vector_norm(pair, dim=4, dtype=wide).square()
    squares[0, ..., 0] += out.sum(3, dtype=torch.float32).sum(2) * 0
    return without_moot_rows(squares if weights is None else squares * weights, mask)


def attend_rows(
    work: PreparedInputs, rows: Tensor | range, attend: Callable[[AttentionInputs], Tensor]
) -> Tensor:
    """The exact result for these of its queries."""
    return attend(_only_rows(work, numbers_of(rows, work.call.q.device)))


def numbers_of(rows: Tensor | range, device: torch.device) -> Tensor:
    if isinstance(rows, range):
        return torch.arange(rows.start, rows.stop, rows.step, device=device)[None, None]
    return rows


def _only_rows(work: PreparedInputs, rows: Tensor) -> AttentionInputs:
    q, mask = take(work.call.q, rows), _mask_of(work, rows)
    return replace(work.call, q=q, mask=mask, causal=False, window=None, layout=None)


def without_moot_rows(squares: Tensor, mask: Tensor | None) -> Tensor:
    """PyTorch's kernels disagree on a row whose mask is the lowest value for every key."""
    if mask is None or not mask.is_floating_point():
        return squares
    return squares.masked_fill_((mask.amax(3) < -OUT_OF_REACH) & squares.isfinite(), 0)


def _mask_of(work: PreparedInputs, rows: Tensor) -> Tensor | None:
    """All that hides keys from these rows, or biases them."""
    call, blocks, mask = work.call, work.blocks, work.call.mask
    if mask is not None and not call.masks_keys_only:
        mask = take(mask, rows)
    keys, seen = torch.arange(call.seqlen_k, device=rows.device), None
    if call.window:
        ahead = keys - rows[..., None] - (call.seqlen_k - call.seqlen_q)
        seen = (-call.window[0] <= ahead) & (ahead <= call.window[1])
    elif call.causal:
        seen = keys <= rows[..., None]
    if blocks is not None:
        bands = rows // blocks.block_size[0]
        kept = take(blocks.kept, bands)[..., keys // blocks.block_size[1]]
        seen = kept if seen is None else seen & kept
        if blocks.bias is not None:
            bias = F.pad(take(blocks.bias, bands), (0, call.seqlen_k - blocks.bias.shape[3]))
            mask = bias if mask is None else bias + additive(mask)
    if mask is None or seen is None:
        return seen if mask is None else mask
    return mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)


def judge(squares: Tensor, visual: range, unseen: float, limits: Limits) -> Tensor:
    """fp32 [batch, 3, heads]: each head's error on the `visual` part of the sample, that on all of
    it, and its `Mark`, or zero if it stands.

    Marked are the heads that are not finite or are above their limit, and the fewest others that
    bring both of a batch item's mean errors under theirs. `unseen` scales the sample's variance:
    it is the share of the rows that is left out, times any caution.
    """
    is_finite = squares.sum(3).isfinite()
    judged = squares.where(is_finite.all(0)[..., None], 0)
    of_visual, some = _misses(judged[..., visual.start : visual.stop], unseen, limits)
    of_all, more = _misses(judged, unseen, limits)
    marks = ((some | more) * Mark.TOO_FAR).where(is_finite[0], Mark.NOT_FINITE)
    marks = marks.where(is_finite[1], Mark.EXACT_NOT_FINITE)
    return torch.stack([of_visual, of_all, marks], 1).float()


def judge_spans(
    squares: Tensor, rows: Tensor, tokens: range, limit: float, figures: Tensor
) -> None:
    """In the `figures` of `judge`, also mark the heads that spoil a span of these tokens. A head's
    norm hides the error of a frame whose values are small."""
    spans = (rows - tokens.start) * SPANS // len(tokens)
    members = spans[..., None] == torch.arange(SPANS, device=rows.device)
    wrong, right = squares[..., None].where(members, 0).sum(3)
    stands = figures[:, 2] == 0
    errors = (wrong / (right + 1e-30)).sqrt().where(stands[..., None], 0) / (SPAN_LIMIT * limit)
    spoils = ((errors > 1) & (errors.mean(1, keepdim=True) > 1)).any(2)
    figures[:, 2].masked_fill_(spoils, Mark.TOO_FAR)


def _misses(squares: Tensor, unseen: float, limits: Limits) -> tuple[Tensor, Tensor]:
    """Each head's error on these rows, and whether it is to be redone.

    Where a few rows hold the error, the root of a sample reads low, and the heads that read worst
    do so partly by chance. Each head's own standard error corrects both.
    """
    wrong, right = squares / (squares[1].sum(2, keepdim=True) + 1e-30)
    errors = wrong.sum(2, keepdim=True).sqrt()
    pulls = (wrong - errors**2 * right) / (errors + 1e-12) / 2  # of each row, on its head's error
    stderr = (pulls.mean(1).square().sum(1) * unseen).sqrt()[:, None]
    noise = (pulls.square().sum(2, keepdim=True) * unseen).sqrt()
    room = limits.mean - (errors + noise**2 / (errors + 1e-12) / 2).mean(1)
    excess = ((MARGINS[1] * stderr - room) * errors.shape[1]).where(MARGINS[0] * stderr > room, 0)
    of_worse_heads = ((errors - noise).mT * (errors.mT > errors)).sum(2)
    return errors[..., 0], (of_worse_heads < excess) | (errors[..., 0] > limits.head)
