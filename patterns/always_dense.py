"""Keep the tokens outside a call's layout dense, as queries and as keys."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.inputs import AttentionInputs, PreparedInputs
from ..kernels.reference import OUT_OF_REACH, additive


def keep_dense_tokens(kept: Tensor, call: AttentionInputs, block_size: tuple[int, int]) -> Tensor:
    """A mask over tokens in their own order, with every block of an always-dense one added."""
    if call.layout is None or not call.has_dense_tokens:
        return kept
    rows, columns = (kept.new_ones(blocks) for blocks in kept.shape[2:])
    for marks, size in zip((rows, columns), block_size, strict=True):
        last = len(marks) if call.layout.stop >= call.seqlen_k else call.layout.stop // size
        marks[cdiv(call.layout.start, size) : last] = False
    return kept | rows[:, None] | columns


def no_visual_tokens(call: AttentionInputs) -> str | None:
    if call.layout is not None and not call.layout.tokens:
        return "has only always-dense tokens in this call"
    return None


def masks_visual_tokens(call: AttentionInputs) -> bool:
    """Whether the mask does more than hide or bias always-dense keys. It may wait for the GPU."""
    if call.mask is None:
        return False
    if call.layout is None or not call.masks_keys_only or call.is_captured:
        return True
    return bool(additive(call.mask[..., call.layout.start : call.layout.stop]).any())


def visual_part(call: AttentionInputs) -> AttentionInputs:
    """The call among the visual tokens alone, which the mask must leave untouched."""
    span = slice(None) if call.layout is None else slice(call.layout.start, call.layout.stop)
    q, k, v = (x[:, :, span] for x in (call.q, call.k, call.v))
    return replace(call, q=q, k=k, v=v, mask=None, layout=None)


def dense_token_numbers(call: AttentionInputs, slots: Tensor) -> Tensor:
    """The place in the call of each of these always-dense tokens."""
    assert call.layout is not None
    return torch.where(slots < call.layout.start, slots, slots + call.layout.tokens)


def dense_keys(call: AttentionInputs, block_k: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """The always-dense keys and values in whole blocks, and a bias that carries the mask."""
    if call.layout is None or not call.has_dense_tokens:
        return None
    count = call.seqlen_k - call.layout.tokens
    slots = torch.arange(cdiv(count, block_k) * block_k, device=call.q.device, dtype=torch.int32)
    places = dense_token_numbers(call, slots.clamp_max(count - 1))
    bias, whole = additive(slots < count).view(1, 1, 1, -1), call.ungrouped()
    k, v = (x.index_select(2, places) for x in whole)
    if call.mask is not None:
        bias = bias + additive(call.mask.index_select(3, places))
        bias = bias.masked_fill(bias < -OUT_OF_REACH, -torch.inf)
        # Padding may hold anything, and would set the quantisation steps of its neighbours.
        hidden, last = bias.mT == -torch.inf, call.layout.stop - 1
        k = torch.where(hidden, whole[0][:, :, last, None], k)
        v = torch.where(hidden, whole[1][:, :, last, None], v)
    return k, v, bias


def with_dense_tokens(
    visual: PreparedInputs, call: AttentionInputs, dense: tuple[Tensor, Tensor, Tensor]
) -> PreparedInputs:
    """Extend a reordered `visual_part(call)`, whose leading keys are summaries, to the whole call.

    Always-dense queries go last, in blocks that attend every real key and no summary. The
    `dense_keys` go first.
    """
    blocks, tokens, (k, v, key_bias) = visual.blocks, visual.call.seqlen_q, dense
    assert blocks is not None and blocks.bias is not None and visual.order is not None
    block_q, block_k = blocks.block_size
    slots = torch.arange(call.seqlen_q - tokens, device=call.q.device, dtype=visual.order.dtype)
    places = dense_token_numbers(call, slots)

    sparse_rows = tokens // block_q
    dense_rows = cdiv(call.seqlen_q, block_q) - sparse_rows
    leading = k.shape[2] // block_k
    kept = F.pad(blocks.kept[:, :, :sparse_rows], (leading, 0, 0, dense_rows), value=True)
    bias = F.pad(blocks.bias[:, :, :sparse_rows], (0, 0, 0, dense_rows), value=-torch.inf)
    bias = torch.cat([key_bias.expand(*bias.shape[:3], -1), bias], 3).contiguous()
    whole = replace(
        visual.call,
        q=torch.cat([visual.call.q, call.q.index_select(2, places)], 2),
        k=torch.cat([k, visual.call.k], 2),
        v=torch.cat([v, visual.call.v], 2),
    )
    order = torch.cat([visual.order, places.expand(*visual.order.shape[:2], -1)], 2)
    return PreparedInputs(whole, BlockMask(kept, blocks.block_size, bias), order)
