"""Attention under any mask or pattern, and the error against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.blocks import BlockMask
from ...core.device import without_autocast
from ...core.inputs import AttentionInputs

_SCORES_AT_ONCE = 1 << 25
#: No score makes up for a bias this far below another, so such padding is skipped like -inf.
#: Models write it as their dtype's lowest value, which is -65504 or less.
OUT_OF_REACH = 60_000


def attend(call: AttentionInputs) -> Tensor:
    """The call's result in fp32 arithmetic or better. A row that sees no key gives zeros."""
    arranged = call.arranged()
    out = _attend(arranged.call, arranged.blocks)
    if arranged.order is None:
        return out
    return call.empty_output().scatter_(2, arranged.order.long()[..., None].expand_as(out), out)


def _attend(call: AttentionInputs, blocks: BlockMask | None) -> Tensor:
    out = call.empty_output()
    k, v = call.ungrouped()
    step = max(1, _SCORES_AT_ONCE // (call.q.shape[0] * call.heads * call.seqlen_k))
    band = call.seqlen_q if blocks is None else blocks.block_size[0]
    for first in range(0, call.seqlen_q, band):
        last = min(first + band, call.seqlen_q)
        keys, live = _keys_of_band(call, blocks, first // band)
        band_k, band_v = (_widened(x if blocks is None else _take(x, keys)) for x in (k, v))
        bias = additive(live)
        if blocks is not None and blocks.bias is not None:
            leading = F.pad(blocks.bias[:, :, first // band, None], (0, 1))  # and 0 for the rest
            bias += leading.gather(3, keys.clamp_max(leading.shape[3] - 1))
        for start in range(first, last, step):
            rows = slice(start, min(start + step, last))
            with without_autocast(call.q):
                scores = _widened(call.q[:, :, rows]) @ band_k.mT * call.scale
                scores = _masked(scores, call, rows, keys) + bias
                unseen = scores.amax(-1, keepdim=True) == -torch.inf
                weights = scores.masked_fill(unseen, 0).softmax(-1)
                out[:, :, rows] = (weights @ band_v).masked_fill(unseen, 0)
    return out


def relative_error(out: Tensor, exact: Tensor) -> float:
    return head_errors(out, exact).mean().item()


def head_errors(out: Tensor, exact: Tensor) -> Tensor:
    """|out - exact| / |exact| for each head."""
    difference = (out.float() - exact.float()).square().sum((0, 2, 3)).sqrt()
    return difference / exact.float().square().sum((0, 2, 3)).sqrt().clamp_min(1e-30)


def _keys_of_band(
    call: AttentionInputs, blocks: BlockMask | None, band: int
) -> tuple[Tensor, Tensor]:
    """The keys that one row of blocks reads, and which of them count: [b|1, h|1, 1, n] each."""
    if blocks is None:
        keys = torch.arange(call.seqlen_k, device=call.q.device).view(1, 1, 1, -1)
        return keys, torch.ones_like(keys, dtype=torch.bool)
    kept, size = blocks.kept[:, :, band, None], blocks.block_size[1]
    width = max(1, int(kept.sum(-1).max()))
    chosen = kept.byte().argsort(dim=-1, descending=True, stable=True)[..., :width]
    within = torch.arange(min(size, call.seqlen_k), device=kept.device)
    keys = (chosen[..., None] * size + within).flatten(-2)
    live = kept.gather(-1, chosen).repeat_interleave(len(within), -1) & (keys < call.seqlen_k)
    return keys.clamp_max(call.seqlen_k - 1), live


def _take(x: Tensor, keys: Tensor) -> Tensor:
    return x.gather(2, keys.mT.expand(*x.shape[:2], -1, x.shape[3]))


def _masked(scores: Tensor, call: AttentionInputs, rows: slice, keys: Tensor) -> Tensor:
    if call.mask is not None:
        mask = call.mask.expand(*call.q.shape[:3], -1)[:, :, rows]
        mask = mask.gather(-1, keys.expand_as(scores))
        scores = scores + additive(mask, scores.dtype)
    if call.causal:
        row_numbers = torch.arange(rows.start, rows.stop, device=keys.device)[:, None]
        scores = scores.masked_fill(keys > row_numbers, -torch.inf)
    return scores


def additive(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A bool or additive mask as an additive one."""
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)


def block_bias(call: AttentionInputs, block_size: tuple[int, int]) -> Tensor | None:
    """The most that the mask and causality add to any score of each block, if there are any."""
    bias = None
    if call.mask is not None:
        size = (min(block_size[0], call.mask.shape[2]), block_size[1])
        bands = [additive(band.amax(2)) for band in call.mask.split(size[0], 2)]
        bias = F.max_pool2d(torch.stack(bands, 2), (1, size[1]), ceil_mode=True)
    if call.causal:
        last_rows = torch.arange(0, call.seqlen_q, block_size[0], device=call.q.device)
        last_rows = (last_rows + block_size[0]).clamp_max(call.seqlen_q) - 1
        first_keys = torch.arange(0, call.seqlen_k, block_size[1], device=call.q.device)
        visible = additive(first_keys <= last_rows[:, None])
        bias = visible if bias is None else bias + visible
    return bias


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
